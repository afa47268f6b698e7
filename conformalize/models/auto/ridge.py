"""Linear and kernel ridge regression, for the smooth trends that trees fit poorly.

Targets have shape `(rows, outputs)` and a mean near 0.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.optimize import minimize

from conformalize.data.containers import iter_batches
from conformalize.data.persistence import storable
from conformalize.kernels.similarity import apply_inverse_multiquadric
from conformalize.models.auto.landmarks import GROUP_SIZE, MAX_ROWS_PER_LANDMARK, compute_landmarks
from conformalize.models.auto.sample import TrainingSample

_MAX_Z_SCORE = 4.0  # an unclipped outlier would be dissimilar to all landmarks, and be predicted as the mean
_TUNING_ROWS = 200
_MAX_TUNING_EVALUATIONS = 7
_SMALL_SAMPLE_ROWS_PER_LANDMARK = 3.6
_MIN_SMALL_SAMPLE_ALPHA = 0.01
_SINGLE_PRECISION_COLUMNS = 200
_MAX_CACHED_ELEMENTS = 2**22
_BATCH_ELEMENTS = 2**18


class RidgeOutputs(NamedTuple):
    values: np.ndarray
    max_similarity: np.ndarray  # of each row to the landmarks; 0 for a linear model


@storable("ridge_model", "column_scales landmarks coefficients")
@dataclass
class RidgeModel:
    column_scales: np.ndarray  # inverse length scales; for a linear model, the value of the intercept column
    landmarks: np.ndarray | None  # the centers of the kernel basis, already scaled; None for a linear model
    coefficients: np.ndarray

    def compute_basis(self, matrix: np.ndarray) -> np.ndarray:
        if self.landmarks is None:
            return np.column_stack([matrix, self.column_scales[0].repeat(len(matrix))])
        return _compute_kernel(_scale_columns(matrix, self.column_scales), self.landmarks)

    def compute_training_basis(self, matrix: np.ndarray) -> np.ndarray:
        """For a wide matrix, the distances are computed in single precision, which takes half the time."""
        if self.landmarks is None or matrix.shape[1] < _SINGLE_PRECISION_COLUMNS:
            return self.compute_basis(matrix)
        rows = _scale_columns(matrix.astype(np.float32), self.column_scales)
        return _compute_kernel(rows, self.landmarks.astype(np.float32)).astype(np.float64)

    def predict(self, matrix: np.ndarray) -> RidgeOutputs:
        values, max_similarity = np.empty((len(matrix), self.coefficients.shape[1])), np.zeros(len(matrix))
        for rows in self.make_batches(len(matrix)):
            basis = self.compute_basis(matrix[rows])
            values[rows] = basis @ self.coefficients
            if self.landmarks is not None:
                max_similarity[rows] = basis.max(axis=1)
        return RidgeOutputs(values, max_similarity)

    def make_batches(self, row_count: int) -> list[slice]:
        return list(iter_batches(row_count, max(_BATCH_ELEMENTS // len(self.coefficients), 1024)))


def _scale_columns(matrix: np.ndarray, column_scales: np.ndarray) -> np.ndarray:
    scaled: np.ndarray = matrix.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    scaled *= column_scales
    return scaled


def _compute_kernel(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """The inverse multiquadric kernel. Its heavy tail suits many length scales at once, and it needs no `exp`."""
    result: np.ndarray = rows @ landmarks.T
    apply_inverse_multiquadric(result, np.einsum("ij,ij->i", rows, rows), np.einsum("ij,ij->i", landmarks, landmarks))
    return result


def fit_linear_ridge(sample: TrainingSample, targets: np.ndarray) -> tuple[RidgeModel, RidgeOutputs]:
    """The model and its out-of-fold predictions."""
    basis_size = sample.matrix.shape[1] + 1
    model = RidgeModel(
        np.full(1, 10.0), None, np.zeros((basis_size, 1))
    )  # a large intercept column is barely penalized
    return _fit_coefficients(model, sample, targets, np.eye(basis_size), np.array([0.1, 3, 30, 300]))


def fit_kernel_ridge(
    sample: TrainingSample, targets: np.ndarray, column_weights: np.ndarray, landmark_count: int
) -> tuple[RidgeModel, RidgeOutputs]:
    """The model and its out-of-fold predictions. `column_weights` multiply each column's squared differences."""
    matrix = sample.matrix
    column_scales = np.sqrt(column_weights / (column_weights @ matrix[:1000].var(axis=0) or 1.0))
    factors, alpha = _tune_kernel(_scale_columns(matrix[:_TUNING_ROWS], column_scales), targets[:_TUNING_ROWS])
    column_scales *= factors
    alphas = alpha * np.array([1, 1 / 3, 3])
    if len(matrix) <= _SMALL_SAMPLE_ROWS_PER_LANDMARK * landmark_count:
        # A larger basis, of two complete partitions of the rows, gains more here than a search over `alphas`.
        landmark_count = min(max(landmark_count, 2 * (len(matrix) // GROUP_SIZE)), len(matrix))
        alphas = np.array([max(alpha, _MIN_SMALL_SAMPLE_ALPHA)])
    candidates = _scale_columns(matrix[: MAX_ROWS_PER_LANDMARK * landmark_count], column_scales)
    generator = np.random.default_rng(sample.training.seed + 3)
    centers, memberships = compute_landmarks(candidates, targets[: len(candidates)], landmark_count, generator)
    memberships = np.pad(memberships, [(0, 0), (0, len(matrix) - len(candidates))], constant_values=-1)
    penalty = _compute_kernel(centers, centers) + 1e-6 * np.eye(landmark_count)  # landmarks may coincide
    model = RidgeModel(column_scales, centers, np.zeros((landmark_count, 1)))
    return _fit_coefficients(model, sample, targets, penalty, alphas, memberships)


def _tune_kernel(rows: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    """A factor for each column's scale, and the penalty `alpha`, by the marginal likelihood of a Gaussian process.

    The parameters are logarithms: of `alpha`, of a squared factor common to all columns, and of each column's own
    squared factor, which has a normal prior.
    """
    row_count, column_count = rows.shape
    prior_std = (1 + column_count / 30) ** -0.5  # with more columns, the same rows determine each factor less

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        alpha, column_parameters = np.exp(parameters[0]), parameters[2:]
        scaled = rows * np.exp((parameters[1] + column_parameters * prior_std) / 2)
        kernel = _compute_kernel(scaled, scaled)
        inverse_factor = _invert_cholesky_factor(kernel + alpha * np.eye(row_count))
        precision = inverse_factor.T @ inverse_factor
        dual_coefficients = precision @ targets
        quadratic_form = (dual_coefficients * targets).sum() + 1e-30
        covariance_gradient = (precision - row_count / quadratic_form * dual_coefficients @ dual_coefficients.T) / 2
        distance_gradient = covariance_gradient * kernel * kernel * kernel
        row_gradient = distance_gradient @ scaled - distance_gradient.sum(axis=1)[:, None] * scaled
        column_gradient = (row_gradient * scaled).sum(axis=0)
        loss = row_count / 2 * np.log(quadratic_form) - np.log(inverse_factor.diagonal()).sum()
        gradient = np.r_[
            alpha * covariance_gradient.trace(), column_gradient.sum(), column_gradient * prior_std + column_parameters
        ]
        return loss + column_parameters @ column_parameters / 2, gradient

    optimum = minimize(
        compute_loss_and_gradient,
        np.r_[-3.5, -1.0, np.zeros(column_count)],
        jac=True,
        method="L-BFGS-B",
        bounds=[(-8.0, 3.0), (-6.0, 2.0), *[(-4.0, 4.0)] * column_count],
        options={"maxfun": _MAX_TUNING_EVALUATIONS},
    ).x
    return np.exp((optimum[1] + optimum[2:] * prior_std) / 2), float(np.exp(optimum[0]))


def _fit_coefficients(
    model: RidgeModel,
    sample: TrainingSample,
    targets: np.ndarray,
    penalty: np.ndarray,
    alphas: np.ndarray,
    memberships: np.ndarray | None = None,
) -> tuple[RidgeModel, RidgeOutputs]:
    """Select one of `alphas` by out-of-fold error. A fold's normal equations are the total minus its own terms.

    `memberships` is the field of `Landmarks`, and None for a linear model.
    """
    fold_indices = sample.get_fold_indices()
    batches = [(fold, rows[batch]) for fold, rows in enumerate(fold_indices) for batch in model.make_batches(len(rows))]
    fold_grams = np.zeros((len(fold_indices), *penalty.shape))
    fold_moments = np.zeros((len(fold_indices), len(penalty), targets.shape[1]))
    cached_bases = []
    for fold, rows in batches:
        basis = model.compute_training_basis(sample.matrix[rows])
        if len(targets) * len(penalty) <= _MAX_CACHED_ELEMENTS:
            cached_bases.append(basis.copy())
        sqrt_weights = np.sqrt(sample.weights[rows])[:, None]
        basis *= sqrt_weights
        fold_grams[fold] += basis.T @ basis
        fold_moments[fold] += basis.T @ (sqrt_weights * targets[rows])
    gram, moment = fold_grams.sum(axis=0), fold_moments.sum(axis=0)
    fold_coefficients = [
        np.array([_solve_symmetric(gram - fold_gram + alpha * penalty, moment - fold_moment) for alpha in alphas])
        for fold_gram, fold_moment in zip(fold_grams, fold_moments, strict=True)
    ]
    out_of_fold, max_similarity = np.empty((len(alphas), *targets.shape)), np.zeros(len(targets))
    for index, (fold, rows) in enumerate(batches):
        basis = cached_bases[index] if cached_bases else model.compute_training_basis(sample.matrix[rows])
        out_of_fold[:, rows] = basis @ fold_coefficients[fold]
        if memberships is not None:
            max_similarity[rows] = _compute_held_out_similarity(basis, memberships[:, rows])
    best = np.argmin(np.linalg.norm(out_of_fold - targets, axis=2) @ sample.weights)
    coefficients = _solve_symmetric(gram + alphas[best] * penalty, moment)
    return replace(model, coefficients=coefficients), RidgeOutputs(out_of_fold[best], max_similarity)


def _compute_held_out_similarity(basis: np.ndarray, memberships: np.ndarray) -> np.ndarray:
    """The maximum of each row of `basis`, as if the row were not part of its own centroids. `basis` is overwritten."""
    partitions, rows = np.nonzero(memberships >= 0)
    entries = rows, memberships[partitions, rows]
    squared_distances = basis[entries] ** -2 - 1
    basis[entries] = (1 + squared_distances * (GROUP_SIZE / (GROUP_SIZE - 1)) ** 2) ** -0.5
    return np.asarray(basis.max(axis=1))


def _invert_cholesky_factor(symmetric: np.ndarray) -> np.ndarray:
    """A lower triangular R for which `R.T @ R` is the inverse of `symmetric`, which is overwritten."""
    # The transpose is the same matrix in Fortran order.
    factor = linalg.cholesky(symmetric.T, lower=True, overwrite_a=True, check_finite=False)
    inverse: np.ndarray = linalg.get_lapack_funcs("trtri", (factor,))(factor, lower=True, overwrite_c=True)[0]
    return inverse


def _solve_symmetric(symmetric: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    # `scipy.linalg.solve` spends longer on validation than a small system takes to solve.
    _, solution, error_code = linalg.lapack.dposv(symmetric.T, right_hand_side, lower=True)
    return np.linalg.lstsq(symmetric, right_hand_side)[0] if error_code else np.asarray(solution)
