"""Networks through `from_function`: logits, tensors, batches and data loaders."""

import sys

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax

from conformalize import conformal_model, from_function, load, save
from conformalize.data import tensors
from tests.models import torch_stub
from tests.models.torch_stub import DataLoader, Module, RandomSampler, Tensor, WeightedRandomSampler


@pytest.fixture
def images(monkeypatch):
    """X, whose mean over the last axis is the true logits, y, and the expected p-values."""
    generator = np.random.default_rng(0)
    X = generator.integers(-8, 8, size=(300, 3, 4)).astype(np.float32)
    y = (compute_logits(X) + generator.gumbel(size=(300, 3))).argmax(axis=1)
    probabilities = softmax(compute_logits(X).astype(float), axis=1)
    expected = (
        conformal_model(from_function(np.asarray, range(3))).fit(probabilities, y).predict_p_values(probabilities)
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch_stub)
        yield X, y, expected


def compute_logits(X):
    return X.mean(axis=-1)


def make_model(fn=compute_logits, method="inductive", **params):
    return conformal_model(from_function(fn, range(3), output="logits", **params), method)


@pytest.mark.parametrize("options", [{}, {"requires_grad": True}, {"dtype": "torch.bfloat16"}, {"device": "cuda"}])
def test_from_function_tensors_as_input_and_result_match_arrays(images, options):
    X, y, expected = images
    model = make_model(lambda X: Tensor(compute_logits(X), **options))
    model.fit(Tensor(X, **options), Tensor(y, device=options.get("device", "cpu")))
    np.testing.assert_array_equal(model.predict_p_values(Tensor(X, **options)), expected)


def test_from_function_extreme_logits_give_finite_probabilities():
    logits = np.array([[1e4, 0, -np.inf], [-1e4, -1e4, -1e4]])
    probabilities = from_function(np.asarray, ["a", "b", "c"], output="logits").predict_proba(logits)
    np.testing.assert_allclose(probabilities, [[1, 0, 0], [1 / 3] * 3])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("output", ["probabilities", "logits"])
def test_from_function_one_column_is_second_class(shape, output):
    logits = np.linspace(-3, 3, 40)
    X = (logits if output == "logits" else expit(logits)).reshape(shape)
    model = conformal_model(from_function(np.asarray, ["yes", "no"], output=output))
    model.fit(X, np.where(logits > 1, "no", "yes"))
    np.testing.assert_allclose(model.predict_proba(X), expit(np.column_stack([-logits, logits])))
    assert model.predict(X)[[0, -1]].tolist() == ["yes", "no"]


@pytest.mark.parametrize("method", ["inductive", "raps", "venn_abers"])
@pytest.mark.parametrize(("batch_size", "expected_size"), [(None, 256), (7, 7)])
def test_from_function_no_call_exceeds_batch_size(images, method, batch_size, expected_size):
    X, y, _ = images
    sizes, buffer = [], np.empty((300, 3))

    def write_logits(X):
        sizes.append(len(X))
        return X.mean(axis=-1, out=buffer[: len(X)])

    probabilities = make_model(write_logits, method, batch_size=batch_size).fit(X, y).predict_proba(X)
    assert max(sizes) == expected_size
    np.testing.assert_array_equal(probabilities, make_model(method=method, batch_size=300).fit(X, y).predict_proba(X))


def test_from_function_regression_frame_is_batched():
    X = pl.DataFrame({"a": np.arange(19.0)})
    model = conformal_model(from_function(lambda X: Tensor(X.to_numpy(), requires_grad=True), batch_size=4))
    assert model.fit(X, 2 * X["a"] + 1).predict_interval(X[:1]).tolist() == [[-18, 18]]


def test_from_function_module_gets_tensors_like_its_parameters(images):
    X, y, expected = images
    module = Module().eval()
    np.testing.assert_array_equal(make_model(module).fit(X, y).predict_p_values(X), expected)
    assert {(tensor.dtype, tensor.device) for tensor in module.inputs} == {("torch.bfloat16", "cuda")}
    make_model(module).fit(X.astype(np.int64), y)
    assert module.inputs[-1].dtype == "torch.int64"


def test_from_function_module_in_training_mode_raises(images):
    X, y, _ = images
    module = Module()
    with pytest.raises(ValueError, match="training mode"):
        make_model(module)
    model = make_model(module.eval()).fit(X, y)
    module.training = True
    with pytest.raises(ValueError, match="training mode"):
        model.predict_set(X)


def test_from_function_function_of_tensors_error_names_remedy(images):
    X, y, _ = images
    with pytest.raises(AttributeError, match=r"torch\.as_tensor"):
        make_model(lambda X: X.detach()).fit(Tensor(X), y)


def test_fit_data_loader_matches_arrays(images):
    X, y, expected = images
    for model in (
        make_model().fit(DataLoader(X, y, sampler=RandomSampler())),
        make_model().fit(DataLoader(X), y),
        make_model().fit(X[:50], y[:50]).calibrate(DataLoader(X, y, sampler=RandomSampler())),
    ):
        np.testing.assert_array_equal(model.predict_p_values(DataLoader(X, y)), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, X, y: model.fit(DataLoader(X, sampler=RandomSampler()), y), "shuffle=False"),
        (lambda model, X, y: model.fit(X, y).predict(DataLoader(X, sampler=RandomSampler())), "shuffle=False"),
        (lambda model, X, y: model.fit(X, y).predict(DataLoader(X, drop_last=True)), "drop_last=False"),
        (lambda model, X, y: model.fit(DataLoader(X, y, sampler=WeightedRandomSampler())), "not exchangeable"),
        (lambda model, X, y: model.fit(DataLoader(X)), r"must be \(X, y\)"),
        (lambda model, X, y: model.fit(DataLoader(X[:0], y[:0])), "no batches"),
        (lambda model, X, y: model.fit(X, y).calibrate(X), "y is None"),
        (lambda model, X, y: make_model(lambda X: {"logits": X}).fit(X, y), "returned a dict"),
        (lambda model, X, y: make_model(batch_size=0), "batch_size must be"),
        (lambda model, X, y: from_function(np.asarray, [0, 1], output="logit"), "output must be"),
        (lambda model, X, y: from_function(np.asarray, output="logits"), "needs classes"),
    ],
)
def test_from_function_invalid_use_raises(images, call, message):
    with pytest.raises(ValueError, match=message):
        call(make_model(), *images[:2])


def test_fit_data_loader_over_size_limit_raises(images, monkeypatch):
    monkeypatch.setattr(tensors, "MAX_LOADER_BYTES", 5000)
    with pytest.raises(ValueError, match="which is the limit"):
        make_model().fit(DataLoader(*images[:2]))


def test_save_function_keeps_output_and_requires_trust(images, tmp_path):
    X, y, expected = images
    save(make_model(batch_size=9).fit(X, y), tmp_path / "model")
    np.testing.assert_array_equal(
        load(tmp_path / "model", [f"{__name__}.compute_logits"]).predict_p_values(X), expected
    )
    with pytest.raises((TypeError, ValueError), match="compute_logits"):
        load(tmp_path / "model")
