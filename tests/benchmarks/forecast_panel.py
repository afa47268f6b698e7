"""State size and cost per row of a panel of 30,000 series with 28 leads and 3 levels, beside one series.

python -m tests.benchmarks.forecast_panel
"""

import copy
import pickle

import numpy as np
import polars as pl

from conformalize import conformal_model, from_function
from tests.benchmarks.harness import print_table, time_interleaved

SERIES_COUNT, LEAD_COUNT, LEVELS = 30_000, 28, [0.5, 0.8, 0.95]


def generate_rows(series_count, origin_count, seed):
    index = np.arange(origin_count * series_count * LEAD_COUNT)
    series, lead = index // LEAD_COUNT % series_count, index % LEAD_COUNT + 1
    y = np.random.default_rng(seed).normal(size=len(index)) * (1 + series % 50) * np.sqrt(lead)
    return pl.DataFrame({"series": series, "lead": lead, "y": y})


def fit_model(rows):
    forecaster = from_function(lambda X: np.zeros(len(X)))
    return conformal_model(forecaster, "pid", coverage=LEVELS, mondrian="series", horizon="lead").fit(rows, "y")


def run_batches(model, rows, batch_size):
    model = copy.copy(model)
    for batch in rows.iter_slices(batch_size):
        model.predict_frame(batch)
        model.update(batch, "y")


def main():
    panel, panel_rows = fit_model(generate_rows(SERIES_COUNT, 1, 0)), generate_rows(SERIES_COUNT, 1, 1)
    single, single_rows = fit_model(generate_rows(1, 100, 0)), generate_rows(1, SERIES_COUNT, 1)
    new_series = single_rows[:1].with_columns(series=pl.lit(-1, pl.Int64))
    workloads = {
        "the panel, one forecast of each series": (panel, panel_rows, len(panel_rows)),
        "one series, one forecast at a time": (single, single_rows[: 100 * LEAD_COUNT], LEAD_COUNT),
        "one series, as many rows as the panel in one call": (single, single_rows, len(single_rows)),
        "one row of a new series beside the panel": (panel, new_series, 1),
    }
    durations = time_interleaved(*(lambda workload=workload: run_batches(*workload) for workload in workloads.values()))
    rows = [
        (name, 1e6 * time / len(rows)) for (name, (_, rows, _)), time in zip(workloads.items(), durations, strict=True)
    ]
    print_table(["predict_frame and update", "microseconds per row"], rows)
    print(f"\nState of the panel: {len(pickle.dumps(panel.state_.calibration.trackers)) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
