"""Intervals of `method="auto"` compared with those of MAPIE, crepes and conformal-tights."""

from functools import partial

import numpy as np
from lightgbm import LGBMRegressor
from scipy.stats import gmean
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

import conformalize
from tests.benchmarks.harness import print_table
from tests.benchmarks.tightness_data import COVERAGE, load_dataset, parse_arguments, run_setting, split_dataset
from tests.benchmarks.tightness_peers import PEERS

DATASETS = ["bike_hourly", "community", "concrete", "diamonds", "house_sales", "lipophilicity"]
LIBRARIES = ["MAPIE", "crepes", "conformal-tights"]


def make_models(seed):
    return {
        "LightGBM": LGBMRegressor(verbose=-1, n_jobs=1, random_state=seed),
        "forest": RandomForestRegressor(50, max_features="sqrt", random_state=seed),
        "Ridge": Ridge(),
    }


def fit_conformalize(model, X, y, seed, method="auto", **options):
    return conformalize.conformal_model(model, method, random_state=seed, **options).fit(X, y).predict_interval


class SettingMetrics:
    """One setting's intervals over all splits."""

    def __init__(self, results, targets):
        bounds, fit_seconds, predict_seconds = zip(*results, strict=True)
        (lower, upper), y = np.concatenate(bounds).T, np.concatenate(targets)
        covered = (lower <= y) & (y <= upper)
        self.coverage, self.width = covered.mean(), np.mean(upper - lower)
        self.score = self.width + 2 / (1 - COVERAGE) * np.mean((lower - y).clip(0) + (y - upper).clip(0))
        self.worst_decile = min(decile.mean() for decile in np.array_split(covered[np.argsort(lower + upper)], 10))
        self.fit_seconds = np.mean(fit_seconds)
        self.seconds = self.fit_seconds + np.mean(predict_seconds)


def evaluate_settings(options, name, X, y, model_name):
    """The metrics of each setting that succeeds on every split."""
    settings = {**PEERS, "auto": fit_conformalize} | (
        {"cv+": partial(fit_conformalize, method="cv+")} if model_name == "LightGBM" else {}
    )
    results, targets = {setting_name: [] for setting_name in settings}, []
    for seed in range(options.splits):
        X_train, y_train, X_test, y_test = split_dataset(X, y.astype(float), seed)
        targets.append(y_test)
        for setting_name, setting in settings.items():
            inputs = clone(make_models(seed)[model_name]), X_train, y_train, seed, X_test
            results[setting_name].append(
                run_setting(options.cache, (name, model_name, seed, setting_name), setting, *inputs)
            )
    return {setting_name: SettingMetrics(runs, targets) for setting_name, runs in results.items() if all(runs)}


def find_best_setting(outcomes, libraries):
    return min(
        (setting_name for setting_name in outcomes if setting_name.startswith(tuple(libraries))),
        key=lambda setting_name: outcomes[setting_name].score,
    )


def find_best_score(outcomes):
    return outcomes[find_best_setting(outcomes, LIBRARIES)].score


def format_four_digits(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"


def format_row(name, model_name, outcomes):
    """Each library's best score is a multiple of auto's. The last columns give auto / best peer."""
    auto, best = outcomes["auto"], find_best_setting(outcomes, LIBRARIES)
    cells = [
        (
            f"{metrics.coverage:.3f}",
            format_four_digits(metrics.width),
            f"{metrics.worst_decile:.2f}",
            f"{metrics.seconds:.1f}",
        )
        for metrics in (auto, outcomes[best])
    ]
    peer_ratios = [
        f"{outcomes[find_best_setting(outcomes, [library])].score / auto.score:.2f}" for library in LIBRARIES
    ]
    return (
        name,
        model_name,
        format_four_digits(auto.score),
        *peer_ratios,
        best,
        *map(" / ".join, zip(*cells, strict=True)),
    )


def print_report(options, get_dataset):
    fit_conformalize(Ridge(), np.eye(200), np.arange(200), 0)  # compiles the kernels before anything is timed
    model_names = list(make_models(0))
    outcomes = {
        (name, model): evaluate_settings(options, name, *get_dataset(name), model)
        for name in options.sets
        for model in model_names
    }
    header = ["data", "model", "score", *LIBRARIES, "best peer", "coverage", "width", "worst decile", "CPU seconds"]
    print_table(header, (format_row(*key, value) for key, value in outcomes.items()))

    def summarize_group(group_name, keys, ratios):
        coverage = np.mean([outcomes[key]["auto"].coverage for key in keys])
        return group_name, f"{gmean(ratios):.3f}", f"{max(ratios):.3f}", f"{coverage:.3f}"

    ratios = {key: value["auto"].score / find_best_score(value) for key, value in outcomes.items()}
    groups = {"all": list(outcomes)} | {model: [key for key in outcomes if key[1] == model] for model in model_names}
    rows = [summarize_group(group_name, keys, [ratios[key] for key in keys]) for group_name, keys in groups.items()]
    # The baseline is the best combination of any model and any peer.
    cross_model_ratios = [
        outcomes[name, "LightGBM"]["auto"].score / min(find_best_score(outcomes[name, model]) for model in model_names)
        for name in options.sets
    ]
    rows.append(summarize_group("LightGBM, against peers with any model", groups["LightGBM"], cross_model_ratios))
    print_table(["model", "score / best peer's: geometric mean", "largest", "mean coverage"], rows)
    fit_time_ratios = {
        key[0]: outcomes[key]["auto"].fit_seconds / outcomes[key]["cv+"].fit_seconds for key in groups["LightGBM"]
    }
    print(
        "\nFit time over that of cv+, with LightGBM:",
        ", ".join(f"{name} {ratio:.1f}" for name, ratio in fit_time_ratios.items()),
    )


if __name__ == "__main__":
    options = parse_arguments(__doc__, DATASETS)
    print_report(options, partial(load_dataset, options.data))
