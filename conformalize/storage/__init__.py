"""Serialization of fitted models and monitors. Loading a file executes no code from it."""

from conformalize.storage.archive import load, save, untrusted_types
from conformalize.storage.errors import UnstorableError

__all__ = ["UnstorableError", "load", "save", "untrusted_types"]
