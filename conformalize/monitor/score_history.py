"""An immutable history of score bins, to which a few rows can be added without copying its tree."""

from dataclasses import dataclass

import numpy as np

from conformalize.data.persistence import storable
from conformalize.kernels.online_ranks import rank_and_add, rank_without_adding

MAX_PENDING_ROWS = 256
MAX_COPIED_NODES = 512  # copying a tree of this size costs less than keeping rows pending


@storable("score_history", "tree pending_bins")
@dataclass(frozen=True, eq=False)
class ScoreHistory:
    """The history is the counts in `tree` plus `pending_bins`."""

    tree: np.ndarray
    pending_bins: np.ndarray | None = None

    def rank_and_add(self, bins: np.ndarray, seed: int) -> tuple[ScoreHistory, np.ndarray]:
        """Return the history with `bins`, and their p-values."""
        new_bins = bins if self.pending_bins is None else np.concatenate([self.pending_bins, bins])
        pending_count = len(new_bins) - len(bins)
        if len(self.tree) > MAX_COPIED_NODES and len(new_bins) <= MAX_PENDING_ROWS:
            p_values = rank_without_adding(self.tree, new_bins, pending_count, seed)
            return ScoreHistory(self.tree, np.sort(new_bins)), p_values  # the order would link scores to rows
        tree = self.tree.copy()
        return ScoreHistory(tree), rank_and_add(tree, new_bins, seed)[pending_count:]

    def build_tree(self) -> np.ndarray:
        """Return a tree with the pending rows too."""
        if self.pending_bins is None:
            return self.tree
        tree = self.tree.copy()
        rank_and_add(tree, self.pending_bins, 0)
        return tree
