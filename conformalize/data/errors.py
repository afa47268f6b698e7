"""The library's warning class, and validation with shared messages."""

import os
import warnings
from pathlib import Path

import numpy as np
import sklearn

# A warning is attributed to the first caller outside these directories.
_LIBRARY_DIRECTORIES = tuple(f"{path}{os.sep}" for path in (Path(__file__).parents[1], Path(sklearn.__file__).parent))


class ConformalWarning(UserWarning):
    """The result is computed as requested, but it is unbounded or has a weaker guarantee than usual.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", ConformalWarning)  # treat these as failures
    """


def warn(message: str) -> None:
    warnings.warn(message, ConformalWarning, stacklevel=2, skip_file_prefixes=_LIBRARY_DIRECTORIES)


def require_finite(values: np.ndarray, name: str, rows: np.ndarray | slice | None = None) -> None:
    """Reject NaN and infinity. `rows` maps the indices of `values` to the user's row numbers."""
    if np.isfinite(values).all():
        return
    invalid = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))
    offset = rows.start if isinstance(rows, slice) else 0
    first_row = rows[invalid].min() if isinstance(rows, np.ndarray) else offset + invalid[0]
    raise ValueError(
        f"{name} has NaN, null or infinity in {len(invalid)} of {len(values)} rows, first in row {first_row}."
    )


def make_missing_extra_error(package: str, extra: str) -> ImportError:
    return ImportError(
        f'This needs {package}. Install it with `pip install {package}`, or `pip install ".[{extra}]"` in a clone of '
        "conformalize."
    )
