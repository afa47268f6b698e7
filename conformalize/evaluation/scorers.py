"""The part of scikit-learn's scorer protocol that a plain function cannot implement."""

from collections.abc import Callable
from functools import update_wrapper
from typing import NoReturn

import numpy as np
from sklearn.utils.metadata_routing import MetadataRequest

type MetricValue = float | np.ndarray
type WeightRequest = bool | str | None


class Scorer[**P, R]:
    """A metric function that receives `sample_weight` from a search, with metadata routing on or off."""

    __name__: str

    def __init__(self, function: Callable[P, R], weight_request: WeightRequest = True) -> None:
        update_wrapper(self, function)
        self._function = function
        self._weight_request = weight_request

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return self.__name__

    def __reduce__(self) -> tuple[Callable[..., Scorer[..., MetricValue]], tuple[str, WeightRequest]]:
        return get_scorer, (self.__name__, self._weight_request)

    def set_score_request(self, *, sample_weight: WeightRequest) -> Scorer[P, R]:
        """Return a copy with another metadata request.

        Parameters
        ----------
        sample_weight : bool, str or None
            False requests no weights. A string requests the weights that are passed under that name.
        """
        return Scorer(self._function, sample_weight)

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the request for `sample_weight`, for scikit-learn's metadata routing."""
        request = MetadataRequest(owner=self)
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        """With routing off, a search with several scorers fails on one that lacks this method."""
        return True


_FUNCTIONS_BY_NAME: dict[str, Callable[..., MetricValue]] = {}


def register_scorer[**P, R: MetricValue](function: Callable[P, R]) -> Scorer[P, R]:
    """Wrap a metric function as a scorer that is pickled and saved by name."""
    _FUNCTIONS_BY_NAME[function.__name__] = function
    return Scorer(function)


def get_scorer(name: str, weight_request: WeightRequest) -> Scorer[..., MetricValue]:
    if name not in _FUNCTIONS_BY_NAME:
        raise ValueError(f"The scorer name must be one of {', '.join(_FUNCTIONS_BY_NAME)}, got {name!r}.")
    return Scorer(_FUNCTIONS_BY_NAME[name], weight_request)


class _Loss(float):
    """A float that scikit-learn rejects as a score.

    An exception inside a scorer would become NaN and a warning, and the search would select its first candidate.
    scikit-learn calls `item` on a score outside that exception handler, and built-in floats have no such method.
    """

    metric_name: str

    def item(self) -> NoReturn:
        raise TypeError(f"{self.metric_name} is a loss, and a search maximizes its score. Use neg_{self.metric_name}.")


def mark_as_loss(value: MetricValue, metric_name: str) -> MetricValue:
    if not isinstance(value, float):
        return value
    loss = _Loss(value)
    loss.metric_name = metric_name
    return loss
