"""Median rows from a change to the alarm at c = 100: `default_martingale()` against the best peer in each scenario.

    python -m tests.benchmarks.monitor_delays

Scores are standard normal until the change. A stream with a false alarm before the change is left out.
"""

import copy

import numpy as np
from scipy.signal import lfilter
from scipy.stats import gmean

from conformalize.martingales import default_martingale, semi_online_p_values
from tests.benchmarks.harness import print_table
from tests.benchmarks.monitor_peers import build_peer_pairs

QUIET = (200, 2_000, 20_000)
HORIZON = 3_000
STREAM_COUNT = 300
ROWS = np.arange(HORIZON)

# The sets of peers. The main set is crepes' two stayers and all of online-cp's jumpers at their defaults.
MAIN_PEER_SET = "times sooner"
OTHER_CREPES = ("crepes drifter", "crepes step jumper")
PEER_SETS = {
    MAIN_PEER_SET: lambda name: name not in OTHER_CREPES,
    "without Legendre jumpers": lambda name: name not in OTHER_CREPES and "Legendre" not in name,
    "with drifter and step jumper": lambda name: True,
}

# Each takes standard normal noise and a generator, and returns the scores after the change.
TUNED_ON = {
    "mean +0.5": lambda z, rng: z + 0.5,
    "mean +1": lambda z, rng: z + 1,
    "sd x1.5": lambda z, rng: z * 1.5,
    "sd x0.5": lambda z, rng: z * 0.5,
    "sd x3": lambda z, rng: z * 3,
}
SHAPE_CHANGES = {
    "mean -0.7": lambda z, rng: z - 0.7,
    "mean +0.6, sd x1.8": lambda z, rng: 0.6 + 1.8 * z,
    "Student t, 2 degrees": lambda z, rng: rng.standard_t(2, HORIZON),
    "5% outliers at +5": lambda z, rng: z + 5 * (rng.random(HORIZON) < 0.05),
    "skewed, same mean and sd": lambda z, rng: rng.exponential(size=HORIZON) - 1,
    "two modes at -1.2 and 1.2": lambda z, rng: 0.5 * z + rng.choice([-1.2, 1.2], HORIZON),
    "clipped at 0.5": lambda z, rng: np.minimum(z, 0.5),
    "mean drifts +1 in 500 rows": lambda z, rng: z + ROWS / 500,
    "sd drifts +1 in 500 rows": lambda z, rng: z * (1 + ROWS / 500),
    "mean +1.5 for 40 rows only": lambda z, rng: z + 1.5 * (ROWS < 40),
    "wave of period 100": lambda z, rng: z + np.sin(2 * np.pi * ROWS / 100),
    "autocorrelation 0.6": lambda z, rng: lfilter([0.8], [1, -0.6], z),
}
# These had no part in the design. Do not tune the bets on them.
HELD_OUT = {
    "uniform, same mean and sd": lambda z, rng: rng.uniform(-(3**0.5), 3**0.5, HORIZON),
    "Laplace, sd x1.4": lambda z, rng: rng.laplace(size=HORIZON),
    "lognormal, same median": lambda z, rng: np.exp(z) - 1,
    "30% become 0": lambda z, rng: z * (rng.random(HORIZON) > 0.3),
    "20% shift by -2.5": lambda z, rng: z - 2.5 * (rng.random(HORIZON) < 0.2),
    "rounded to integers": lambda z, rng: np.round(z),
    "mean -0.3, sd x0.7": lambda z, rng: 0.7 * z - 0.3,
    "sign lost": lambda z, rng: np.abs(z),
    "sd x2.5 in 10 rows of every 50": lambda z, rng: z * np.where(ROWS % 50 < 10, 2.5, 1),
    "mean walks at random": lambda z, rng: z + np.cumsum(rng.normal(0, 0.05, HORIZON)),
    "every row comes twice": lambda z, rng: z[ROWS // 2],
    "differenced, same sd": lambda z, rng: (z - np.roll(z, 1)) / 2**0.5,
}


def measure_delay(martingale, p_values):
    """Rows up to and with the alarm; the horizon if there is none."""
    first = 0
    for last in (100, 300, 1_000, HORIZON):  # most alarms come early, and some peers are slow
        alarms = np.flatnonzero(martingale.update(p_values[first:last]) >= 2)
        if len(alarms):
            return first + alarms[0] + 1
        first = last
    return HORIZON


def compute_median_delays(martingales, changes, quiet, first_seed=0, stream_count=STREAM_COUNT):
    """{change: {martingale: median delay}}. All martingales see the same p-values."""
    delays = {change: {name: [] for name in martingales} for change in changes}
    for seed in range(first_seed, first_seed + stream_count):
        rng = np.random.default_rng([seed, quiet])
        before, noise = rng.normal(size=quiet), rng.normal(size=HORIZON)
        quiet_p_values = semi_online_p_values(before, seed)
        after = {
            change: semi_online_p_values(transform(noise, rng), seed, history=before)
            for change, transform in changes.items()
        }
        for name, template in martingales.items():
            martingale = copy.deepcopy(template)
            if martingale.update(quiet_p_values).max() < 2:
                for change, p_values in after.items():
                    delays[change][name].append(measure_delay(copy.deepcopy(martingale), p_values))
    return {change: {name: np.median(values) for name, values in each.items()} for change, each in delays.items()}


def select_peers(quiet):
    # A drifter has 1e-9 of its capital left after 20,000 rows, and would take most of the benchmark's time there.
    excluded = {"online-cp jumper", "crepes composite"} | ({"crepes drifter"} if quiet > 2_000 else set())
    return {name: equal for name, (_, equal) in build_peer_pairs().items() if name not in excluded}


def generate_table_rows(changes):
    def format_delay(delay):
        return f"{delay:.0f}" if delay < HORIZON else "none"

    ratios = {peer_set: [] for peer_set in PEER_SETS}
    for quiet in QUIET:
        for change, medians in compute_median_delays(
            {"ours": default_martingale(), **select_peers(quiet)}, changes, quiet
        ).items():
            ours = medians.pop("ours")
            best = {
                peer_set: min(filter(is_included, medians), key=medians.get)
                for peer_set, is_included in PEER_SETS.items()
            }
            for peer_set, name in best.items():
                ratios[peer_set].append(medians[name] / ours)
            peer = medians[best[MAIN_PEER_SET]]
            best_peer_name = best[MAIN_PEER_SET] if peer < HORIZON else ""
            yield (
                f"{quiet:,}",
                change,
                format_delay(ours),
                format_delay(peer),
                best_peer_name,
                *(f"{each[-1]:.2f}" for each in ratios.values()),
            )
    for name, summary in ("geometric mean", gmean), ("worst", min):
        yield "", name, "", "", "", *(f"{summary(each):.2f}" for each in ratios.values())


if __name__ == "__main__":
    for changes in TUNED_ON, HELD_OUT, SHAPE_CHANGES:
        print_table(["quiet rows", "change", "default", "best peer", "which", *PEER_SETS], generate_table_rows(changes))
