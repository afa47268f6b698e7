"""Every public call that takes rows, each with the model that it wraps and the peer that implements it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from crepes import WrapClassifier, WrapRegressor
from crepes.extras import DifficultyEstimator
from lightgbm import LGBMClassifier, LGBMRegressor
from mapie import classification, regression
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge

from conformalize import ExchangeabilityMonitor, conformal_model, emp_coverage, interval_score

REGRESSOR, CLASSIFIER = LGBMRegressor(n_estimators=30, verbose=-1), LGBMClassifier(n_estimators=10, verbose=-1)
QUANTILES = [0.1, 0.5, 0.9]
CATEGORY_COLUMN = 9  # a column of 20 categories


def bind_method(name, *arguments):
    return lambda model, _: lambda X, y: getattr(model, name)(X, *arguments)


def bind_labelled_method(name):
    return lambda model, _: getattr(model, name)


BIND_PREDICT_FRAME = bind_method("predict_frame")


@dataclass
class InterfaceCase:
    name: str
    model: object
    fit_peer: Callable | None = None  # from (estimator, X, y) to a function of new (X, y)
    bind: Callable = BIND_PREDICT_FRAME  # from (fitted model, training X) to a function of new (X, y)
    min_row_count: int = 1

    def convert_target(self, y):
        return np.digitize(y, [-1, 1]) if is_classifier(self.model) else y


def generate_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(row_count, CATEGORY_COLUMN)), rng.integers(20, size=row_count)])
    return X, X[:, :CATEGORY_COLUMN] @ np.linspace(-1, 1, CATEGORY_COLUMN) + (1 + np.abs(X[:, 0])) * rng.normal(
        size=row_count
    )


def get_category(X):
    return X[:, CATEGORY_COLUMN]


def compute_likelihood_ratio(X):
    return np.exp(np.asarray(X)[:, 0] / 4)


def fit_crepes(
    estimator, X, y, call=lambda peer, X, y: peer.predict_int(X, confidence=0.9), is_normalized=False, **options
):
    train_count = len(X) * 3 // 4
    peer = (WrapClassifier if is_classifier(estimator) else WrapRegressor)(
        clone(estimator).fit(X[:train_count], y[:train_count])
    )
    if is_normalized:
        options["de"] = DifficultyEstimator().fit(X[:train_count], y=y[:train_count])
    peer.calibrate(X[train_count:], y[train_count:], **options)
    return partial(call, peer)


def fit_mapie(estimator, X, y, peer_class, predict_params=None, **options):
    peer, train_count = peer_class(clone(estimator), **options), len(X) * 3 // 4
    if hasattr(peer, "fit_conformalize"):
        peer.fit_conformalize(X, y)
    else:
        peer.fit(X[:train_count], y[:train_count]).conformalize(X[train_count:], y[train_count:])
    predict = peer.predict_set if is_classifier(estimator) else peer.predict_interval
    return lambda X, y: predict(X, **predict_params or {})


def fit_mapie_cqr(estimator, X, y):
    return fit_mapie(
        clone(estimator).set_params(objective="quantile", alpha=0.5), X, y, regression.ConformalizedQuantileRegressor
    )


def generate_interval_cases():
    make_model, fit_cross_peer = (
        partial(conformal_model, REGRESSOR),
        partial(fit_mapie, peer_class=regression.CrossConformalRegressor),
    )
    fit_bootstrap_peer = partial(fit_mapie, peer_class=regression.JackknifeAfterBootstrapRegressor, resampling=10)
    yield InterfaceCase("inductive", make_model(), fit_crepes)
    yield InterfaceCase("Mondrian", make_model(mondrian=CATEGORY_COLUMN), partial(fit_crepes, mc=get_category))
    yield InterfaceCase("weighted", make_model(likelihood_ratio=compute_likelihood_ratio))
    yield InterfaceCase("normalized", make_model(nonconformity="normalized"), partial(fit_crepes, is_normalized=True))
    yield InterfaceCase("cqr", make_model("cqr"), fit_mapie_cqr)
    yield InterfaceCase("cv+", make_model("cv+"), fit_cross_peer)
    yield InterfaceCase("cv_minmax", make_model("cv_minmax"), partial(fit_cross_peer, method="minmax"))
    yield InterfaceCase("jackknife+ab", make_model("jackknife+ab", n_resamples=10), fit_bootstrap_peer)
    yield InterfaceCase("jackknife+, Ridge", conformal_model(Ridge(), "jackknife+"))
    yield InterfaceCase("auto", make_model("auto"))
    yield InterfaceCase("pid", make_model("pid"))


def generate_set_cases():
    make_model = partial(conformal_model, CLASSIFIER)
    fit_split_peer = partial(fit_mapie, peer_class=classification.SplitConformalClassifier, prefit=False)
    randomized = {"conformity_score_params": {"include_last_label": "randomized"}}
    fit_cross_peer = partial(
        fit_mapie, peer_class=classification.CrossConformalClassifier, predict_params={"agg_scores": "crossval"}
    )
    yield InterfaceCase("LAC sets", make_model(), fit_split_peer)
    yield InterfaceCase(
        "RAPS sets", make_model("raps"), partial(fit_split_peer, conformity_score="raps", predict_params=randomized)
    )
    yield InterfaceCase("cv+ sets", make_model("cv+"), fit_cross_peer)
    yield InterfaceCase("auto sets", make_model("auto"))
    fit_p_value_peer = partial(fit_crepes, call=lambda peer, X, y: peer.predict_p(X))
    yield InterfaceCase("predict_p_values", make_model(), fit_p_value_peer, bind_method("predict_p_values"))


def generate_other_cases():
    make_model, fit_predictive_system = partial(conformal_model, REGRESSOR), partial(fit_crepes, cps=True)
    fit_quantile_peer = partial(
        fit_predictive_system, call=lambda peer, X, y: peer.predict_cps(X, lower_percentiles=[10, 50, 90])
    )
    fit_cdf_peer = partial(fit_predictive_system, call=lambda peer, X, y: peer.predict_cps(X, y=y))
    yield InterfaceCase(
        "predict_quantiles", make_model(), fit_quantile_peer, bind_method("predict_quantiles", QUANTILES)
    )
    yield InterfaceCase("predict_cdf", make_model(), fit_cdf_peer, bind_labelled_method("predict_cdf"))
    yield InterfaceCase("predict_crps", make_model(), None, bind_labelled_method("predict_crps"))
    fit_calibration_peer = partial(fit_crepes, call=lambda peer, X, y: peer.calibrate(X, y))
    yield InterfaceCase(
        "calibrate", make_model(), fit_calibration_peer, bind_labelled_method("calibrate"), min_row_count=9
    )
    yield InterfaceCase("update, aci", make_model("aci", horizon=1), None, bind_labelled_method("update"))
    yield InterfaceCase("backtest, aci", make_model("aci"), None, bind_labelled_method("backtest"))
    for metric, name in ((emp_coverage, "emp_coverage"), (interval_score, "interval_score")):
        yield InterfaceCase(name, make_model(), None, lambda model, _, metric=metric: partial(metric, model))
    yield InterfaceCase("monitor, errors", make_model(), None, lambda model, _: ExchangeabilityMonitor(model).update)
    yield InterfaceCase(
        "monitor, both channels", make_model(), None, lambda model, X: ExchangeabilityMonitor(model, X).update
    )


def list_cases():
    return [*generate_interval_cases(), *generate_set_cases(), *generate_other_cases()]
