"""False alarms at a level of 1% on longer streams than the tests have time for, and the x cos x example's delay.

python -m tests.benchmarks.monitor_false_alarms
"""

import numpy as np

from conformalize.martingales import default_martingale
from tests.benchmarks.harness import print_table
from tests.monitor.test_monitor import compute_x_cos_x_delay
from tests.validity.test_false_alarms import iter_tied_streams


def generate_table_rows():
    rng = np.random.default_rng(0)
    peaks = [default_martingale().update(rng.random(10_000)).max() for _ in range(5_000)]
    yield "default martingale: false alarms in 5,000 streams of 10,000", np.sum(np.array(peaks) >= 2)
    alarms = sum(monitor.alarm is not None for monitor, _ in iter_tied_streams(4_000, 0.01, [1, 20, 479, 4_500]))
    yield "monitor, both channels, ties, batches: false alarms in 4,000 streams of 5,000", alarms
    yield (
        "x cos x without labels: median rows to the alarm, 201 runs",
        np.median([*map(compute_x_cos_x_delay, range(201))]),
    )


if __name__ == "__main__":
    print_table(["what", "result"], generate_table_rows())
