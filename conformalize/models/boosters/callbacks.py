"""Training callbacks, which hold the state of one fit."""

import copy
import inspect
from collections.abc import Iterable


def has_early_stopping_callback(callbacks: Iterable[object] | None) -> bool:
    # By class name, because LightGBM's class is private and users define their own.
    return any("earlystopping" in type(callback).__name__.lower() for callback in callbacks or ())


def copy_callback[T](callback: T) -> T:
    """A copy with its own attributes, lists, dicts and sets. Other objects, such as a lock or a file, stay shared."""
    if inspect.isroutine(callback):
        return callback
    duplicate = copy.copy(callback)
    attributes = getattr(duplicate, "__dict__", {})
    attributes.update({name: _copy_containers(value) for name, value in attributes.items()})
    return duplicate


def _copy_containers[T](value: T) -> T:
    if not isinstance(value, list | dict | set):
        return value
    duplicate = copy.copy(value)
    if isinstance(duplicate, list):
        duplicate[:] = map(_copy_containers, duplicate)
    elif isinstance(duplicate, dict):
        duplicate.update({key: _copy_containers(item) for key, item in duplicate.items()})
    return duplicate
