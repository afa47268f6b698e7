"""The peers' interval settings. Each takes (model, X, y, seed), fits, and returns a function from X to bounds."""

import logging
from functools import partial

from conformal_tights import ConformalCoherentQuantileRegressor
from crepes import WrapRegressor
from crepes.extras import DifficultyEstimator, MondrianCategorizer
from lightgbm import LGBMRegressor
from mapie import regression as mapie
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import KFold, train_test_split

from tests.benchmarks.tightness_data import COVERAGE

logging.disable(logging.INFO)  # MAPIE reports every crossed pair of quantiles


def _bind_bounds(fitted):
    return lambda X: fitted.predict_interval(X)[1][:, :, 0]


def _fit_and_calibrate(wrapper, X, y, seed):
    X_train, X_calibration, y_train, y_calibration = train_test_split(X, y, test_size=0.25, random_state=seed)
    return _bind_bounds(wrapper.fit(X_train, y_train).conformalize(X_calibration, y_calibration))


def fit_mapie_split(model, X, y, seed, score="absolute"):
    return _fit_and_calibrate(mapie.SplitConformalRegressor(model, COVERAGE, score, prefit=False), X, y, seed)


def fit_mapie_cv_plus(model, X, y, seed, score="absolute"):
    folds = KFold(5, shuffle=True, random_state=seed)
    return _bind_bounds(mapie.CrossConformalRegressor(model, COVERAGE, score, cv=folds).fit_conformalize(X, y))


def fit_mapie_gamma(model, X, y, seed):
    """The gamma score rejects targets and predictions that are not positive."""
    if y.min() <= 0:
        return None
    try:
        predict = fit_mapie_cv_plus(model, X, y, seed, "gamma")
    except ValueError:
        return None

    def predict_if_positive(X):
        try:
            return predict(X)
        except ValueError:
            return None

    return predict_if_positive


def fit_mapie_cqr(model, X, y, seed, is_cross_conformal=False):
    """Of the three models, only LightGBM has a quantile objective."""
    if not isinstance(model, LGBMRegressor):
        return None
    model = clone(model).set_params(objective="quantile", alpha=0.5)
    if not is_cross_conformal:
        return _fit_and_calibrate(mapie.ConformalizedQuantileRegressor(model, COVERAGE), X, y, seed)
    wrapper = mapie.CrossConformalizedQuantileRegressor(model, COVERAGE, random_state=seed)
    return _bind_bounds(wrapper.fit_conformalize(X, y))


def fit_crepes_normalized(model, X, y, seed, difficulty_source, mondrian=False):
    """Difficulty by the neighbours' targets or residuals; a forest calibrates out of bag, on all rows."""
    oob = isinstance(model, RandomForestRegressor)
    if difficulty_source == "trees" and not oob:
        return None
    X_train, X_calibration, y_train, y_calibration = (
        (X, X, y, y) if oob else train_test_split(X, y, test_size=0.25, random_state=seed)
    )
    wrapper = WrapRegressor(clone(model).set_params(oob_score=True) if oob else model)
    wrapper.fit(X_train, y_train)
    if difficulty_source == "trees":
        options = {"learner": wrapper.learner, "oob": True}
    elif difficulty_source == "targets":
        options = {"y": y_train, "oob": oob}
    else:
        fitted = wrapper.learner.oob_prediction_ if oob else wrapper.predict(X_train)
        options = {"residuals": y_train - fitted, "oob": oob}
    difficulty = DifficultyEstimator().fit(X_train, scaler=True, **options)
    if mondrian:
        bins = MondrianCategorizer().fit(
            X_train, de=difficulty, no_bins=max(2, min(10, len(y_calibration) // 100)), oob=oob
        )
        wrapper.calibrate(X_calibration, y_calibration, mc=bins, oob=oob, seed=seed)
    else:
        wrapper.calibrate(X_calibration, y_calibration, de=difficulty, oob=oob, seed=seed)
    return partial(wrapper.predict_int, confidence=COVERAGE)


def fit_conformal_tights(model, X, y, seed):
    fitted = ConformalCoherentQuantileRegressor(model, random_state=seed).fit(X, y)
    return partial(fitted.predict_interval, coverage=COVERAGE)


PEERS = {
    "MAPIE split": fit_mapie_split,
    "MAPIE normalized": partial(fit_mapie_split, score="residual_normalized"),
    "MAPIE CV+": fit_mapie_cv_plus,
    "MAPIE CV+ gamma": fit_mapie_gamma,
    "MAPIE CQR": fit_mapie_cqr,
    "MAPIE cross-CQR": partial(fit_mapie_cqr, is_cross_conformal=True),
    "crepes targets": partial(fit_crepes_normalized, difficulty_source="targets"),
    "crepes residuals": partial(fit_crepes_normalized, difficulty_source="residuals"),
    "crepes trees": partial(fit_crepes_normalized, difficulty_source="trees"),
    "crepes Mondrian": partial(fit_crepes_normalized, difficulty_source="targets", mondrian=True),
    "conformal-tights": fit_conformal_tights,
}
