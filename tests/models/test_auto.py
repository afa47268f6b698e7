"""`method="auto"`: its auxiliary models against reference implementations, and its public behavior."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse, stats
from scipy.spatial.distance import cdist
from sklearn.dummy import DummyRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from conformalize import conformal_model, interval_score
from conformalize.kernels.neighbors import assign_neighbors
from conformalize.kernels.oblivious_trees import GAMMA, HUBER, QUANTILE, score_thresholds
from conformalize.models.auto import ridge
from conformalize.models.auto.boosting import BinMapper, BoostingParams, fit_trees
from conformalize.models.auto.classification import compute_adjusted_log_probabilities, compute_class_lifts
from conformalize.models.auto.landmarks import compute_landmarks
from conformalize.models.auto.log_transform import LogTransform
from conformalize.models.auto.sample import InnerSplit, TrainingSample
from conformalize.models.training import TrainingData
from tests.binomial import assert_rate
from tests.synthetic import (
    CentroidClassifier,
    LeastSquaresRegressor,
    compute_coverage_mask,
    make_classification_data,
    make_regression_data,
)


def fit_auto(X, y, model=None, fit_params=None, **params):
    model = LeastSquaresRegressor() if model is None else model
    return conformal_model(model, "auto", random_state=0, **params).fit(X, y, **(fit_params or {}))


def make_sample(X, y, weights=None, groups=None):
    params = {} if weights is None else {"sample_weight": weights}
    split = InnerSplit.from_training(TrainingData(Ridge(), X, y, params, groups, 0, 0.9))
    return TrainingSample.from_split(split, Ridge().fit(X, y), np.ones(len(y), bool))


def test_bin_mapper_any_column_matches_searchsorted():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=3000), rng.integers(5, size=3000), np.ones(3000), rng.random(3000) < 0.1])
    bins = BinMapper.fit(X)
    assert 240 < bins.n_bins[0] <= 256
    assert bins.n_bins[1:].tolist() == [5, 1, 2]
    expected = [np.searchsorted(e[: n - 1], x) for e, n, x in zip(bins.edges, bins.n_bins, X.T, strict=True)]
    np.testing.assert_array_equal(bins.transform(X).codes, expected)


def test_score_thresholds_random_gradients_matches_brute_force():
    rng = np.random.default_rng(0)
    bins, leaves = rng.integers(7, size=200).astype(np.uint8), rng.integers(3, size=200).astype(np.uint8)
    gradients, weights = rng.integers(-999, 999, 200), rng.integers(1, 500, 200)
    scores = np.empty(7, np.float32)
    score_thresholds(bins, leaves, (gradients << 32) + weights, 3.0, np.empty(4 * 7, np.int64), scores)
    children = [
        [(leaves == leaf) & ((bins > threshold) == side) for leaf in range(4) for side in (0, 1)]
        for threshold in range(7)
    ]
    expected = [
        sum(gradients[child].sum() ** 2 / (weights[child].sum() + 3) for child in threshold) for threshold in children
    ]
    np.testing.assert_allclose(scores, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "loss_parameter", "factor"), [(HUBER, 99.0, 1), (GAMMA, 99.0, 1), (QUANTILE, 0.2, -np.log(0.2))]
)
def test_fit_trees_each_loss_estimates_its_statistic(loss, loss_parameter, factor):
    rng = np.random.default_rng(0)
    X, folds = rng.normal(size=(6000, 4)), np.arange(6000) % 2
    means = np.where((X[:, 0] > 0.3) & (X[:, 2] < 0), 3.0, 0.5)
    binned = BinMapper.fit(X).transform(X)
    plan = BoostingParams(100, 2, 0.2, 5.0, loss)
    trees, out_of_fold, _ = fit_trees(
        binned, rng.exponential(means), np.ones(6000), folds, plan, loss_parameter, np.zeros(4), rng
    )
    assert np.median(np.abs(out_of_fold / (factor * means) - 1)) < 0.15

    bits = binned.codes[trees.features] > trees.thresholds[:, :, None]
    by_tree = np.take_along_axis(trees.leaf_values, 2 * bits[:, 0] + bits[:, 1], axis=1)
    link = (lambda totals: totals) if loss == HUBER else np.exp
    np.testing.assert_allclose(trees.predict(binned), link(by_tree.sum(axis=0)))
    by_fold = 2 * by_tree.reshape(2, -1, 6000).sum(axis=1)
    np.testing.assert_allclose(out_of_fold, link(by_fold[folds, np.arange(6000)]))


def test_fit_trees_pure_noise_keeps_no_trees():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2000, 4)), rng.normal(size=2000)
    boosted = fit_trees(
        BinMapper.fit(X).transform(X),
        y,
        np.ones(2000),
        np.arange(2000) % 3,
        BoostingParams(50, 6, 0.3, 1.0),
        9.0,
        np.zeros(4),
        rng,
    )
    assert not len(boosted.trees.leaf_values)


@pytest.mark.parametrize("kind", ["small sample", "large sample", "wide", "linear"])
def test_ridge_out_of_fold_matches_refit(kind, monkeypatch):
    X, y = make_regression_data(200)
    rng = np.random.default_rng(1)
    if kind == "wide":
        X = np.column_stack([X, rng.normal(size=(200, 200))])
    sample = make_sample(X, y, weights=rng.uniform(0.5, 2, len(y)))
    targets, rows, weights = y[sample.rows, None] - 20, sample.matrix, sample.weights
    monkeypatch.setattr(ridge, "_tune_kernel", lambda rows, targets: (np.ones(X.shape[1]), 0.3))
    if kind == "linear":
        model, held_out = ridge.fit_linear_ridge(sample, targets)
        basis, penalty, alphas = np.c_[rows, np.full(len(y), 10)], np.eye(4), [0.1, 3, 30, 300]
    else:
        model, held_out = ridge.fit_kernel_ridge(sample, targets, np.ones(X.shape[1]), 100 if "small" in kind else 20)
        rows, landmarks = rows.clip(-4, 4) * model.column_scales, model.landmarks
        basis = (1 + cdist(rows, landmarks, "sqeuclidean")) ** -0.5
        penalty = (1 + cdist(landmarks, landmarks, "sqeuclidean")) ** -0.5 + 1e-6 * np.eye(len(landmarks))
        alphas = [0.3] if "small" in kind else [0.3, 0.1, 0.9]
        # A row is further from the centroid of the other rows in its group.
        assert (held_out.max_similarity <= basis.max(axis=1) + 1e-5).all()
        assert (held_out.max_similarity < basis.max(axis=1) - 1e-4).mean() > 0.2

    def refit_and_predict(mask, alpha):
        weighted = basis[mask].T * weights[mask]
        return basis @ np.linalg.solve(weighted @ basis[mask] + alpha * penalty, weighted @ targets[mask])

    def predict_out_of_fold(alpha):
        predictions = np.array([refit_and_predict(sample.folds != fold, alpha) for fold in range(8)])
        return predictions[sample.folds, np.arange(len(y))]

    candidates = {alpha: predict_out_of_fold(alpha) for alpha in alphas}
    best = min(candidates, key=lambda alpha: weights @ np.abs(candidates[alpha] - targets).ravel())
    tolerance = 1e-3 if kind == "wide" else 1e-7
    np.testing.assert_allclose(held_out.values, candidates[best], atol=tolerance)
    np.testing.assert_allclose(
        model.predict(sample.matrix).values, refit_and_predict(weights > 0, best), atol=tolerance
    )


@pytest.mark.parametrize(("landmark_count", "partition_count"), [(10, 1), (30, 1), (40, 2), (70, 2)])
def test_compute_landmarks_duplicated_rows_isolates_no_row(landmark_count, partition_count):
    rng = np.random.default_rng(0)
    distinct_rows = rng.normal(size=(103, 3))
    rows = np.tile(distinct_rows, (6, 1))
    centers, memberships = compute_landmarks(rows, rows[:, :1], landmark_count, rng)
    assert centers.shape == (landmark_count, 3)
    assert len(memberships) == partition_count
    incidence = (memberships[:, None, :103] == np.arange(memberships.max() + 1)[:, None]).sum(axis=0)
    assert (incidence.sum(axis=1) == 5).all()
    np.testing.assert_allclose(centers[: len(incidence)], incidence @ distinct_rows / 5)
    # A leverage of 1 would mean that the row is a linear combination of the centroids.
    assert np.diag(np.linalg.pinv(incidence) @ incidence).max() < 0.9


def test_assign_neighbors_random_distances_matches_brute_force():
    distances = np.random.default_rng(0).random((6, 20))
    expected, unassigned = np.empty((6, 3), int), set(range(20))
    for rank, seeds in enumerate([range(6), reversed(range(6)), range(6)]):
        for seed in seeds:
            expected[seed, rank] = min(unassigned, key=distances[seed].__getitem__)
            unassigned.remove(expected[seed, rank])
    np.testing.assert_array_equal(assign_neighbors(distances, 3), expected)


def test_bin_mapper_distinct_values_share_bins():
    X = np.random.default_rng(0).normal(size=(200, 1))
    assert np.bincount(BinMapper.fit(X).transform(X).codes[0]).min() == 5


def test_auto_fewer_distinct_rows_than_a_group_separates_classes():
    X = (np.arange(300) % 3).astype(float)[:, None]
    y = (X[:, 0] == 1).astype(int)
    sets = fit_auto(X, y, LogisticRegression(), cv=2).predict_set(X[:3])
    assert sets.tolist() == [[True, False], [False, True], [True, False]]


def test_kernel_ridge_relevant_column_gets_largest_scale():
    X = np.random.default_rng(0).normal(size=(200, 5))
    sample = make_sample(X, X[:, 0])
    column_scales = ridge.fit_kernel_ridge(sample, np.sin(2 * sample.matrix[:, 3:4]), np.ones(5), 200)[0].column_scales
    assert column_scales[3] > 3 * np.delete(column_scales, 3).max()


@pytest.mark.parametrize(("sign", "growth"), [(1, 1), (-1, 1), (1, 0)])
def test_log_transform_heteroscedastic_errors_is_nonlinear_and_invertible(sign, growth):
    rng = np.random.default_rng(0)
    level = np.exp(rng.normal(size=500))
    errors = 0.1 * level**growth * rng.normal(size=500)
    transform = LogTransform.fit(sign * (level + errors), sign * level, sign * errors)
    assert np.sign(transform.curvature * transform.unit) == sign * growth
    probes = np.linspace(-1000, 1000, 2001)
    assert (np.diff(transform.apply(probes)) > 0).all()
    np.testing.assert_allclose(transform.invert(transform.apply(probes)), probes, atol=1e-9)


def test_training_sample_groups_are_not_split():
    groups = np.arange(400) % 40
    sample = make_sample(*make_regression_data(400), groups=groups)
    assert len(set(zip(groups[sample.rows], sample.folds, strict=True))) == 40
    inner_training = InnerSplit.from_training(sample.training).take_inner_training()
    assert not set(inner_training.groups) & set(groups[sample.take_validation_rows()[1]])


@pytest.mark.parametrize("rows", [make_regression_data, make_classification_data])
def test_auto_changed_calibration_rows_leave_fold_predictor_unchanged(rows):
    X, y = rows(400)
    first, second = np.arange(200), np.arange(200, 400)
    X_other, y_other = X.copy(), y.copy()
    X_other[second], y_other[second] = rows(200, seed=1)
    model, cv = CentroidClassifier() if rows is make_classification_data else None, [(first, second), (second, first)]
    one, other = (fit_auto(*data, model, cv=cv).state_.ensemble.predictors for data in [(X, y), (X_other, y_other)])
    np.testing.assert_equal(tuple(one[0].predict_outputs(X)), tuple(other[0].predict_outputs(X)))
    assert not np.allclose(one[1].predict_outputs(X)[0], other[1].predict_outputs(X)[0])


@pytest.mark.parametrize("rows", [make_regression_data, make_classification_data])
def test_auto_fitted_auxiliary_models_cover_at_each_level(rows):
    coverage_masks = []
    for seed in range(12):
        X, y = rows(1150, seed)
        if rows is make_classification_data:
            sets = fit_auto(X[:150], y[:150], CentroidClassifier(), allow_empty=True).predict_set(X[150:], [0.6, 0.9])
            coverage_masks.append(sets[np.arange(1000), y[150:]])
        else:
            coverage_masks.append(
                compute_coverage_mask(fit_auto(X[:150], y[:150]).predict_interval(X[150:], [0.6, 0.9]), y[150:, None])
            )
    trials = round(12 / (1 / 150 + 1 / 1000))  # a fit's coverage varies with its calibration rows too
    for fraction, level in zip(np.mean(coverage_masks, axis=(0, 1)), [0.6, 0.9], strict=True):
        assert_rate(round(fraction * trials), trials, level, level + 0.025)


def test_auto_lognormal_target_approaches_true_quantiles():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(7000, 4))
    distribution = stats.lognorm(0.1 + 0.3 * (X[:, 2] > 0), scale=np.exp(np.sin(2 * X[:, 0]) + X[:, 1] / 2))
    y, new = distribution.rvs(random_state=rng), slice(2000, None)
    model = fit_auto(X[:2000], y[:2000])
    bounds, best = model.predict_interval(X[new]), np.column_stack(distribution.interval(0.9))[new]
    assert interval_score(y[new], bounds, coverage=0.9) < 1.15 * interval_score(y[new], best, coverage=0.9)
    assert compute_coverage_mask(bounds, y[new])[X[new, 2] > 0].mean() > 0.87
    assert model.choices_.select((pl.col("bend") > 0) & pl.col("adaptive") & (pl.col("model") < 0.2)).to_series().all()


def test_auto_well_specified_model_scores_like_cv_plus():
    ratios = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(2500, 8))
        y = X @ rng.normal(size=8) + rng.normal(size=2500)
        models = (
            fit_auto(X[:500], y[:500]),
            conformal_model(LeastSquaresRegressor(), "cv+", random_state=0).fit(X[:500], y[:500]),
        )
        ratios.append(np.divide(*(interval_score(y[500:], m.predict_interval(X[500:]), coverage=0.9) for m in models)))
    assert np.mean(ratios) < 1.03


@pytest.mark.parametrize(("n", "scale"), [(9, 1), (60, 1), (300, 0)])
def test_auto_few_rows_or_constant_target_equals_cv_plus(n, scale):
    X, y = make_regression_data(n)
    y = 7 + scale * y
    cv_plus = conformal_model(LeastSquaresRegressor(), "cv+", random_state=0).fit(X, y)
    np.testing.assert_allclose(fit_auto(X, y).predict_interval(X), cv_plus.predict_interval(X))
    assert not hasattr(cv_plus, "choices_")


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0), (1e9, 0), (1.8, 32)])
def test_auto_affine_target_gives_equivariant_bounds(unit, origin):
    X, y = make_regression_data(200)
    bounds = fit_auto(X, unit * y + origin).predict_interval(X)
    np.testing.assert_allclose((bounds - origin) / unit, fit_auto(X, y).predict_interval(X), rtol=1e-6)


def test_auto_zero_inflated_target_sets_floor_and_covers():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    y = (X[:, 0] + rng.normal(size=2000)).clip(0)
    model = fit_auto(X[:600], y[:600])
    bounds = model.predict_interval(X[600:])
    assert (model.choices_["floor"] == 0).all()
    assert np.median(bounds[X[600:, 0] < 0, 0]) == pytest.approx(0, abs=0.03)
    assert_rate(round(compute_coverage_mask(bounds, y[600:]).mean() * 420), 420, 0.9, 0.95)


def test_auto_zero_weight_rows_are_ignored():
    X, y = make_regression_data(600)
    is_corrupted = np.arange(600) % 2 == 0
    model = fit_auto(X, y + 50 * is_corrupted, Ridge(), {"sample_weight": 1.0 - is_corrupted})
    assert np.abs(model.predict(X) - 20 - 2 * X[:, 0]).mean() < 0.5


def test_auto_text_and_missing_values_are_used():
    rng = np.random.default_rng(0)
    town, size = rng.choice(["b", "a", "c"], 400), np.where(rng.random(400) < 0.3, np.nan, rng.normal(size=400))
    y = 5.0 * (town == "b") + np.nan_to_num(size, nan=4) + rng.normal(0, 0.1, 400)
    X = pl.DataFrame({"town": town, "size": size, "empty": np.nan})
    model = fit_auto(X[:300], y[:300], DummyRegressor())
    assert np.abs(model.predict(X[300:]) - y[300:]).mean() < 0.2
    assert np.isfinite(model.predict_interval(X[:2].with_columns(town=pl.lit("new"), size=np.inf))).all()


@pytest.mark.parametrize("as_counts", [False, True])
def test_auto_bag_of_words_gives_model_high_weight(as_counts):
    rng = np.random.default_rng(0)
    words = rng.integers(300, size=(1100, 20))
    X, y = [" ".join(f"w{word}" for word in row) for row in words], (words % 7).sum(axis=1) + rng.normal(size=1100)
    model = make_pipeline(CountVectorizer(), Ridge())
    if as_counts:
        X, model = sparse.csr_array(CountVectorizer().fit_transform(X)), Ridge()
    fitted = fit_auto(X[:900], y[:900], model)
    assert fitted.choices_["model"].min() > 0.75
    assert np.diff(fitted.predict_interval(X[900:])).mean() < 7  # 30 without the model


def test_auto_multiple_targets_fits_separate_bands():
    X, y = make_regression_data(2400)
    Y = np.column_stack([y, 1000 * np.sin(2 * X[:, 2]) + y])
    model = fit_auto(X[:400], Y[:400], Ridge())
    bounds = model.predict_interval(X[400:])
    assert model.choices_["target"].to_list() == [0, 1] * 5
    assert np.diff(bounds[:, 1]).mean() < 200  # about 2,000 around the linear model
    assert_rate(round(compute_coverage_mask(bounds[:, 0], y[400:]).mean() * 333), 333, 0.9, 0.925)


def test_auto_frozen_model_is_refined_on_reserved_rows():
    X, y = make_regression_data(3000)
    frozen = FrozenEstimator(DummyRegressor().fit(X[:9], y[:9]))
    model = fit_auto(X[:1000], y[:1000], frozen)
    bounds = model.predict_interval(X[1000:])
    assert model.n_calibration_ == 600
    assert np.diff(bounds).mean() < 5.5  # 8 around the constant
    assert_rate(round(compute_coverage_mask(bounds, y[1000:]).mean() * 460), 460, 0.9)


def test_auto_misspecified_classifier_gives_small_sets():
    X = np.random.default_rng(0).normal(size=(1500, 2))
    y = np.digitize(np.hypot(*X.T), [0.9, 1.5])
    assert fit_auto(X[:500], y[:500], CentroidClassifier()).predict_set(X[500:]).sum(axis=1).mean() < 1.1


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
def test_auto_rare_class_is_covered():
    fractions = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        y = (rng.random(5000) < 0.08).astype(int)
        X = rng.normal(size=(5000, 2)) + y[:, None]
        model = fit_auto(X[:2500], y[:2500], LogisticRegression(), allow_empty=True, cv=2)
        fractions.append(model.predict_set(X[2500:][y[2500:] == 1])[:, 1].mean())
    # Each fit estimates its lifts from about 70 rows of the class, and is tested on 200. `cv+` covers under 0.2.
    assert_rate(round(np.mean(fractions) * 250), 250, 0.75, 0.8)


def test_adjusted_log_probabilities_flat_row_is_increased():
    flat, peaked = compute_adjusted_log_probabilities(np.array([[0.1, 0.3, 0.3, 0.3], [0.1, 0.9, 0.0, 0.0]]))
    assert flat[0] > peaked[0] > peaked[2] > -np.inf


def test_class_lifts_only_undercovered_class_is_positive():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [3000, 500, 1])
    log_probabilities = rng.normal(size=len(labels)) - 3 * labels
    lifts = compute_class_lifts(log_probabilities, labels, 4, 0.9)
    lifted = log_probabilities + lifts[labels]
    assert (lifts > 0).tolist() == [False, True, False, False]
    assert np.mean(lifted[labels == 1] < np.quantile(lifted, 0.1)) == pytest.approx(0.2, abs=0.02)
