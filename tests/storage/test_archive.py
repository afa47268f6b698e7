import json
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.stats import loguniform
from sklearn import config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.callback import ProgressBar
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, VotingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, RandomizedSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier, XGBRegressor

from conformalize import (
    ExchangeabilityMonitor,
    UnstorableError,
    conformal_model,
    emp_coverage,
    from_function,
    load,
    neg_interval_score,
    predict_frame,
    save,
    untrusted_types,
)
from conformalize.scores import Normalized
from tests.storage.archives import rewrite_member, rewrite_skops_objects, update_json
from tests.synthetic import get_first_column, make_mixed_frame, make_regression_data

X, Y = make_regression_data(120)
MIXED, MIXED_Y = make_mixed_frame(120)
PANDAS = MIXED.select("size [m²]", "city", "kind", "rooms").to_pandas()
TEXTS = [f"{'dear' if y > 20 else 'cheap'} house {i}" for i, y in enumerate(Y)]
BOOSTER_PARAMS = {"n_estimators": 3, "n_jobs": 1}
LIGHTGBM_PARAMS = BOOSTER_PARAMS | {"verbose": -1, "min_child_samples": 5}


def wrap_model(model, method="inductive", **params):
    return conformal_model(model, method, random_state=0, **params)


def make_preprocessor():
    text = make_column_selector(dtype_exclude=np.number)
    numbers = pd.Index(["size [m²]", "rooms"])
    return make_column_transformer((SimpleImputer(), numbers), (OneHotEncoder(handle_unknown="ignore"), text))


CASES = {
    "lightgbm": (wrap_model(LGBMRegressor(**LIGHTGBM_PARAMS), "cqr", mondrian="new"), MIXED, MIXED_Y),
    "lightgbm booleans": (wrap_model(LGBMClassifier(**LIGHTGBM_PARAMS), "raps"), PANDAS, MIXED_Y > 1),
    "xgboost": (wrap_model(XGBRegressor(**BOOSTER_PARAMS), "cv+", cv=KFold(2)), MIXED, MIXED_Y),
    "xgboost text labels": (
        wrap_model(XGBClassifier(**BOOSTER_PARAMS), "aps"),
        PANDAS,
        np.where(MIXED_Y > 1, "a", "b"),
    ),
    "booster in a pipeline": (
        wrap_model(make_pipeline(make_preprocessor(), LGBMRegressor(**LIGHTGBM_PARAMS))),
        PANDAS,
        MIXED_Y,
    ),
    "voting": (
        wrap_model(VotingRegressor([("a", LGBMRegressor(**LIGHTGBM_PARAMS)), ("b", KNeighborsRegressor())])),
        X,
        Y,
    ),
    "last step": (make_pipeline(StandardScaler(), wrap_model(GradientBoostingRegressor(n_estimators=2))), X, Y),
    "outer search": (
        GridSearchCV(
            wrap_model(Ridge()),
            {"nonconformity": [None, Normalized(Ridge())]},
            scoring={"score": neg_interval_score, "coverage": emp_coverage, "r2": "r2"},
            refit="score",
            cv=2,
        ),
        X,
        Y,
    ),
    "inner search": (wrap_model(RandomizedSearchCV(Ridge(), {"alpha": loguniform(1, 9)}, n_iter=2, cv=2)), X, Y),
    "splines": (
        wrap_model(make_pipeline(SplineTransformer(), SelectKBest(f_regression, k=9), MLPRegressor(max_iter=2))),
        X,
        Y,
    ),
    "process": (wrap_model(GaussianProcessRegressor(alpha=1), nonconformity="normalized"), X, Y),
    "calibrated": (wrap_model(CalibratedClassifierCV(SVC(), cv=2)), X, Y > 20),
    "text": (wrap_model(make_pipeline(TfidfVectorizer(), Ridge())), TEXTS, Y),
    "callbacks": (wrap_model(Ridge()).set_callbacks(ProgressBar()), X, Y),
}


@pytest.fixture
def path(tmp_path):
    save(wrap_model(Ridge()).fit(X, Y), tmp_path / "model.conformalize")
    return tmp_path / "model.conformalize"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_load_common_models_needs_no_trusted_types(case, path):
    model, rows, y = CASES[case]
    expected = predict_frame(model.fit(rows, y), rows)
    save(model, path)
    assert predict_frame(load(path), rows).equals(expected)
    assert predict_frame(model, rows).equals(expected)


def test_round_trip_boolean_dict_keys_are_preserved(path):
    save(wrap_model(LogisticRegression(class_weight={False: 1, True: 5})).fit(X, Y > 20), path)
    assert load(path).estimator.class_weight == {False: 1, True: 5}


def test_round_trip_cyclic_metadata_requests_are_preserved(path):
    with config_context(enable_metadata_routing=True):
        save(
            wrap_model(Ridge().set_fit_request(sample_weight="w")).set_score_request(sample_weight=True).fit(X, Y), path
        )
        assert load(path).get_metadata_routing().consumes("fit", ["w", "sample_weight"]) == {"w"}


def test_load_other_types_requires_trusted(path):
    CatBoostRegressor = pytest.importorskip("catboost").CatBoostRegressor
    catboost_model = wrap_model(
        CatBoostRegressor(iterations=2, verbose=0, allow_writing_files=False, thread_count=1)
    ).fit(X, Y)
    save([catboost_model, wrap_model(from_function(get_first_column)).fit(X, Y)], path)
    assert untrusted_types(path) == ["catboost.core.CatBoostRegressor", "tests.synthetic.get_first_column"]
    with pytest.raises(TypeError, match=r"trusted=\['tests.synthetic.get_first_column'\]"):
        load(path, trusted=[CatBoostRegressor])
    assert load(path, [CatBoostRegressor, get_first_column])[0].predict_frame(X).equals(catboost_model.predict_frame(X))


@pytest.mark.parametrize(
    ("loader", "name"),
    [
        ("ConstructorFromReduceNode", "os.mkdir"),
        ("ConstructorFromReduceNode", "lightgbm.basic.Booster"),
        ("ConstructorFromReduceNode", "sklearn.datasets._base.get_data_home"),
        ("ObjectNode", "scipy.stats._continuous_distns.norm_gen"),
        ("ObjectNode", "sklearn.model_selection._split.defaultdict"),
    ],
)
def test_load_forged_constructor_raises_without_calling_it(loader, name, path):
    target = path.with_name("made")
    text = {"__class__": "str", "__module__": "builtins", "__loader__": "JsonNode", "content": json.dumps(str(target))}
    arguments = {"__class__": "tuple", "__module__": "builtins", "__loader__": "TupleNode", "content": [text]}
    module, _, class_name = name.rpartition(".")
    node = {"__class__": class_name, "__module__": module, "__loader__": loader, "content": arguments}
    rewrite_skops_objects(path, [node])
    with pytest.raises(TypeError, match=name):
        load(path)
    assert not target.exists()


def test_round_trip_monitor_in_mid_stream_gives_same_results(path):
    model = wrap_model(LGBMRegressor(**LIGHTGBM_PARAMS)).fit(MIXED, MIXED_Y)
    uninterrupted, resumed = (ExchangeabilityMonitor(model, MIXED, random_state=0) for _ in range(2))
    stream, y = make_mixed_frame(300, seed=1)
    y[150:] += 30
    results = []
    for start in range(0, 300, 100):
        results.append(resumed.update(stream[start : start + 100], y[start : start + 100]))
        save(resumed, path)
        resumed = load(path)
    assert pl.concat(results).equals(uninterrupted.update(stream, y))
    assert resumed.alarm == uninterrupted.alarm is not None
    resumed.reset()
    uninterrupted.reset()
    assert resumed.update(stream[:100], y[:100]).equals(uninterrupted.update(stream[:100], y[:100]))


def test_save_unstorable_object_raises_and_preserves_existing_file(path):
    def local_function(rows):
        return rows[:, 0]

    locked = wrap_model(Ridge()).fit(X, Y)
    locked.estimator_.lock = threading.Lock()
    original_content = path.read_bytes()
    for obj, error, message in [
        (wrap_model(Ridge(), mondrian=lambda rows: rows[:, 0] > 0).fit(X, Y), UnstorableError, "lambda"),
        (wrap_model(from_function(local_function)).fit(X, Y), UnstorableError, "top level"),
        (locked, UnstorableError, "lock"),
        (wrap_model(Ridge()), NotFittedError, "not fitted"),
        (Ridge(), TypeError, "conformal"),
    ]:
        with pytest.raises(error, match=message):
            save(obj, path)
    assert path.read_bytes() == original_content
    assert list(path.parent.iterdir()) == [path]


def test_load_truncated_or_corrupt_file_raises_or_gives_same_model(path):
    content, expected = path.read_bytes(), load(path).predict_interval(X)
    for size in range(0, len(content) - 1, len(content) // 20):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated, corrupt"):
            load(path)
    rejected_count = 0
    for index in range(0, len(content), len(content) // 100):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :])
        try:
            loaded = load(path)
        except ValueError:
            rejected_count += 1
        else:  # a byte that nothing reads, such as a date
            np.testing.assert_array_equal(loaded.predict_interval(X), expected)
    assert rejected_count > 50


def test_load_newer_format_version_raises(path):
    rewrite_member(path, "manifest.json", lambda text: update_json(text, version=999))
    with pytest.raises(ValueError, match=r"format version 999.*upgrade"):
        load(path)


@pytest.mark.parametrize(
    ("module", "class_name"),
    [("sklearn.linear_model._passive_aggressive", "PassiveAggressiveRegressor"), ("sklearn.linear_model", "Removed")],
)
def test_load_unreadable_model_of_other_sklearn_version_names_both_versions(module, class_name, path):
    written_by = {"conformalize": "0.1.0", "scikit-learn": "1.9.1"}
    rewrite_member(path, "manifest.json", lambda text: update_json(text, written_by=written_by))
    rewrite_skops_objects(path, [{"__class__": class_name, "__module__": module, "__loader__": "ObjectNode"}])
    with pytest.raises(ValueError, match=rf"scikit-learn 1\.9\.1 .* scikit-learn {sklearn.__version__}") as error:
        load(path, trusted=untrusted_types(path))
    assert "corrupt" not in str(error.value)


BLOCKING_SAVE_SCRIPT = """
import sys, time, numpy as np, conformalize
assert not {"skops", "matplotlib", "mlflow"} & set(sys.modules)
model = conformalize.load(sys.argv[1])
np.lib.format.write_array = lambda *args, **kwargs: print("writing", flush=True) or time.sleep(600)
conformalize.save(model, sys.argv[1])
"""


def test_save_killed_process_preserves_existing_file(path):
    original_content = path.read_bytes()
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKING_SAVE_SCRIPT, path], stdout=subprocess.PIPE, text=True
    ) as process:
        line = process.stdout.readline()
        process.kill()
    assert line == "writing\n"
    assert path.read_bytes() == original_content


def test_save_through_symlink_preserves_link_and_mode(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    save(wrap_model(Ridge(), "cv+").fit(X, Y), link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, load(path).method) == (True, 0o600, "cv+")
