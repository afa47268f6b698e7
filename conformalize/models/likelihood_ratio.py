"""The likelihood ratio of a covariate shift, from classifiers that discriminate target rows from source rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from scipy import sparse

from conformalize.data.containers import as_polars, count_rows, is_frame, select_columns, take_rows, to_indexable
from conformalize.data.dtypes import is_text
from conformalize.data.encoding import AuxiliaryFeatures
from conformalize.data.errors import warn
from conformalize.data.persistence import storable
from conformalize.data.row_hashes import hash_rows
from conformalize.data.schema import InputSchema
from conformalize.data.types import ColumnSelection, Features, FeaturesLike
from conformalize.kernels.hashing import generate_uniforms

if TYPE_CHECKING:
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

MIN_ROWS = 30
MAX_TRAINING_ROWS = 100_000  # of the source and of the target; larger inputs are subsampled
_FOLD_COUNT = 5
_MIN_OVERLAP = 0.5
_MAX_Z_SCORE = 5  # beyond which the linear classifier does not extrapolate
_MAX_STACKING_WEIGHT = 2.0  # early stopping and penalties shrink the log odds, so their weights may exceed 1


@storable("discriminator", "means scales log_prior linear booster")
@dataclass
class Discriminator:
    """A linear classifier for exponential tilts and a booster for other shifts, fitted on the same rows."""

    means: np.ndarray
    scales: np.ndarray
    log_prior: float  # the log odds of a target row among those rows
    linear: LogisticRegression
    booster: HistGradientBoostingClassifier

    @classmethod
    def fit(cls, matrix: np.ndarray, is_target: np.ndarray, categorical: list[int], seed: int) -> Discriminator:
        from sklearn.ensemble import HistGradientBoostingClassifier
        from sklearn.linear_model import LogisticRegression

        finite = np.ma.masked_invalid(matrix)
        means, deviations = finite.mean(axis=0).filled(0), finite.std(axis=0).filled(0)
        scales = np.where(deviations > 0, deviations, 1.0)
        log_prior = float(np.log(is_target.sum() / (~is_target).sum()))
        weights = np.full(len(matrix), 0.1)  # a stronger penalty, whose parameter differs between versions
        linear = LogisticRegression(max_iter=1000).fit(_standardize(matrix, means, scales), is_target, weights)
        booster = HistGradientBoostingClassifier(
            max_iter=300,
            max_leaf_nodes=4,
            l2_regularization=1.0,
            max_bins=255 if categorical else 64,
            categorical_features=categorical or None,
            early_stopping=True,
            validation_fraction=0.2,
            random_state=seed,
        ).fit(_impute_missing(matrix), is_target)
        return cls(means, scales, log_prior, linear, booster)

    def predict_log_ratios(self, matrix: np.ndarray) -> np.ndarray:
        """A column for each classifier."""
        # einsum, because a matrix product rounds a row differently from one batch size to the next.
        z_scores = _standardize(matrix, self.means, self.scales)
        linear = np.einsum("ij,j->i", z_scores, self.linear.coef_[0]) + self.linear.intercept_
        log_odds = np.column_stack([linear, self.booster.decision_function(_impute_missing(matrix))])
        return np.asarray(log_odds - self.log_prior)


def _standardize(matrix: np.ndarray, means: np.ndarray, scales: np.ndarray) -> np.ndarray:
    z_scores = np.clip((matrix - means) / scales, -_MAX_Z_SCORE, _MAX_Z_SCORE)
    return np.asarray(np.nan_to_num(z_scores))


@storable("likelihood_ratio", "schema features seed discriminators n_source stacking_weights effective_sample_size")
@dataclass(eq=False, repr=False)
class LikelihoodRatio:
    """The result of `estimate_likelihood_ratio`: a callable that maps X to the ratio of each row.

    Attributes
    ----------
    effective_sample_size : float
        `sum(w)**2 / sum(w**2)` over the source rows' ratios: the equivalent number of equally weighted rows.
    n_source : int
        The number of source rows.
    """

    schema: InputSchema
    features: AuxiliaryFeatures
    seed: int
    discriminators: list[Discriminator]  # for each fold
    n_source: int
    stacking_weights: tuple[float, ...] = (0.5, 0.5, 0.0)  # of the two log ratios, then the intercept
    effective_sample_size: float = 0.0

    def __call__(self, X: FeaturesLike) -> np.ndarray:
        X = to_indexable(X)
        if not count_rows(X):
            return np.empty(0)
        matrix = self.features.transform(self.schema.convert(X, "the likelihood ratio"))
        return np.exp(_combine_log_ratios(self._predict_log_ratios(matrix), self.stacking_weights))

    def _predict_log_ratios(self, matrix: np.ndarray) -> np.ndarray:
        folds, log_ratios = _assign_folds(hash_rows(matrix), self.seed), np.empty((len(matrix), 2))
        for fold, discriminator in enumerate(self.discriminators):
            if (mask := folds == fold).any():
                log_ratios[mask] = discriminator.predict_log_ratios(matrix[mask])
        return log_ratios

    def __repr__(self) -> str:
        return f"LikelihoodRatio(effective_sample_size={self.effective_sample_size:.0f}, n_source={self.n_source})"


def estimate_likelihood_ratio(
    X_source: FeaturesLike,
    X_target: FeaturesLike,
    *,
    ignore: ColumnSelection | None = None,
    random_state: int | None = 0,
) -> LikelihoodRatio:
    """Estimate the ratio of the target density of X to the source density. Needs no labels.

    The ratio is the odds of a classifier (Tibshirani, Barber, Candès, Ramdas 2019), here a stack of a linear and a
    boosted one. The classifiers are cross-fitted: no row is scored by one that was trained on it. So `X_source` may
    contain the calibration rows, and `X_target` the rows to predict. Coverage depends on the accuracy of the
    estimate.

    Parameters
    ----------
    X_source, X_target : array, sparse matrix, or pandas or polars frame
        Samples of the calibration and prediction distributions, of at least 30 rows each. The columns are those of
        `X_source` except dates and times, which never overlap. Of a sparse matrix, the 100 densest are used.
    ignore : column name or list of names, optional
        Other columns to exclude, such as an identifier or the target.
    random_state : int or None, default 0
        The seed of the subsampling, the folds and the boosters.

    Returns
    -------
    LikelihoodRatio
        A function of X for `likelihood_ratio=`, with the attribute `effective_sample_size`.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> ratio = estimate_likelihood_ratio(rng.normal(0, 1, (500, 1)), rng.normal(1, 1, (500, 1)))
    >>> (ratio([[-1.0], [2.0]]) > 1).tolist(), ratio.effective_sample_size < 400
    ([False, True], True)
    """
    source, target = _select_comparable_columns(to_indexable(X_source), ignore), to_indexable(X_target)
    for name, rows in (("X_source", source), ("X_target", target)):
        if count_rows(rows) < MIN_ROWS:
            raise ValueError(f"{name} has {count_rows(rows)} rows, and a likelihood ratio needs at least {MIN_ROWS}.")
    generator = np.random.default_rng(random_state)
    schema, n_source = InputSchema.fit(source), count_rows(source)
    source, target = (
        _subsample_rows(source, generator),
        schema.convert(_subsample_rows(target, generator), "the likelihood ratio"),
    )
    combined = _concatenate_rows(source, target)
    features, seed = AuxiliaryFeatures.fit(combined), int(generator.integers(2**31))
    if not features.columns:
        raise ValueError("X_source and X_target have no column of numbers or categories that varies.")
    matrix, is_target = features.transform(combined), np.arange(count_rows(combined)) >= count_rows(source)

    ratio = LikelihoodRatio(schema, features, seed, [], n_source)
    hashes = hash_rows(matrix)
    folds, is_first_copy = _assign_folds(hashes, seed), np.zeros(len(matrix), bool)
    for indices in (np.flatnonzero(is_target), np.flatnonzero(~is_target)):
        is_first_copy[indices[np.unique(hashes[indices], return_index=True)[1]]] = True
    for fold in range(_FOLD_COUNT):
        # Duplicate rows have the same fold. Holding out all copies would remove a whole category from training.
        rows = (folds != fold) | ~is_first_copy
        ratio.discriminators.append(Discriminator.fit(matrix[rows], is_target[rows], features.categorical, seed))
    log_ratios = ratio._predict_log_ratios(matrix)
    ratio.stacking_weights = _fit_stacking_weights(log_ratios, is_target, ratio.stacking_weights)

    weights = np.exp(_combine_log_ratios(log_ratios[~is_target], ratio.stacking_weights))
    ratio.effective_sample_size = float(n_source * weights.mean() ** 2 / np.mean(weights**2))
    if weights.mean() < _MIN_OVERLAP:  # the mean ratio is the target's mass within the source's support
        warn(
            "Most target rows are unlike any source row, so weighting will give them unbounded results. Leave out "
            "identifiers and counters with ignore=, or get labels for such rows and calibrate on them."
        )
    return ratio


def _select_comparable_columns(X: Features, ignore: ColumnSelection | None) -> Features:
    """A frame as polars, without ignored and temporal columns. Categoricals become strings, to keep new categories."""
    if ignore is None:
        ignore = []
    ignored = [str(name) for name in ignore] if isinstance(ignore, list | tuple) else [str(ignore)]
    if not is_frame(X):
        if ignored:
            raise ValueError("ignore names columns, but X_source is no frame.")
        return X
    frame = as_polars(X)
    ignored = select_columns(frame, ignored).columns
    columns = [column for column in frame if column.name not in ignored and column.dtype not in (pl.Date, pl.Datetime)]
    if not columns:
        raise ValueError("X_source has no columns beside dates, times and ignored ones.")
    return pl.DataFrame([column.cast(pl.String) if is_text(column.dtype) else column for column in columns])


def _subsample_rows(X: Features, generator: np.random.Generator) -> Features:
    row_count = count_rows(X)
    if row_count <= MAX_TRAINING_ROWS:
        return X
    return take_rows(X, generator.choice(row_count, MAX_TRAINING_ROWS, replace=False))


def _concatenate_rows(source: Features, target: Features) -> Features:
    if sparse.issparse(source):
        return sparse.vstack([source, sparse.csr_matrix(target)], format="csr")
    if isinstance(source, pl.DataFrame) and isinstance(target, pl.DataFrame):
        return pl.concat([source, target], how="vertical_relaxed")
    return np.concatenate([source, target]) if isinstance(source, np.ndarray) else [*source, *target]


def _assign_folds(hashes: np.ndarray, seed: int) -> np.ndarray:
    """The fold depends on a row's values only, so that the same classifier scores it in any batch."""
    return np.asarray(generate_uniforms(seed, hashes) * _FOLD_COUNT, np.int64)


def _impute_missing(matrix: np.ndarray) -> np.ndarray:
    """Replace NaN by a value above all others, because the booster fails on a column that is all NaN."""
    return np.asarray(np.nan_to_num(matrix, nan=1e300, posinf=1e299, neginf=-1e299))


def _combine_log_ratios(log_ratios: np.ndarray, stacking_weights: tuple[float, ...] | np.ndarray) -> np.ndarray:
    linear_weight, booster_weight, intercept = stacking_weights
    return np.asarray(log_ratios[:, 0] * linear_weight + log_ratios[:, 1] * booster_weight + intercept)


def _fit_stacking_weights(
    log_ratios: np.ndarray, is_target: np.ndarray, initial_weights: tuple[float, ...]
) -> tuple[float, ...]:
    """Minimize the class-balanced log loss of out-of-fold `log_ratios`."""
    from scipy.optimize import minimize

    def compute_loss(stacking_weights: np.ndarray) -> float:
        log_odds = _combine_log_ratios(log_ratios, stacking_weights)
        return float(np.logaddexp(0, -log_odds[is_target]).mean() + np.logaddexp(0, log_odds[~is_target]).mean())

    return tuple(
        minimize(
            compute_loss, initial_weights, bounds=[(0, _MAX_STACKING_WEIGHT), (0, _MAX_STACKING_WEIGHT), (None, None)]
        ).x.tolist()
    )
