"""The one fitting loop: a predictor for each split, and the statistics of the rows that it was not trained on."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np
from joblib import effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed

from conformalize.data.containers import take_rows
from conformalize.data.errors import warn
from conformalize.data.splits import Split
from conformalize.data.types import RowIndex
from conformalize.models.ensembles import Ensemble
from conformalize.models.factories import PredictorFactory
from conformalize.models.predictors import Predictor, modifies_input, predict_finite_outputs
from conformalize.models.target_transform import TargetTransform
from conformalize.models.training import TrainingData
from conformalize.scores.base import RowStatistics

LONG_REFIT_SECONDS = 3600
MAX_MODEL_BYTES = 16 * 2**30
_WARM_UP_SECONDS = 30  # a faster first fit may be mostly imports and compilation, so the second is timed

type StatisticsFunction[Outputs] = Callable[[Outputs, np.ndarray, TargetTransform | None], RowStatistics]


class ProgressReporter(Protocol):
    def __call__[Item](self, items: Iterator[Item], count: int, /) -> Iterator[Item]: ...


class FoldResult[Outputs](NamedTuple):
    predictor: Predictor[Outputs] | None
    held_out_rows: np.ndarray
    statistics: RowStatistics


@dataclass(frozen=True)
class HeldOutFits[Outputs]:
    """What a resampler returns."""

    ensemble: Ensemble[Outputs]
    rows: RowIndex  # the calibration rows
    statistics: RowStatistics  # of those rows
    model_indices: np.ndarray | None = None  # the out-of-fold model of each of those rows
    first_errors: np.ndarray | None = None  # of the first predictor, if they are exchangeable with its new errors
    training_rows: np.ndarray | None = None  # for one split
    is_stratified: bool = False
    is_user_defined: bool = False


@dataclass(frozen=True)
class FittingLoop[Outputs]:
    training: TrainingData
    factory: PredictorFactory[Outputs]
    compute_statistics: StatisticsFunction[Outputs]
    n_jobs: int | None
    report_progress: ProgressReporter

    def fit_splits(self, splits: Sequence[Split]) -> HeldOutFits[Outputs]:
        return merge_folds(list(self.report_progress(self._run_parallel(splits, True), len(splits))))

    def fit_many_splits(self, splits: Iterator[Split], count: int, keeps_models: bool) -> HeldOutFits[Outputs]:
        """Like `fit_splits`, but the time and memory of all fits are first estimated from one or two of them."""

        def iter_results() -> Iterator[FoldResult[Outputs]]:
            for _ in range(2):
                start_time = perf_counter()
                result = _fit_fold(self.training, self.factory, self.compute_statistics, keeps_models, next(splits))
                seconds = perf_counter() - start_time
                yield result
                if seconds > _WARM_UP_SECONDS:
                    break
            self._validate_cost(result.predictor, seconds, count)
            yield from self._run_parallel(splits, keeps_models)

        return merge_folds(list(self.report_progress(iter_results(), count)))

    def fit_samples(self, samples: Sequence[np.ndarray]) -> list[Predictor[Outputs]]:
        predictors = _map_parallel(partial(_fit_sample, self.training, self.factory), samples, self.n_jobs)
        return list(self.report_progress(predictors, len(samples)))

    def _run_parallel(self, splits: Iterable[Split], keeps_models: bool) -> Iterator[FoldResult[Outputs]]:
        fit_fold = partial(_fit_fold, self.training, self.factory, self.compute_statistics, keeps_models)
        return _map_parallel(fit_fold, splits, self.n_jobs)

    def _validate_cost(self, predictor: Predictor[Outputs] | None, seconds: float, count: int) -> None:
        if count > 1000 and (size := _measure_pickle_size(predictor) * count) > MAX_MODEL_BYTES:
            raise ValueError(
                f"Leave-one-out would keep {count:,} models of {size / 2**30:,.0f} GiB in total, and the limit is "
                f"{MAX_MODEL_BYTES // 2**30} GiB. Use method='cv+', which keeps 5."
            )
        if (total_seconds := seconds * count / effective_n_jobs(self.n_jobs)) > LONG_REFIT_SECONDS:
            warn(
                f"Leave-one-out refits this model {count:,} times, which will take about {total_seconds / 3600:.1f} "
                "hours. method='cv+' gives nearly the same result from 5 fits."
            )


def _map_parallel[Item, Result](
    function: partial[Result], items: Iterable[Item], n_jobs: int | None
) -> Iterator[Result]:
    """A generator, so that no task starts before the progress callbacks are set up.

    `function` is a partial, because `delayed` copies a generic function's type parameters, which pickle rejects.
    """
    can_stream = get_active_backend()[0].supports_return_generator  # joblib's multiprocessing back end cannot
    yield from Parallel(n_jobs, return_as="generator" if can_stream else "list")(map(delayed(function), items))


def merge_folds[Outputs](results: list[FoldResult[Outputs]]) -> HeldOutFits[Outputs]:
    first = results[0].statistics
    statistics = first
    if len(results) > 1:
        statistics = {name: np.concatenate([result.statistics[name] for result in results]) for name in first}
    return HeldOutFits(
        Ensemble([result.predictor for result in results if result.predictor is not None]),
        np.concatenate([result.held_out_rows for result in results]),
        statistics,
        np.repeat(np.arange(len(results)), [len(result.held_out_rows) for result in results]),
        first["errors"],
    )


def _fit_sample[Outputs](
    training: TrainingData, factory: PredictorFactory[Outputs], rows: np.ndarray
) -> Predictor[Outputs]:
    return factory.fit(training.take_rows(rows))


def _fit_fold[Outputs](
    training: TrainingData,
    factory: PredictorFactory[Outputs],
    compute_statistics: StatisticsFunction[Outputs],
    keeps_model: bool,
    split: Split,
) -> FoldResult[Outputs]:
    train, held_out = split
    predictor = _fit_sample(training, factory, train)
    is_every_row = len(held_out) == len(training) and (np.diff(held_out) > 0).all()
    X = training.X if is_every_row and not modifies_input(predictor, training.X) else take_rows(training.X, held_out)
    outputs = predict_finite_outputs(predictor, X, held_out)
    statistics = compute_statistics(outputs, training.y[held_out], predictor.target_transform)
    return FoldResult(predictor if keeps_model else None, held_out, statistics)


def _measure_pickle_size(predictor: object) -> int:
    try:
        return len(pickle.dumps(predictor))
    except pickle.PicklingError, AttributeError, TypeError:  # it holds a lambda or a lock, so its size is unknown
        return 0
