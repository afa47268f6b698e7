"""A drift channel's history, downsampled to a constant size."""

from dataclasses import dataclass, field

import numpy as np

from conformalize.data.persistence import storable

MAX_POINTS = 2_000
MAX_EVENT_POINTS = 2_000
# The columns of a point. TIME is present only if the monitor has a time column.
ROW, LOG10_EVIDENCE, COVERAGE, RECENT_COVERAGE, TIME = range(5)


def _create_empty_points() -> np.ndarray:
    return np.empty((0, TIME))


def _join_points(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part for part in parts if len(part)] or parts[:1])


@storable("trace", "stride regular latest event_points")
@dataclass(frozen=True, eq=False)
class Trace:
    """Every `stride`-th row, the latest row and the rows of events. The selection is independent of batching."""

    stride: int = 1
    regular: np.ndarray = field(default_factory=_create_empty_points)
    latest: np.ndarray = field(default_factory=_create_empty_points)
    event_points: np.ndarray = field(default_factory=_create_empty_points)

    def append_points(self, points: np.ndarray) -> Trace:
        first_row, last_row = int(points[0, ROW]), int(points[-1, ROW])
        stride, regular = self.stride, self.regular
        while last_row // stride >= MAX_POINTS:
            stride, regular = 2 * stride, regular[::2]
        new_points = points[-first_row % stride :: stride]
        if len(new_points):
            regular = _join_points(regular, new_points)
        return Trace(stride, regular, points[-1:].copy(), self.event_points)

    def keep_latest_point(self) -> Trace:
        event_points = _join_points(self.event_points, self.latest)[-MAX_EVENT_POINTS:]
        return Trace(self.stride, self.regular, self.latest, event_points)

    def get_points(self) -> np.ndarray:
        points = _join_points(self.regular, self.event_points, self.latest)
        return points[np.unique(points[:, ROW], return_index=True)[1]]

    def find_time(self, row: int) -> float | None:
        """Return the time of the first retained point at or after `row`, or None if there are no times."""
        points = self.get_points()
        if points.shape[1] <= TIME:
            return None
        index = min(int(np.searchsorted(points[:, ROW], row)), len(points) - 1)
        return float(points[index, TIME])
