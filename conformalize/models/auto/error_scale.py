"""The conditional scale of the error, and its lower and upper quantiles."""

from dataclasses import dataclass

import numpy as np

from conformalize.data.persistence import storable
from conformalize.kernels.oblivious_trees import GAMMA, QUANTILE
from conformalize.models.auto.boosting import BinMapper, BinnedMatrix, BoostingParams, TreeEnsemble, fit_trees
from conformalize.models.auto.conditional_mean import MeanEstimate

_SCALE_PARAMS = BoostingParams(max_trees=100, depth=4, learning_rate=0.11, l2_penalty=20.0, loss=GAMMA)
_QUANTILE_PARAMS = BoostingParams(
    max_trees=60, depth=3, learning_rate=0.1, l2_penalty=50.0, loss=QUANTILE, n_iter_no_change=10
)
_MAX_RELATIVE_RESIDUAL = 4.0  # so that one outlier does not widen its whole leaf
_ESTIMATE_GAIN = 30.0  # the initial gain of the `MeanEstimate` columns, which a wide X would otherwise dilute
_SKEW_SHRINKAGE_ROWS = 200  # at this row count, the asymmetry of the quantiles is shrunk by half


@storable("error_scale_model", "bin_mapper scale_trees quantiles quantile_trees")
@dataclass
class ErrorScaleModel:
    bin_mapper: BinMapper  # of the `MeanEstimate` columns, which are appended to X
    scale_trees: TreeEnsemble  # the absolute error relative to its mean; empty for homoscedastic errors
    quantiles: np.ndarray  # the lower and upper quantile of error / scale
    quantile_trees: list[TreeEnsemble]  # a factor for each quantile; empty if the shape of the errors is constant

    def predict_offsets(self, binned: BinnedMatrix, estimate: MeanEstimate) -> np.ndarray:
        """The offset from the conditional mean to each end of the band, with shape `(2, rows)`."""
        features = binned.append_columns(self.bin_mapper.transform(_stack_estimate(estimate)))
        factors = [trees.predict(features) for trees in self.quantile_trees]
        offsets: np.ndarray = self.quantiles[:, None] * self.scale_trees.predict(features) * factors
        return offsets


def fit_error_scale(
    binned: BinnedMatrix,
    estimate: MeanEstimate,
    errors: np.ndarray,
    folds: np.ndarray,
    coverage: float,
    generator: np.random.Generator,
) -> tuple[ErrorScaleModel, np.ndarray]:
    """The model of out-of-fold `errors`, and its out-of-fold offsets.

    `sample_weight` is ignored here, as it is in calibration.
    """
    estimate_matrix = _stack_estimate(estimate)
    bin_mapper = BinMapper.fit(estimate_matrix)
    features, weights = binned.append_columns(bin_mapper.transform(estimate_matrix)), np.ones(len(errors))
    column_count = len(binned.n_bins)
    gains = np.append(np.zeros(column_count), [_ESTIMATE_GAIN * max(1, column_count / 30) ** 2] * len(estimate))
    magnitudes = np.abs(errors) + 0.01 * np.abs(errors).mean() + 1e-9
    scale_fit = fit_trees(
        features,
        magnitudes / magnitudes.mean(),
        weights,
        folds,
        _SCALE_PARAMS,
        _MAX_RELATIVE_RESIDUAL,
        gains,
        generator,
    )

    tail_probability = (1 - coverage) / 2
    low, high = np.quantile(errors / scale_fit.out_of_fold, [tail_probability, (1 + coverage) / 2])
    half_width = max((high - low) / 2, 0.01 * magnitudes.mean())
    midpoint = (high + low) / 2 * len(errors) / (len(errors) + _SKEW_SHRINKAGE_ROWS)
    midpoint = np.clip(midpoint, -0.8 * half_width, 0.8 * half_width)
    quantiles = np.array([midpoint - half_width, midpoint + half_width])
    offsets = quantiles[:, None] * scale_fit.out_of_fold
    quantile_fits = [
        fit_trees(features, errors / offset, weights, folds, _QUANTILE_PARAMS, tail_probability, gains, generator)
        for offset in offsets
    ]
    model = ErrorScaleModel(bin_mapper, scale_fit.trees, quantiles, [fit.trees for fit in quantile_fits])
    return model, offsets * [fit.out_of_fold for fit in quantile_fits]


def _stack_estimate(estimate: MeanEstimate) -> np.ndarray:
    # Values that differ only by rounding error must get the same bin, or the unit of y would change the trees.
    return np.column_stack(estimate).round(6)
