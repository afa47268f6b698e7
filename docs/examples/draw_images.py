"""Draw the images in docs/images, from simulated data and the digits that scikit-learn ships."""

import datetime
from pathlib import Path

import numpy as np
import polars as pl
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import BernoulliNB
from sklearn.pipeline import make_pipeline

from conformalize import ExchangeabilityMonitor, conformal_model, evaluate, plots

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "images"
rng = np.random.default_rng(0)


def simulate_rows(n, noise=1.0):
    x = rng.uniform(0, 10, n)
    return pl.DataFrame({"x": x}), x / 2 + 2 * np.sin(x) + noise * (0.15 + x / 6) * rng.normal(size=n)


def make_model(method):
    booster = LGBMRegressor(num_leaves=6, min_child_samples=60, n_jobs=1, verbose=-1)
    return conformal_model(booster, method, random_state=0)


def simulate_monitor():
    """90 daily batches with three incidents: shifted inputs, an underreported column, and a noisy region."""
    generator = np.random.default_rng(0)

    def simulate_orders(row_count, day=0):
        region = generator.choice(["north", "south", "east", "west", "central", "islands"], row_count)
        distance, weight = generator.uniform(1, 20, row_count), generator.gamma(4, 1, row_count)
        if 15 <= day < 24:
            weight += 1.5
        noise = np.where((region == "islands") & (day >= 76), 6, 2)
        minutes = 10 + 2 * distance + weight + noise * generator.normal(size=row_count)
        if 44 <= day < 52:
            distance *= 0.85
        date = datetime.date(2026, 3, 1) + datetime.timedelta(day)
        return pl.DataFrame({"date": date, "region": region, "distance": distance, "weight": weight}), minutes

    X, y = simulate_orders(8_000)
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["distance", "weight"])), Ridge())
    model = conformal_model(pipeline, random_state=0).fit(X, y)
    monitor = ExchangeabilityMonitor(model, reference=X, by="region", time="date", random_state=0)
    for day in range(90):
        monitor.update(*simulate_orders(200, day))
    return monitor


def save_figure(figure, name):
    figure.savefig(OUTPUT_DIRECTORY / f"{name}.png", dpi=100, pil_kwargs={"optimize": True})


def main():
    X, y = simulate_rows(6_000)
    model, (X_new, y_new) = make_model("cqr").fit(X, y), simulate_rows(500)
    save_figure(plots.plot_intervals(model.predict_frame(X_new), y_new, x=X_new["x"]).figure, "intervals")

    save_figure(
        evaluate({method: make_model(method) for method in ("inductive", "cv+", "cqr")}, X, y, by="x").plot(),
        "evaluation",
    )

    save_figure(plots.plot_monitor(simulate_monitor()).figure, "monitor")

    models = {method: conformal_model(Ridge(), method) for method in ("inductive", "aci")}
    drifting = evaluate(models, *simulate_rows(6_000, noise=np.geomspace(1, 8, 6_000)), cv=2)
    save_figure(plots.plot_rolling_coverage(drifting).figure, "rolling_coverage")

    pixels, digits = load_digits(return_X_y=True)
    classifier = conformal_model(BernoulliNB(), "aps", random_state=0).fit(pixels[::2], digits[::2])
    save_figure(plots.plot_set_sizes(classifier.predict_frame(pixels[1::2]), digits[1::2]).figure, "set_sizes")


if __name__ == "__main__":
    main()
