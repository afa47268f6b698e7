"""Every public call for each container and batch size, and its peer, as multiples of the unwrapped model's time."""

import tempfile
import warnings
from functools import cache, partial

import conformalize_mlflow
import conformalize_polars  # noqa: F401
import mlflow
import polars as pl
from sklearn.base import clone, is_classifier

from tests.benchmarks.harness import print_table, time_interleaved
from tests.benchmarks.interface_cases import BIND_PREDICT_FRAME, generate_data, list_cases

BATCH_SIZES = (1, 1000, 1_000_000)
INTERFACES = ("array", "pandas", "polars", "lazy", "pyfunc", "peer")
CONTAINERS = dict(zip(INTERFACES, ("array", "pandas", "polars", "lazy", "pandas", "array"), strict=True))
MAX_PEER_SECONDS = 20


@cache
def generate_containers(row_count, seed):
    X, y = generate_data(row_count, seed)
    frame = pl.DataFrame(X)
    return {"array": X, "pandas": frame.to_pandas(), "polars": frame, "lazy": frame.lazy()}, y


def bind_unwrapped_models(model):
    """A call of the user's fitted models, without the library's auxiliary models."""
    estimators = [
        getattr(estimator, "booster", estimator)
        for predictor in model.state_.ensemble.predictors
        for estimator in (predictor.model, *getattr(predictor, "quantile_models", []))
    ]
    return lambda X, y: [getattr(estimator, "predict_proba", estimator.predict)(X) for estimator in estimators]


def bind_pyfunc(model, input_example):
    with tempfile.TemporaryDirectory() as model_directory:
        options = {"input_example": input_example, "serialization_format": "cloudpickle", "pip_requirements": []}
        conformalize_mlflow.save_model(model, model_directory, **options)
        pyfunc = mlflow.pyfunc.load_model(model_directory)
    return lambda X, y: pyfunc.predict(X)


def fit_model(case, container):
    containers, y = generate_containers(10_000, 0)
    return clone(case.model).set_params(random_state=0).fit(containers[container], case.convert_target(y))


def list_interfaces(case):
    """The library's interfaces that apply to `case`."""
    return INTERFACES[:5] if case.bind is BIND_PREDICT_FRAME else INTERFACES[:4]


def bind_interface(case, model, interface):
    """A function of (X, y) that runs `case` on a fitted model through `interface`."""
    X_train = generate_containers(10_000, 0)[0][CONTAINERS[interface]]
    if case.bind is not BIND_PREDICT_FRAME or interface in ("pandas", "polars"):
        return case.bind(model, X_train)
    if interface == "pyfunc":
        return bind_pyfunc(model, X_train)
    if interface == "lazy":
        return lambda X, y: X.conformal.predict(model).collect()
    predict = model.predict_set if is_classifier(model) else model.predict_interval
    return lambda X, y: predict(X)


def bind_batch(case, call, interface, batch_size):
    containers, y = generate_containers(batch_size, 1)
    return partial(call, containers[CONTAINERS[interface]], case.convert_target(y))


def measure_case(case):
    models = {container: fit_model(case, container) for container in set(CONTAINERS.values())}
    calls = {name: bind_interface(case, models[CONTAINERS[name]], name) for name in list_interfaces(case)}
    if case.fit_peer:
        containers, y = generate_containers(10_000, 0)
        calls["peer"] = case.fit_peer(case.model.estimator, containers["array"], case.convert_target(y))
    call_unwrapped, cells = bind_unwrapped_models(models["array"]), []
    for batch_size in BATCH_SIZES:
        functions = {"unwrapped": bind_batch(case, call_unwrapped, "array", batch_size)}
        if batch_size >= case.min_row_count:
            functions |= {name: bind_batch(case, call, name, batch_size) for name, call in calls.items()}
        durations = dict(zip(functions, time_interleaved(*functions.values(), repeats=100, budget=1), strict=True))
        ratios = {name: f"{duration / durations['unwrapped']:.3g}" for name, duration in durations.items()}
        cells.append(" / ".join(ratios.get(name, "-") for name in INTERFACES))
        if batch_size == 1000 and durations.get("peer", 0) * 1000 > MAX_PEER_SECONDS:
            del calls["peer"]
    return case.name, *cells


def main():
    warnings.simplefilter("ignore")
    print(f"\nTime over that of the bare models on an array, as {' / '.join(INTERFACES)}.")
    header = ["work", *(f"{size:,} row{'s' * (size > 1)}" for size in BATCH_SIZES)]
    print_table(header, map(measure_case, list_cases()))
