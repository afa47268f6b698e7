"""Logging each fit, evaluation and monitor update as it happens."""

import inspect
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from mlflow.utils import autologging_utils
from sklearn.base import BaseEstimator
from sklearn.model_selection import cross_validate

from conformalize import (
    ConformalClassifier,
    ConformalOutlierDetector,
    ConformalRegressor,
    ConformalWarning,
    ExchangeabilityMonitor,
    evaluate,
)
from conformalize.interop import FeaturesLike
from conformalize_mlflow.evaluations import log_evaluation
from conformalize_mlflow.flavor import log_model
from conformalize_mlflow.model_summary import log_model_summary
from conformalize_mlflow.monitors import log_monitor
from conformalize_mlflow.runs import format_model_params, use_run_with_params

_patches = ExitStack()


def autolog(*, log_models: bool = True, disable: bool = False) -> None:
    """Enable logging of every `fit` of a conformal model, every `evaluate`, and every update of a monitor.

    Each goes to the active run, or else to a new one; a monitor keeps its run. The fits inside `evaluate`, a search or
    cross-validation are not logged. While a conformal model fits, scikit-learn's and LightGBM's own autologging is
    paused, so inner fits create no runs. A failure to log raises a warning, and the call still returns its result.

    Parameters
    ----------
    log_models : bool
        Whether to upload fitted models, without example rows, and the state of monitors.
    disable : bool
        Whether to disable autologging.

    Examples
    --------
    >>> import mlflow
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from conformalize import conformal_model
    >>> autolog(log_models=False)
    >>> _ = conformal_model(Ridge(), method="cv+").fit(*load_diabetes(return_X_y=True))
    >>> mlflow.last_active_run().data.params["method"]
    'cv+'
    >>> autolog(disable=True)
    """
    _patches.close()
    if disable:
        return

    def log_fit(_: object, model: BaseEstimator, X: FeaturesLike, *args: object, **kwargs: object) -> None:
        with use_run_with_params("fit", format_model_params(model)) as run_id:
            if log_models:
                log_model(model, input_example=X, example_rows=0, run_id=run_id)
            else:
                log_model_summary(run_id, model, "model")

    def log_update(_: object, monitor: ExchangeabilityMonitor, *args: object, **kwargs: object) -> None:
        log_monitor(monitor, save_state=log_models)

    _patch_attribute(ConformalRegressor, "fit", log_fit)
    _patch_attribute(ConformalClassifier, "fit", log_fit)
    _patch_attribute(ConformalOutlierDetector, "fit", log_fit)
    _patch_attribute(evaluate, "implementation", lambda result, *args, **kwargs: log_evaluation(result))
    _patch_attribute(ExchangeabilityMonitor, "update", log_update)
    _patch_attribute(ExchangeabilityMonitor, "update_labels", log_update)
    # The constructor logs nothing, but it may fit auxiliary models, which other flavors must not log.
    _patch_attribute(ExchangeabilityMonitor, "__init__", lambda *args, **kwargs: None)


def _patch_attribute(owner: object, name: str, log_result: Callable[..., object]) -> None:
    """Wrap the function `owner.name`, so that `log_result(result, *args, **kwargs)` follows each outermost call."""
    original = getattr(owner, name)

    @wraps(original)
    def call_and_log(*args: Any, **kwargs: Any) -> Any:
        with _other_flavors.pause_autologging():
            result = original(*args, **kwargs)
        if not _is_inner_call():
            try:
                log_result(result, *args, **kwargs)
            except Exception as error:
                warnings.warn(f"Autologging to mlflow failed: {error}", ConformalWarning, stacklevel=2)
        return result

    if name in vars(owner):
        _patches.callback(setattr, owner, name, original)
    else:
        _patches.callback(delattr, owner, name)
    setattr(owner, name, call_and_log)


def _is_inner_call() -> bool:
    """Inspect the call stack, because a flag would not propagate to the threads of a pool."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    modules = {str(frame.f_globals.get("__name__")) for frame in frames if frame.f_code is not evaluate.__code__}
    return cross_validate.__module__ in modules or any(module.startswith("conformalize.") for module in modules)


class _AutologgingSwitch:
    """A reentrant, thread-safe form of mlflow's `disable_autologging`, a global flag that any exit clears."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._exit_stack = ExitStack()

    @contextmanager
    def pause_autologging(self) -> Iterator[None]:
        with self._lock:
            self._depth += 1
            if not autologging_utils._AUTOLOGGING_GLOBALLY_DISABLED:  # mlflow also sets it, around cross_validate
                self._exit_stack.enter_context(autologging_utils.disable_autologging())
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth:
                    self._exit_stack.close()


_other_flavors = _AutologgingSwitch()
