"""Median delay, in rows, of the coverage alarm and of MAPIE's `RiskMonitoring`, at the same level and tolerance.

python -m tests.benchmarks.coverage_delays

Both see the same misses. Each run calibrates a model on new rows, which sets its miss rate in the quiet period.
MAPIE gets a labelled reference set of that size, which conformalize does not need. A run without an alarm in
`MAX_DELAY` rows counts as `MAX_DELAY`. Settings in which MAPIE's threshold is above the miss rate, so that it would
never alarm, are also left out of a second mean, and all settings with a censored median are left out of a third.
"""

import itertools

import numpy as np
from mapie.exchangeability_testing import RiskMonitoring
from mapie.exchangeability_testing.bounds import GammaExponentialMixtureBound
from scipy.stats import gmean
from sklearn.dummy import DummyRegressor

from conformalize import conformal_model
from conformalize.monitor import ExchangeabilityMonitor
from tests.benchmarks.harness import print_table

COVERAGE, TOLERANCE, FALSE_ALARM = 0.9, 0.02, 0.01
CALIBRATION_SIZES = (500, 2_000, 10_000)
QUIET_PERIODS = (0, 1_000, 5_000, 20_000)
MISS_RATES = (0.15, 0.2, 0.3, 0.4)
RUN_COUNT = 41
MAX_DELAY = 50_000
ROWS_PER_UPDATE = 5_000


def create_mapie_monitor(reference_misses):
    monitor = RiskMonitoring("accuracy", test_level=FALSE_ALARM, tolerance=TOLERANCE, warn=False)
    return monitor.compute_threshold(np.ones(len(reference_misses), dtype=int), 1 - reference_misses.astype(int))


def find_mapie_alarm(monitor, misses):
    """Return the first row at which MAPIE's lower bound exceeds its threshold, or `len(misses)`.

    `RiskMonitoring.update` solves for the boundary on every row, which takes hours at this size. The boundary is
    crossed exactly when MAPIE's own supermartingale passes its level, and that takes one evaluation.
    """
    level = monitor.test_level_online / 2
    mixture = GammaExponentialMixtureBound(v_opt=1, c=1, alpha_opt=level)
    counts, sums = np.arange(1, len(misses) + 1), np.cumsum(misses)
    variances = np.cumsum((misses - np.r_[0.5, (sums / counts)[:-1]]) ** 2)
    excess = sums - counts * monitor.threshold
    # The evidence rises only on a miss, and is at most that of a Gaussian with known variance.
    for row in np.flatnonzero(misses & (excess > np.sqrt(-2 * np.log(level) * variances))):
        if mixture.log_supermg(excess[row], variances[row]) > -np.log(level):
            return row
    return len(misses)


def verify_mapie_alarm(rng):
    """Check `find_mapie_alarm` against the public `RiskMonitoring.update`."""
    for quiet_period, miss_rate in [(0, 0.25), (0, 0.4), (300, 0.3), (1_000, 0.4)]:
        monitor = create_mapie_monitor(rng.random(2_000) < 0.1)
        misses = rng.random(4_000) < np.where(np.arange(4_000) < quiet_period, 0.1, miss_rate)
        monitor.update(np.ones(len(misses), dtype=int), 1 - misses.astype(int))
        expected = np.flatnonzero(monitor.online_risk_lower_bound_sequence_history > monitor.threshold)[0]
        assert find_mapie_alarm(monitor, misses) == expected


def fit_model(rng, calibration_size):
    """Return a model that predicts 0 for labels that are uniform on [0, 1], and its upper bound."""
    model = conformal_model(DummyRegressor(strategy="constant", constant=0), coverage=COVERAGE, random_state=0)
    model.fit(np.zeros((100, 1)), rng.random(100))
    model.calibrate(np.zeros((calibration_size, 1)), rng.random(calibration_size))
    return model, model.predict_interval(np.zeros((1, 1)))[0, 1]


def find_coverage_alarm(model, y):
    monitor = ExchangeabilityMonitor(model, tolerance=TOLERANCE, false_alarm=FALSE_ALARM, random_state=0)
    for start in range(0, len(y), ROWS_PER_UPDATE):
        batch = y[start : start + ROWS_PER_UPDATE]
        monitor.update(np.zeros((len(batch), 1)), batch)
        if "coverage" in monitor.alarms:
            return monitor.alarms["coverage"].index
    return len(y)


def measure_delays(rng, calibration_size, quiet_period, miss_rate):
    """Return both median delays, MAPIE's median threshold, and both counts of alarms in the quiet period."""
    delays, thresholds = [], []
    for _ in range(RUN_COUNT):
        model, upper = fit_model(rng, calibration_size)
        misses = np.r_[rng.random(quiet_period) > upper, rng.random(MAX_DELAY) < miss_rate]
        y = rng.uniform(np.where(misses, upper, 0), np.where(misses, 1, upper))
        peer = create_mapie_monitor(rng.random(calibration_size) > upper)
        alarms = np.array([find_coverage_alarm(model, y), find_mapie_alarm(peer, misses)])
        delays.append(np.minimum(alarms + 1 - quiet_period, MAX_DELAY))
        thresholds.append(peer.threshold)
    is_false_alarm = np.array(delays) <= 0
    medians = np.median(np.where(is_false_alarm, MAX_DELAY, delays), axis=0)
    return *medians, np.median(thresholds), *is_false_alarm.sum(axis=0)


def main():
    rng = np.random.default_rng(0)
    verify_mapie_alarm(rng)
    settings = np.array(list(itertools.product(CALIBRATION_SIZES, QUIET_PERIODS, MISS_RATES)))
    results = [measure_delays(rng, int(size), int(quiet), rate) for size, quiet, rate in settings]
    own, peer, thresholds, own_false_alarms, peer_false_alarms = np.transpose(results)
    ratios = peer / own
    print_table(
        ["calibration rows", "quiet rows", "miss rate", "conformalize", "MAPIE", "ratio"],
        (
            [int(size), int(quiet), rate, int(own_delay), int(peer_delay), ratio]
            for (size, quiet, rate), own_delay, peer_delay, ratio in zip(settings, own, peer, ratios, strict=True)
        ),
    )
    subsets = {
        "all": np.ones(len(settings), dtype=bool),
        "miss rate above MAPIE's threshold": settings[:, 2] > thresholds,
        "neither median censored": np.maximum(own, peer) < MAX_DELAY,
        **{f"{period:,} quiet rows": settings[:, 1] == period for period in QUIET_PERIODS},
    }
    print_table(
        ["settings", "count", "geometric mean of the ratio"],
        ([name, int(mask.sum()), gmean(ratios[mask])] for name, mask in subsets.items()),
    )
    print(
        f"\nAlarms in the quiet period, of {len(settings) * RUN_COUNT:,} runs, each counted as censored: "
        f"conformalize {own_false_alarms.sum():.0f}, MAPIE {peer_false_alarms.sum():.0f}"
    )


if __name__ == "__main__":
    main()
