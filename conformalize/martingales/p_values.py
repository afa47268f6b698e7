"""Conformal p-values of a stream of scores."""

import numpy as np
from numpy.typing import ArrayLike

from conformalize.data.seeds import derive_seed
from conformalize.data.types import RandomState
from conformalize.kernels.online_ranks import build_count_tree, rank_and_add
from conformalize.martingales.validation import require_all, to_float_vector


def semi_online_p_values(scores: ArrayLike, random_state: RandomState = None, *, history: ArrayLike = ()) -> np.ndarray:
    """The smoothed p-value of each score among all the scores before it, in O(n log n).

    p = (greater + U (equal + 1)) / (history size + 1), with a fresh uniform U. If the scores are exchangeable, the
    p-values are independent and exactly uniform, ties or not (Vovk, Gammerman and Shafer, *Algorithmic Learning in a
    Random World*, 2022).

    Parameters
    ----------
    scores : array-like of shape (n,)
        Larger is less conforming. Infinity is allowed, NaN is not.
    random_state : int, numpy generator or None
        Seeds U. With one integer, a stream gives the same p-values whole or continued through `history`.
    history : array-like of shape (m,)
        Scores that precede `scores` and need no p-value, such as calibration scores or the batches so far.

    Returns
    -------
    ndarray of shape (n,)

    Examples
    --------
    >>> p_values = semi_online_p_values([49.5, 1000.0], random_state=0, history=range(99))
    >>> bool(0.49 < p_values[0] < 0.5), bool(p_values[1] < 0.01)
    (True, True)
    """
    history_scores, new_scores = to_float_vector(history, "history"), to_float_vector(scores, "scores")
    require_all(~np.isnan(history_scores), history_scores, "The scores in history must be numbers")
    require_all(~np.isnan(new_scores), new_scores, "Scores must be numbers")
    distinct, ranks = np.unique(np.concatenate([history_scores, new_scores]), return_inverse=True)
    tree = build_count_tree(ranks[: len(history_scores)], len(distinct))
    return rank_and_add(tree, ranks[len(history_scores) :], derive_seed(random_state))
