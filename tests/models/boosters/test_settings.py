import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from conformalize import BoosterAdapter
from tests.models.boosters.factories import NATIVE_LIBRARIES, make_booster, make_seeded_model, make_store_frame
from tests.synthetic import make_classification_data

X, Y = make_store_frame()
ONES = np.ones(len(Y))
INITIAL_MODEL_PARAMS = {"lightgbm": "init_model", "xgboost": "xgb_model", "catboost": "init_model"}


@pytest.mark.filterwarnings("ignore:categorical_feature keyword has been found")
@pytest.mark.parametrize(
    ("settings", "params"),
    [
        ({}, {"categorical_feature": ["store"]}),
        ({}, {"categorical_feature": np.array([1])}),
        ({}, {"categorical_feature": ["b"], "feature_name": ["a", "b", "c"]}),
        ({"categorical_feature": "name:store"}, {}),
        ({"cat_column": "1"}, {"categorical_feature": "auto"}),
        ({"cat_feature": [1]}, {}),
        ({"categorical_column": ["store"]}, {}),
        ({"categorical_features": "1,2"}, {}),
    ],
)
def test_lightgbm_categorical_feature_alias_is_honoured(settings, params):
    expected = BoosterAdapter(make_booster("lightgbm")).fit(X.cast({"store": pl.String}), Y)
    adapter = BoosterAdapter(make_booster("lightgbm", **settings)).fit(X, Y, **params)
    assert adapter.booster_.params["categorical_column"] == [1, 2]
    assert_array_equal(adapter.predict(X), expected.predict(X.cast({"store": pl.String})))


def test_xgboost_feature_types_with_text_column_is_honoured():
    adapter = make_seeded_model(make_booster("xgboost", feature_types=["float", "c", "c"])).fit(X, Y).estimator_
    assert adapter.get_booster().feature_types == ["float", "c", "c"]


@pytest.mark.parametrize("columns", [["store"], [1], np.array([1, 2]), np.array(["store", "city"]), ("store", "city")])
@pytest.mark.parametrize("is_fit_argument", [False, True])
def test_catboost_cat_features_any_container_is_honoured(columns, is_fit_argument):
    if is_fit_argument:
        model = make_seeded_model(make_booster("catboost", 5)).fit(X, Y, cat_features=columns)
    else:
        model = make_seeded_model(make_booster("catboost", 5, cat_features=columns)).fit(X, Y)
    assert model.estimator_.get_cat_feature_indices() == [1, 2]


def test_catboost_cat_features_on_object_array_is_honoured():
    base = make_booster("catboost", cat_features=np.array([1, 2]), early_stopping_rounds=3)
    rows = np.array(X.rows(), dtype=object)
    assert make_seeded_model(base).fit(rows, Y).score(rows, Y) > 0.8


def test_catboost_cat_features_under_cross_validation_clones():
    model = make_seeded_model(make_booster("catboost", cat_features=["store"]))
    assert cross_val_score(model, X, Y, cv=2).min() > 0.5


@pytest.mark.parametrize("is_fit_argument", [False, True])
def test_catboost_text_features_is_honoured(is_fit_argument):
    frame = X.with_columns(note=pl.format("{} item {}", pl.col("store") % 2, pl.int_range(len(X)))).drop("store")
    setting = {"text_features": ["note"]}
    base = make_booster("catboost", 10, early_stopping_rounds=3, **({} if is_fit_argument else setting))
    model = make_seeded_model(base).fit(frame, Y, **(setting if is_fit_argument else {}))
    assert model.estimator_.get_text_feature_indices() == [2]
    assert model.score(frame.to_pandas(), Y) > 0.8


@pytest.mark.parametrize("columns", [["store"], [1], [False, True, False], np.array([False, True, False])])
def test_histogram_categorical_features_is_honoured(columns):
    model = make_seeded_model(make_booster("histogram", 2, categorical_features=columns)).fit(X, Y)
    assert model.estimator_.is_categorical_.tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("library", "parameter"),
    [
        ("lightgbm", "monotone_constraints"),
        ("lightgbm", "mc"),
        ("xgboost", "monotone_constraints"),
        ("catboost", "monotone_constraints"),
        ("histogram", "monotonic_cst"),
    ],
)
def test_monotone_constraints_by_name_is_honoured(library, parameter):
    frame = X.rename({"store": "store [id]"})
    model = make_seeded_model(make_booster(library, **{parameter: {"store [id]": 1}})).fit(frame, Y)
    grid = frame[[0] * 8].with_columns(pl.int_range(8).alias("store [id]"))
    steps = np.diff(model.predict(grid))
    assert steps.min() >= 0 < steps.max()


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        ("lightgbm", {"interaction_constraints": [["area"], ["store", "city"]]}),
        ("xgboost", {"interaction_constraints": [["area"], ["store", "city"]]}),
        ("histogram", {"interaction_cst": [[2], [0, 1]]}),
    ],
)
def test_interaction_constraints_gives_additive_model(library, settings):
    model = make_seeded_model(make_booster(library, **settings)).fit(X[:, ::-1], Y * X["area"].to_numpy())
    effects = model.predict(X.with_columns(area=1.0)) - model.predict(X.with_columns(area=-1.0))
    assert effects[0] > 1
    assert_allclose(effects, effects[0], atol=1e-4)


@pytest.mark.parametrize(
    ("library", "alias", "settings"),
    [
        ("lightgbm", "seed", {"subsample": 0.5, "subsample_freq": 1}),
        ("lightgbm", "random_seed", {"subsample": 0.5, "subsample_freq": 1}),
        ("xgboost", "seed", {"subsample": 0.5}),
        ("catboost", "random_seed", {}),
        ("catboost", "random_state", {}),
    ],
)
def test_seed_alias_matches_bare_booster(library, alias, settings):
    matrix, base = X.drop("city").to_numpy(), make_booster(library, 5, **settings, **{alias: 7})
    model = make_seeded_model(base, cv=[(range(300), range(300, 400))]).fit(matrix, Y)
    assert_array_equal(model.predict(matrix), base.fit(matrix[:300], Y[:300]).predict(matrix))


@pytest.mark.parametrize("labels", [["no", "yes"], [1, 2], [False, True]])
def test_class_weight_after_refit_is_kept(labels):
    features, codes = make_classification_data(300, n_classes=2)
    y, class_weight = np.array(labels)[codes], {labels[1]: 20}
    base = make_booster("lightgbm", classifier=True, class_weight=class_weight, early_stopping_rounds=3)
    adapter = make_seeded_model(base).fit(features, y).estimator_
    assert adapter.get_params()["class_weight"] == class_weight
    expected = BoosterAdapter(clone(base).set_params(class_weight=None)).fit(features, y, 1 + 19 * codes)
    assert_allclose(clone(adapter).fit(features, y).predict_proba(features), expected.predict_proba(features))
    assert_allclose(adapter.fit(features, y).predict_proba(features), expected.predict_proba(features))


@pytest.mark.parametrize("labels", [["a", "b", "c"], [0, 1, 2]])
@pytest.mark.parametrize("library", ["lightgbm", "histogram"])
def test_class_weight_class_absent_from_fold_applies_by_label(library, labels):
    features, codes = make_classification_data(200, n_classes=2)
    y, base = np.array(labels)[1 + codes], make_booster(library, 5, classifier=True)
    expected = clone(base).fit(features, y, sample_weight=1 + 8 * codes)
    adapter = BoosterAdapter(base.set_params(class_weight=dict(zip(labels, [5, 1, 9], strict=True)))).fit(features, y)
    assert_allclose(adapter.predict_proba(features), expected.predict_proba(features))
    assert_array_equal(adapter.predict(features), expected.predict(features))


def test_class_weight_misspelled_label_raises():
    base = make_booster("lightgbm", classifier=True, class_weight={"Yes": 20}, early_stopping_rounds=3)
    with pytest.raises(ValueError, match="class_weight has the label 'Yes'"):
        make_seeded_model(base).fit(X, np.where(Y > 3, "yes", "no"))


def test_eval_class_weight_by_label_equals_eval_sample_weight():
    y = np.where(Y > 3, "yes", "no")
    base = make_booster("lightgbm", 5, classifier=True)
    by_class, by_row = (
        BoosterAdapter(base).fit(X[:300], y[:300], eval_X=X[300:], eval_y=y[300:], **params).evals_result_
        for params in ({"eval_class_weight": [{"yes": 5}]}, {"eval_sample_weight": [1 + 4 * (y[300:] == "yes")]})
    )
    assert by_class == by_row


@pytest.mark.parametrize("library", NATIVE_LIBRARIES)
def test_initial_model_continues_on_numbers_and_refuses_categories(library):
    numbers, parameter = X.drop("city"), INITIAL_MODEL_PARAMS[library]
    initial = make_booster(library, 10).fit(numbers[:200], Y[:200])
    model = BoosterAdapter(make_booster(library, 1, learning_rate=1e-6))
    model.fit(numbers[200:], Y[200:], **{parameter: initial})
    assert_allclose(model.predict(numbers), initial.predict(numbers), atol=1e-3)
    with pytest.raises(ValueError, match=f"{parameter} is not supported with the categorical column 'city'"):
        model.fit(X, Y, **{parameter: initial})


@pytest.mark.parametrize(
    ("library", "settings", "params", "message"),
    [
        ("lightgbm", {}, {"init_score": ONES}, "init_score is not supported.*sample_weight=exposure"),
        ("lightgbm", {}, {"eval_init_score": [ONES]}, "eval_init_score is not supported"),
        ("lightgbm", {"ignore_column": 0}, {}, "ignore_column is not supported"),
        ("lightgbm", {"weight_column": 0}, {}, "weight_column is not supported"),
        ("lightgbm", {"cat_feature": ["shop"]}, {}, "cat_feature names the column 'shop'"),
        ("lightgbm", {"cat_feature": [3]}, {}, "cat_feature names the column 3"),
        ("lightgbm", {"cat_feature": "store"}, {}, "cat_feature must be a list"),
        ("lightgbm", {"classifier": True, "objective": np.add}, {}, "objective=.* is not supported"),
        ("xgboost", {}, {"base_margin": ONES}, "base_margin is not supported"),
        ("xgboost", {}, {"base_margin_eval_set": [ONES]}, "base_margin_eval_set is not supported"),
        ("xgboost", {"feature_types": ["q", "c"]}, {}, "feature_types has length 2"),
        ("xgboost", {"feature_types": ["q", "c", "q"]}, {}, "feature_types has 'q' for the text column 'city'"),
        ("xgboost", {"monotone_constraints": {"Area": 1}}, {}, "monotone_constraints names the column 'Area'"),
        ("xgboost", {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}, {}, "quantile_alpha="),
        ("xgboost", {"classifier": True, "objective": "binary:logitraw"}, {}, "binary:logitraw"),
        ("xgboost", {"classifier": True, "class_weight": "balanced"}, {}, "class_weight is not supported"),
        ("xgboost", {"tree_method": "exact"}, {}, "tree_method='exact' does not support .* 'city'"),
        ("xgboost", {"booster": "gblinear"}, {}, "booster='gblinear' does not support .* 'city'"),
        ("histogram", {"interaction_cst": [[0], [1, 2]]}, {}, "interaction_cst=.* 'city' follows a numeric one"),
        ("catboost", {}, {"baseline": ONES}, "baseline is not supported"),
        ("catboost", {"embedding_features": ["area"]}, {}, "embedding_features is not supported"),
        ("catboost", {"loss_function": "RMSEWithUncertainty"}, {}, "RMSEWithUncertainty"),
        ("catboost", {"objective": "MultiQuantile:alpha=0.1,0.9"}, {}, "objective='MultiQuantile"),
        ("catboost", {"save_snapshot": True}, {}, "save_snapshot is not supported"),
        ("catboost", {}, {"save_snapshot": True}, "save_snapshot is not supported"),
        ("catboost", {}, {"graph": [(0, 1)]}, "graph is not supported"),
        ("histogram", {"categorical_features": [True]}, {}, "categorical_features is a mask of length 1"),
    ],
)
def test_unsupported_setting_raises_with_its_name(library, settings, params, message):
    y = Y > 3 if settings.get("classifier") else Y
    with pytest.raises(ValueError, match=message):
        make_seeded_model(make_booster(library, **settings)).fit(X, y, **params)


def test_offset_inside_pipeline_raises():
    with pytest.raises(ValueError, match="init_score is not supported"):
        make_seeded_model(make_pipeline(make_booster("lightgbm"))).fit(X, Y, lgbmregressor__init_score=ONES)


def test_catboost_pool_raises_with_its_name():
    pool = pytest.importorskip("catboost").Pool(X.drop("city"), Y)
    model = make_seeded_model(make_booster("catboost"))
    with pytest.raises(TypeError, match="Pool"):
        model.fit(pool, Y)
    with pytest.raises(TypeError, match=r"eval_set must be .* got a Pool"):
        model.fit(X, Y, eval_set=pool)
