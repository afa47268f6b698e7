"""The latest rows of a drift channel, from which an alarm is diagnosed."""

from dataclasses import dataclass

import numpy as np

from conformalize.data.persistence import storable

MAX_CHUNKS = 32
MAX_EXCESS_ROWS = 1_024
MAX_MERGED_ROWS = 256  # smaller chunks are merged, because each chunk adds to the time of every update


@storable("recent_rows", "chunks")
@dataclass(frozen=True, eq=False)
class RecentRows:
    """Chunks of (p-value bins, channel-specific details), each with one column for each row.

    Appending shares the earlier chunks, so a small update copies little.
    """

    chunks: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    def append_rows(self, p_value_bins: np.ndarray, details: np.ndarray, capacity: int) -> RecentRows:
        earlier = self.chunks
        if earlier and earlier[-1][0].shape[1] + p_value_bins.shape[1] <= MAX_MERGED_ROWS:
            last_bins, last_details = earlier[-1]
            p_value_bins = np.concatenate([last_bins, p_value_bins], axis=1)
            earlier, details = earlier[:-1], np.concatenate([last_details, details], axis=1)
        appended = RecentRows((*earlier, (p_value_bins, details)))
        row_count = sum(bins.shape[1] for bins, _ in appended.chunks)
        if len(appended.chunks) > MAX_CHUNKS or row_count > capacity + MAX_EXCESS_ROWS:
            return RecentRows((appended.get_latest_rows(capacity),))
        return appended

    def get_latest_rows(self, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the p-value bins and the details of the last `max_count` rows. There must be a chunk."""
        selected = []
        for bins, details in reversed(self.chunks):
            selected.append((bins[:, -max_count:], details[:, -max_count:]))
            max_count -= bins.shape[1]
            if max_count <= 0:
                break
        bins, details = (np.concatenate(parts[::-1], axis=1) for parts in zip(*selected, strict=True))
        return bins, details
