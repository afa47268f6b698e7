"""Track conformal evaluations and monitors in mlflow, and serve models with their intervals or sets."""

try:
    import mlflow  # noqa: F401
except ImportError:
    raise ImportError(
        'conformalize_mlflow requires mlflow. Run `pip install ".[mlflow]"` in a clone of conformalize.'
    ) from None

from conformalize_mlflow.autologging import autolog
from conformalize_mlflow.evaluations import log_evaluation
from conformalize_mlflow.flavor import load_model, log_model, save_model
from conformalize_mlflow.flavor import load_pyfunc as _load_pyfunc  # noqa: F401  (mlflow's loader interface)
from conformalize_mlflow.metrics import coverage_metric
from conformalize_mlflow.monitors import load_monitor, log_monitor

__all__ = [
    "autolog",
    "coverage_metric",
    "load_model",
    "load_monitor",
    "log_evaluation",
    "log_model",
    "log_monitor",
    "save_model",
]
