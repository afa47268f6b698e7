"""The `Resampler` protocol and its implementations: the ways to hold rows out."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import ClassVar, Protocol, cast

import numpy as np

from conformalize.data.containers import take_rows
from conformalize.data.ranks import parse_level
from conformalize.data.splits import Split, make_random_folds, make_random_split
from conformalize.models.closed_form import (
    fit_forest_trees,
    has_closed_form,
    is_bagged_forest,
    solve_linear_leave_one_out,
)
from conformalize.models.ensembles import Ensemble
from conformalize.models.predictors import RegressionOutputs, map_outputs
from conformalize.models.training import TrainingData
from conformalize.resampling.loop import FittingLoop, HeldOutFits
from conformalize.resampling.splitters import (
    CrossValidation,
    draw_bootstrap_samples,
    draw_splits,
    iter_leave_one_out_splits,
    make_latest_split,
)

_DEFAULT_FOLDS = 5


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """The parameters that resamplers read."""

    method_name: str
    cv: CrossValidation  # an integer is a Python int
    calibration_size: float
    n_resamples: int
    is_time_ordered: bool  # the latest rows calibrate

    @property
    def has_user_splits(self) -> bool:
        return self.cv is not None and not isinstance(self.cv, int)


class Resampler(Protocol):
    refits_model: ClassVar[bool] = True  # on several subsets, which a frozen model cannot do
    accepts_splits: ClassVar[bool] = False  # as `cv`
    is_single_split: ClassVar[bool] = False  # so `calibrate` and weights apply

    def fit_held_out[Outputs](
        self, loop: FittingLoop[Outputs], settings: SplitSettings, series: np.ndarray | int
    ) -> HeldOutFits[Outputs]:
        """`series` is each row's series index, which matters for rows in time order."""
        ...


@dataclass(frozen=True)
class SingleSplit(Resampler):
    refits_model = False
    accepts_splits = True
    is_single_split = True
    refits_on_all_rows: bool = False  # for rules whose guarantee holds for any scores

    def fit_held_out[Outputs](
        self, loop: FittingLoop[Outputs], settings: SplitSettings, series: np.ndarray | int
    ) -> HeldOutFits[Outputs]:
        if settings.has_user_splits:
            split = self._draw_user_split(loop.training, settings)
        else:
            split = self._draw_default_split(loop, settings, series)
        fits = replace(loop.fit_splits([split]), training_rows=split[0])
        if self.refits_on_all_rows and not loop.training.is_frozen:
            rows = np.union1d(*split)
            ensemble = Ensemble([loop.factory.fit(loop.training.take_rows(rows))])
            fits = replace(fits, ensemble=ensemble, training_rows=rows, first_errors=None)
        return _describe_user_splits(fits, settings)

    @staticmethod
    def _draw_user_split(training: TrainingData, settings: SplitSettings) -> Split:
        splits = draw_splits(settings.cv, training.X, training.y, training.groups, training.seed)
        if len(splits) != 1:
            raise ValueError(
                f"method={settings.method_name!r} takes one split, but cv gives {len(splits)}. Use method='cv+' for "
                "folds, or cv=[(fit_rows, calibration_rows)]."
            )
        return splits[0][0], np.unique(splits[0][1])

    @staticmethod
    def _draw_default_split[Outputs](
        loop: FittingLoop[Outputs], settings: SplitSettings, series: np.ndarray | int
    ) -> Split:
        training, row_count = loop.training, len(loop.training)
        if training.is_frozen:
            held_out_count = row_count - loop.factory.count_training_rows(row_count)
            if held_out_count == row_count:
                return np.arange(0), np.arange(row_count)
        else:
            held_out_count = _count_calibration_rows(row_count, settings.calibration_size)
        _require_two_units(training, settings)
        if settings.is_time_ordered:
            return make_latest_split(row_count, held_out_count, series, training.groups)
        return make_random_split(row_count, held_out_count, training.seed, training.groups)


class KFold(Resampler):
    accepts_splits = True

    def fit_held_out[Outputs](
        self, loop: FittingLoop[Outputs], settings: SplitSettings, series: np.ndarray | int
    ) -> HeldOutFits[Outputs]:
        training, groups = loop.training, loop.training.groups
        _require_two_units(training, settings)
        if settings.has_user_splits:
            splits = draw_splits(settings.cv, training.X, training.y, groups, training.seed)
            self._require_partition(splits, len(training), settings)
            return _describe_user_splits(loop.fit_splits(splits), settings)
        fold_count = _DEFAULT_FOLDS
        if isinstance(settings.cv, int):
            unit, unit_count = ("rows", len(training)) if groups is None else ("groups", groups.max() + 1)
            if not 2 <= settings.cv <= unit_count:
                raise ValueError(f"cv must be from 2 to the number of {unit}, {unit_count}, got {settings.cv}.")
            fold_count = settings.cv
        strata = training.y if training.classes is not None and groups is None else None
        fits = loop.fit_splits(make_random_folds(len(training), fold_count, training.seed, groups, strata))
        return replace(fits, is_stratified=strata is not None)

    @staticmethod
    def _require_partition(splits: list[Split], row_count: int, settings: SplitSettings) -> None:
        held_out_counts = np.bincount(np.concatenate([held_out for _, held_out in splits]), minlength=row_count)
        if len(splits) < 2 or (held_out_counts != 1).any():
            raise ValueError(
                f"method={settings.method_name!r} needs folds that hold out every row exactly once, as KFold does. For "
                "rows in time order use method='aci' or 'pid', and for a single split method='inductive'."
            )


@dataclass(frozen=True)
class LeaveOneOut(Resampler):
    keeps_models: bool = True  # otherwise the ensemble is one model, fitted on all rows

    def fit_held_out[Outputs](
        self, loop: FittingLoop[Outputs], settings: SplitSettings, series: np.ndarray | int
    ) -> HeldOutFits[Outputs]:
        training, rows = loop.training, np.arange(len(loop.training))
        _require_two_units(training, settings)
        fits = None
        if loop.factory.is_point_only and has_closed_form(training):
            fits = cast(HeldOutFits[Outputs] | None, self._solve(cast(FittingLoop[RegressionOutputs], loop)))
        if fits is None:
            codes = rows if training.groups is None else training.groups
            fits = loop.fit_many_splits(iter_leave_one_out_splits(codes), int(codes.max()) + 1, self.keeps_models)
        ensemble = fits.ensemble if self.keeps_models else Ensemble([loop.factory.fit(training.take_rows(rows))])
        return replace(fits, ensemble=ensemble, first_errors=None)

    @staticmethod
    def _solve(loop: FittingLoop[RegressionOutputs]) -> HeldOutFits[RegressionOutputs] | None:
        if (solution := solve_linear_leave_one_out(loop.training)) is None:
            return None
        ((ensemble, points),) = loop.report_progress(iter([solution]), 1)
        statistics = loop.compute_statistics(RegressionOutputs(points, points), loop.training.y, None)
        rows = np.arange(len(points))
        return HeldOutFits(ensemble, rows, statistics, rows)


@dataclass(frozen=True)
class Bootstrap(Resampler):
    """For regression only. A row's out-of-fold model is the mean of the models whose sample lacks the row."""

    samples_blocks: bool = False  # of consecutive rows, which are correlated in a time series

    def fit_held_out[Outputs](
        self, loop: FittingLoop[Outputs], settings: SplitSettings, series: np.ndarray | int
    ) -> HeldOutFits[Outputs]:
        _require_two_units(loop.training, settings)
        regression_loop = cast(FittingLoop[RegressionOutputs], loop)
        fits = self._predict_out_of_bag(regression_loop, *self._fit_ensemble(regression_loop, settings))
        return cast(HeldOutFits[Outputs], fits)

    def _fit_ensemble(
        self, loop: FittingLoop[RegressionOutputs], settings: SplitSettings
    ) -> tuple[Ensemble[RegressionOutputs], list[np.ndarray]]:
        training, row_count = loop.training, len(loop.training)
        if not self.samples_blocks and loop.factory.is_point_only and is_bagged_forest(training):
            (result,) = loop.report_progress(map(fit_forest_trees, [training]), 1)
            return result
        units = training.groups
        if self.samples_blocks and units is None:
            units = np.arange(row_count) // round(row_count ** (1 / 3))
        samples = draw_bootstrap_samples(row_count, settings.n_resamples, training.seed, units)
        # Rows become groups, so that inner folds keep the copies of a row together.
        groups = np.arange(row_count) if training.groups is None else training.groups
        loop = replace(loop, training=replace(training, groups=groups, averages_models=True))
        return Ensemble(loop.fit_samples(samples)), samples

    @staticmethod
    def _predict_out_of_bag(
        loop: FittingLoop[RegressionOutputs], ensemble: Ensemble[RegressionOutputs], samples: list[np.ndarray]
    ) -> HeldOutFits[RegressionOutputs]:
        row_count = len(loop.training)
        is_out_of_bag = np.column_stack([np.bincount(sample, minlength=row_count) == 0 for sample in samples])
        rows = np.flatnonzero(is_out_of_bag.any(axis=1))
        if not len(rows):
            raise ValueError(f"Every resample has all n_samples={row_count} rows. Use more rows or more resamples.")
        is_out_of_bag, y = is_out_of_bag[rows], loop.training.y[rows]
        weights = is_out_of_bag / is_out_of_bag.sum(axis=1, keepdims=True)
        base_outputs = ensemble.predict_out_of_bag(take_rows(loop.training.X, rows), rows, is_out_of_bag)
        transform = ensemble.predictors[0].target_transform
        outputs = map_outputs(lambda field: np.einsum("i...b,ib->i...", field, weights), base_outputs)
        first_rows = np.flatnonzero(is_out_of_bag[:, 0])
        first_outputs = map_outputs(lambda field: field[first_rows, ..., 0], base_outputs)
        return HeldOutFits(
            replace(ensemble, weights=weights),
            rows,
            loop.compute_statistics(outputs, y, transform),
            np.arange(len(rows)),
            loop.compute_statistics(first_outputs, y[first_rows], transform)["errors"],
        )


class InSample(Resampler):
    """Calibrates on the training rows: a baseline without a guarantee."""

    refits_model = False

    def fit_held_out[Outputs](
        self, loop: FittingLoop[Outputs], settings: SplitSettings, series: np.ndarray | int
    ) -> HeldOutFits[Outputs]:
        _require_two_units(loop.training, settings)
        rows = np.arange(len(loop.training))
        return replace(loop.fit_splits([(rows, rows)]), first_errors=None)


def _describe_user_splits[Outputs](fits: HeldOutFits[Outputs], settings: SplitSettings) -> HeldOutFits[Outputs]:
    is_stratified = any("Stratified" in base.__name__ for base in type(settings.cv).__mro__)
    return replace(fits, is_user_defined=settings.has_user_splits, is_stratified=is_stratified)


def _count_calibration_rows(row_count: int, size: float) -> int:
    count = int(size) if isinstance(size, Integral) else math.ceil(row_count * parse_level(size, "calibration_size"))
    if not 0 < count < row_count:
        raise ValueError(
            f"calibration_size={size!r} holds out {count} of n_samples={row_count} rows, but fitting and calibration "
            "each need at least one."
        )
    return count


def _require_two_units(training: TrainingData, settings: SplitSettings) -> None:
    message = f"method={settings.method_name!r} needs at least two rows or groups, but got"
    if len(training) < 2:
        raise ValueError(f"{message} n_samples={len(training)}.")
    if training.groups is not None and training.groups.max() == 0:
        raise ValueError(f"{message} one group.")
