import numpy as np
import pandas as pd
import polars as pl
import pytest
from joblib import parallel_config
from polars.testing import assert_frame_equal
from scipy import sparse
from sklearn import clone, config_context
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    KFold,
    ShuffleSplit,
    TimeSeriesSplit,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from conformalize import (
    conformal_model,
    emp_coverage,
    evaluate,
    from_function,
    interval_score,
    mean_set_size,
    mean_width,
)
from tests.binomial import assert_rate
from tests.synthetic import (
    LeastSquaresRegressor,
    RecordingRegressor,
    convert_to_container,
    get_first_column,
    make_classification_data,
    make_indexed_data,
    make_regression_data,
)

X, Y = make_regression_data(400)
MODEL = conformal_model(Ridge(), random_state=0)


def test_evaluate_tables_match_loop_over_folds():
    models, cv = {"split": MODEL, "plus": conformal_model(Ridge(), "cv+", random_state=1)}, KFold(3)
    result = evaluate(models, X, Y, cv, coverage=[0.5, 0.9])
    assert result.summary.select("model", "level").rows() == [(name, level) for name in models for level in (0.5, 0.9)]
    for row in result.per_fold.iter_rows(named=True):
        train, test = list(cv.split(X))[row["fold"]]
        bounds = clone(models[row["model"]]).fit(X[train], Y[train]).predict_interval(X[test], row["level"])
        assert row["emp_coverage"] == pytest.approx(emp_coverage(Y[test], bounds))
        assert row["mean_width"] == pytest.approx(mean_width(bounds))
        assert row["interval_score"] == pytest.approx(interval_score(Y[test], bounds, coverage=row["level"]))
    assert (result.predictions["y"].to_numpy() == Y[result.predictions["row"]]).all()
    assert result.summary["emp_coverage"][3] == result.predictions.filter(model="plus", level=0.9)["covered"].mean()
    assert not hasattr(MODEL, "guarantee_")
    with pytest.raises(ValueError, match="several models"):
        _ = result.coverage


def test_evaluate_unseeded_splitter_shares_folds_between_models():
    models = {"a": conformal_model(Ridge()), "b": conformal_model(Ridge())}
    a, b = evaluate(models, X, Y, KFold(shuffle=True), random_state=None).predictions.partition_by("model")
    assert a.drop("model").equals(b.drop("model"))


def test_evaluate_containers_and_threads_give_same_result():
    expected = evaluate(MODEL, X, Y).predictions
    reindexed_y = pd.DataFrame({"y": Y}, index=np.arange(400) % 7)
    with_target = convert_to_container(X, "polars").with_columns(target=Y).lazy()
    with parallel_config(backend="threading"):
        results = [
            evaluate(MODEL, convert_to_container(X, "pandas"), reindexed_y, n_jobs=2),
            evaluate(MODEL, with_target, "target"),
        ]
    for result in results:
        np.testing.assert_allclose(result.predictions["lower"], expected["lower"])
    assert evaluate(MODEL, sparse.coo_matrix(X), list(Y)).coverage == pytest.approx(
        expected["covered"].mean(), abs=0.01
    )


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(list("dcbaz"))])
def test_evaluate_classifier_reports_filled_fraction(dtype):
    features, codes = make_classification_data(300)
    y = pl.Series(list("abcd")).gather(codes).scatter(0, "z").cast(dtype)
    model = conformal_model(LogisticRegression(), coverage=0.5, random_state=0)
    train, test = np.arange(100, 300), np.arange(100)
    result = evaluate(
        {"filled": model, "unfilled": clone(model).set_params(allow_empty=True)}, features, y, [(train, test)]
    )
    filled, unfilled = result.summary.iter_rows(named=True)
    model.fit(features[train], y[train])
    assert filled["emp_coverage"] == emp_coverage(model, features[test], y[test])
    assert filled["mean_set_size"] == mean_set_size(model, features[test], y[test])
    assert filled["filled"] == pytest.approx(filled["mean_set_size"] - unfilled["mean_set_size"]) != 0
    assert unfilled["filled"] == 0
    assert result.by_class.filter(pl.col("class") == "z")["emp_coverage"].to_list() == [0, 0]


def test_evaluate_multiple_targets_reports_each():
    y = pd.DataFrame({"a": Y, "b": 100 * make_regression_data(400, seed=1)[1]})
    result = evaluate({"each": MODEL, "joint": clone(MODEL).set_params(multioutput="joint")}, X, y)
    a, b, joint_a, joint_b = result.summary.iter_rows(named=True)
    assert (a["output"], b["output"]) == ("a", "b")
    assert b["mean_width"] > 50 * a["mean_width"]
    all_covered = (
        result.predictions.filter(model="joint").group_by("row").agg(pl.col("y").is_between("lower", "upper").all())
    )
    assert joint_a["emp_coverage"] == joint_b["emp_coverage"] == all_covered["y"].mean()


def test_by_names_values_and_functions_give_same_table():
    frame = convert_to_container(X, "polars").with_columns(kind=pl.when(pl.col("c0") > 0).then(1.0))
    model = conformal_model(from_function(get_first_column))
    table = evaluate(model, frame, Y, by=["kind", "c1"]).by_group
    assert table.filter(by="kind").select("group", "n").rows() == [("1", sum(X[:, 0] > 0)), (None, sum(X[:, 0] <= 0))]
    ranges = table.filter(by="c1")
    assert ranges["n"].to_list() == [80] * 5
    assert ranges["group"][0] == f"{X[:, 1].min():.4g} to {np.sort(X[:, 1])[79]:.4g}"
    for by in (X[:, 1], list(X[:, 1]), lambda rows: rows["c1"], {"scale": "c1"}):
        assert_frame_equal(evaluate(model, frame, Y, by=by).by_group.drop("by"), ranges.drop("by"))


def test_findings_undercoverage_names_model_and_group():
    rng = np.random.default_rng(0)
    noisy = rng.random(3000) < 0.15
    features, y = rng.normal(size=(3000, 200)), rng.normal(size=3000) * np.where(noisy, 5, 1)
    valid = evaluate(MODEL, features[:, :2], y, by={"noisy": noisy})
    assert valid.findings[0].startswith("No overall coverage is significantly below")
    assert "significantly undercovers noisy = true" in valid.findings[1]
    overfitted = evaluate(conformal_model(Ridge(), "naive"), features[:400], y[:400])
    assert "significantly below the target of 90%" in str(overfitted)


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
@pytest.mark.parametrize("design", ["folds", "one split", "repeated", "groups"])
def test_confidence_interval_dependent_rows_contains_true_coverage(design):
    """A plain binomial interval fails this in each design."""
    cv = {"one split": ShuffleSplit(1, test_size=0.8), "repeated": ShuffleSplit(4, test_size=0.5)}.get(design, 2)
    groups = np.arange(600) // 10 if design == "groups" else None
    if groups is None:
        model = conformal_model(LeastSquaresRegressor(), coverage=0.8, calibration_size=39)
    else:
        model = conformal_model(from_function(get_first_column), coverage=0.8)
    rng, rows = np.random.default_rng(0), []
    for seed in range(100):
        y = rng.normal(size=600) if groups is None else rng.normal(size=60)[groups] + rng.normal(size=600) / 100
        rows.append(evaluate(model, np.zeros((600, 1)), y, cv, groups=groups, random_state=seed).summary)
    table = pl.concat(rows)
    assert_rate(((table["ci_low"] > 0.8) | (table["ci_high"] < 0.8)).sum(), 100, 0, 0.05)
    if design != "groups":  # where calibration on the other half cancels nearly all of the sampling error
        assert (table["ci_high"] - table["ci_low"]).mean() < 2 * 3.92 * table["emp_coverage"].std()


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
@pytest.mark.parametrize(
    ("nesting", "routing"), [("bare", False), ("pipeline", False), ("pipeline", True), ("search", False)]
)
def test_evaluate_groups_reach_inner_split(nesting, routing, monkeypatch):
    rows, y = make_indexed_data(240)
    groups, fitted_rows, fit = np.arange(240) % 24, [], RecordingRegressor.fit
    monkeypatch.setattr(
        RecordingRegressor, "fit", lambda self, X, y: fitted_rows.append(X[:, 0].astype(int)) or fit(self, X, y)
    )
    model = conformal_model(RecordingRegressor())
    model = {
        "bare": model,
        "pipeline": make_pipeline(FunctionTransformer(), model),
        "search": GridSearchCV(model, {"coverage": [0.9]}, cv=GroupKFold(2)),
    }[nesting]
    with config_context(enable_metadata_routing=routing):
        result = evaluate(model, rows, y, 3, groups=pd.Series(groups).astype(str))
    assert len(fitted_rows) >= 3
    assert all(set(np.bincount(groups[fitted])) <= {0, 10} for fitted in fitted_rows)
    assert result.predictions.group_by(pl.col("row") % 24).agg(pl.n_unique("fold"))["fold"].max() == 1


def test_evaluate_sample_weight_is_sliced_per_fold():
    weights, (train, test) = 1 + X[:, 0] ** 4, np.split(np.arange(400), [300])
    result = evaluate(make_pipeline(MODEL), X, Y, [(train, test)], params={"sample_weight": weights})
    expected = clone(MODEL).fit(X[train], Y[train], sample_weight=weights[train]).predict(X[test])
    np.testing.assert_allclose(result.predictions["prediction"], expected)


def test_evaluate_frozen_model_is_not_refitted():
    features, y = make_classification_data(300)
    model = conformal_model(LogisticRegression(), coverage=0.5).fit(*make_classification_data(200, seed=1))
    assert evaluate(FrozenEstimator(model), features, y).coverage == emp_coverage(model, features, y)
    assert not model.allow_empty


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
def test_evaluate_online_regressor_matches_backtest():
    features, y = make_regression_data(3000)
    y = 20 + (y - 20) * np.exp(np.arange(3000) / 700)
    result = evaluate({"aci": conformal_model(Ridge(), "aci"), "fixed": MODEL}, features, y, 2, coverage=[0.6, 0.8])
    for fold, (train, test) in enumerate(TimeSeriesSplit(2).split(y)):
        model = conformal_model(Ridge(), "aci", coverage=[0.6, 0.8]).fit(features[train], y[train])
        actual = result.predictions.filter(model="aci", level=0.6, fold=fold)
        expected = model.backtest(features[test], y[test]).select("prediction", lower="lower_60", upper="upper_60")
        assert actual.select("prediction", "lower", "upper").equals(expected)
    assert result.summary["shortfall"].to_list() == [False, False, True, True]
    hits = result.predictions.filter(model="fixed", level=0.8)["covered"].to_numpy()
    rolling = result.rolling_coverage(50).filter(model="fixed", level=0.8)
    np.testing.assert_allclose(rolling["emp_coverage"], np.convolve(hits, np.ones(50) / 50, "valid"))
    assert rolling["row"][0] == 1049


@pytest.mark.parametrize("container", ["pandas", "polars"])
def test_evaluate_online_classifier_matches_backtest(container):
    features, codes = make_classification_data(300)
    rows, y = convert_to_container(features, container), np.array(list("abcd"))[codes]
    model = conformal_model(LogisticRegression(), "aci", coverage=0.4)
    result = evaluate(model, rows, y, [(range(200), range(200, 300))])
    expected = model.fit(rows[:200], y[:200]).backtest(rows[200:], y[200:])
    assert f"{result.coverage:.1%}" in str(result)
    assert result.predictions["prediction_set"].to_list() == expected["prediction_set"].to_list()


def test_repr_html_markup_in_name_is_escaped():
    html = evaluate({"<script>": MODEL}, X, Y)._repr_html_()
    assert "<script>" not in html
    assert "&lt;script&gt;" in html


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": Ridge()}, "conformal_model"),
        ({"model": [MODEL]}, "pass a dict"),
        ({"model": {}}, "at least one"),
        ({"model": {"a": MODEL, "b": conformal_model(LogisticRegression())}}, "all regressors"),
        ({"model": conformal_model(Ridge(), "aci"), "cv": KFold()}, "time order"),
        ({"y": np.where(np.arange(400) == 321, np.nan, Y)}, "row 321"),
        ({"y": Y[:5]}, "400 and 5"),
        ({"cv": 1}, "from 2 to 400"),
        ({"cv": 0.2}, "number of folds"),
        ({"cv": [(range(300), range(299, 400))]}, "rows that it trains on"),
        ({"cv": KFold(), "groups": np.arange(400) % 9}, "GroupKFold"),
        ({"by": "city"}, "names no column"),
        ({"by": np.arange(3)}, "3 values"),
        ({"coverage": 90}, "between 0 and 1"),
    ],
)
def test_evaluate_invalid_input_raises(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(**{"model": MODEL, "X": X, "y": Y} | overrides)


def simulate_rare_class(row_count=3000):
    rng = np.random.default_rng(0)
    is_positive = rng.random(row_count) < 0.02
    return rng.normal(size=(row_count, 2)) + is_positive[:, None], np.where(is_positive, "fraud", "ok")


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
def test_findings_rare_class_names_class_and_remedy():
    models = {
        "marginal": conformal_model(LogisticRegression()),
        "conditional": conformal_model(LogisticRegression(), mondrian="class"),
    }
    result = evaluate(models, *simulate_rare_class())
    (finding,) = [finding for finding in result.findings if "class fraud" in finding]
    assert finding.startswith("marginal at 90% significantly undercovers class fraud")
    assert 'mondrian="class"' in finding
    assert result.by_class.filter(model="conditional")["emp_coverage"].min() > 0.85


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
def test_findings_overall_undercoverage_still_names_class():
    features, y = simulate_rare_class()
    model = conformal_model(LogisticRegression()).fit(features, y)
    rows = np.r_[np.flatnonzero(y == "fraud"), np.flatnonzero(y == "ok")[:100]]
    findings = evaluate(FrozenEstimator(model), features[rows], y[rows]).findings
    assert "significantly below the target" in findings[0]
    assert "class fraud" in findings[1]


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
@pytest.mark.parametrize("weighting", ["decay", "likelihood_ratio"])
def test_confidence_interval_weighted_calibration_contains_true_coverage(weighting):
    """The weights leave about 50 effective rows of 500, whose sampling error all 1,500 test rows share."""
    weights = {"decay": 0.96} if weighting == "decay" else {"likelihood_ratio": lambda X: 1 + 999 * X[:, 1]}
    model = conformal_model(from_function(get_first_column), coverage=0.8, **weights)
    rng, split, tables = np.random.default_rng(0), [np.split(np.arange(2000), [500])], []
    for _ in range(150):
        features = np.c_[np.zeros(2000), rng.random(2000) < 0.1]
        tables.append(evaluate(model, features, rng.normal(size=2000), split).summary)
    table = pl.concat(tables)
    true_coverage = table["emp_coverage"].mean()
    assert_rate(((table["ci_low"] > true_coverage) | (table["ci_high"] < true_coverage)).sum(), 150, 0, 0.05)
    assert (table["ci_high"] - table["ci_low"]).mean() < 1.5 * 3.92 * table["emp_coverage"].std()


@pytest.mark.parametrize("nesting", ["bare", "search"])
def test_evaluate_precomputed_kernel_equals_linear_kernel(nesting):
    def make_model(kernel):
        model = conformal_model(KernelRidge(kernel=kernel), random_state=0)
        return GridSearchCV(model, {"estimator__alpha": [1]}, cv=2) if nesting == "search" else model

    expected = evaluate(make_model("linear"), X, Y, 3).predictions
    assert_frame_equal(evaluate(make_model("precomputed"), X @ X.T, Y, 3).predictions, expected)
    with pytest.raises(ValueError, match=r"square.*\(400, 3\)"):
        evaluate(make_model("precomputed"), X, Y)


@pytest.mark.parametrize("frozen_part", ["conformal_model", "wrapped_model"])
def test_evaluate_frozen_precomputed_kernel_keeps_all_columns(frozen_part):
    X_train, y_train = make_regression_data(100, seed=1)

    def compute_predictions(kernel, train, test):
        model = KernelRidge(kernel=kernel)
        if frozen_part == "wrapped_model":
            model = conformal_model(FrozenEstimator(model.fit(train, y_train)))
        else:
            model = FrozenEstimator(conformal_model(model, random_state=0).fit(train, y_train))
        return evaluate(model, test, Y, 2).predictions

    expected = compute_predictions("linear", X_train, X)
    assert_frame_equal(compute_predictions("precomputed", X_train @ X_train.T, X @ X_train.T), expected)


@pytest.mark.filterwarnings("ignore::conformalize.ConformalWarning")
def test_evaluate_decision_threshold_gives_sets_of_predict_frame():
    features, y = make_classification_data(400, n_classes=2)
    model = conformal_model(FixedThresholdClassifier(LogisticRegression(), threshold=0.1), coverage=0.7, random_state=0)
    predictions = evaluate(model, features, y, [np.split(np.arange(400), [300])]).predictions
    expected = model.fit(features[:300], y[:300]).predict_frame(features[300:])
    assert predictions["prediction_set"].list.sort().to_list() == expected["prediction_set"].to_list()
    assert predictions.filter("filled")["set_size"].max() == 2
