"""An immutable array whose modified copies share their unchanged pages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from conformalize.data.persistence import storable

_PAGE_BYTES = 2**18


@storable("paged_array", "pages")
@dataclass(frozen=True)
class PagedArray:
    """Rows that were never written are zero. Row indices passed to the methods are sorted and distinct."""

    pages: list[np.ndarray]  # of equal shape

    @classmethod
    def create(cls, row_shape: tuple[int, ...]) -> Self:
        return cls([np.zeros((max(_PAGE_BYTES // (8 * int(np.prod(row_shape))), 1), *row_shape))])

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.pages[0].shape[1:]

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        values = np.zeros((len(rows), *self.row_shape))
        for page, selection, page_rows in self._locate_rows(rows):
            if page < len(self.pages):
                self.pages[page].take(page_rows, axis=0, out=values[selection], mode="clip")
        return values

    def replace_rows(self, rows: np.ndarray, values: np.ndarray) -> Self:
        pages = list(self.pages)
        for page, selection, page_rows in self._locate_rows(rows):
            pages += [np.zeros_like(pages[0])] * (page + 1 - len(pages))
            if len(page_rows) == len(pages[page]):
                pages[page] = values[selection].copy()
            else:
                pages[page] = pages[page].copy()
                pages[page][page_rows] = values[selection]
        return replace(self, pages=pages)

    def pad_rows(self, length: int) -> Self:
        """A copy in which the first axis of each row is padded with zeros to `length`."""
        padded = self.create((length, *self.row_shape[1:]))
        values = np.concatenate(self.pages)
        values = np.pad(values, [(0, 0), (0, length - self.row_shape[0]), *[(0, 0)] * (values.ndim - 2)])
        used_rows = np.flatnonzero(values.reshape(len(values), -1).any(axis=1))
        return padded.replace_rows(used_rows, values[used_rows])

    def _locate_rows(self, rows: np.ndarray) -> Iterator[tuple[int, slice, np.ndarray]]:
        """For each page with a row: its index, the slice of `rows` on it, and their indices within it."""
        pages, page_rows = np.divmod(rows, len(self.pages[0]))
        boundaries = [0, *(np.flatnonzero(np.diff(pages)) + 1).tolist(), len(rows)] if len(rows) else []
        for start, stop in pairwise(boundaries):
            yield int(pages[start]), slice(start, stop), page_rows[start:stop]
