"""The fitted models before calibration: input conversion, prediction in batches, and row statistics."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.utils.parallel import Parallel, delayed

from conformalize.data.containers import (
    as_array,
    count_rows,
    iter_batches,
    split_target,
    take_rows,
    to_indexable,
)
from conformalize.data.metadata import RowMetadata
from conformalize.data.schema import InputSchema
from conformalize.data.targets import to_named_targets
from conformalize.data.types import ColumnKey, Features, FeaturesLike, TargetLike
from conformalize.estimators.config import FitConfig
from conformalize.estimators.leakage import TrainingFingerprint
from conformalize.estimators.metadata import extract_metadata
from conformalize.estimators.task import Task
from conformalize.models.ensembles import Ensemble
from conformalize.models.input_adapter import InputAdapter
from conformalize.scores.base import RowStatistics

_MAX_BATCH_ROWS = 2**16
_MIN_PARALLEL_ROWS = 2**12
_BATCH_VALUES = 2**19  # of one predictor's outputs, so that they fit the CPU cache
_ENSEMBLE_VALUES = 2**22
_STREAMED_ROWS = 100_000
_STATISTIC_PREFIX = "statistic_"
TRAINING_MATCHES = "training_matches"


class Batch[Predictions](NamedTuple):
    X: Features  # as the model takes it
    rows: slice
    predictions: Predictions


@dataclass(frozen=True, kw_only=True)
class TrainedModel[Outputs, Predictions]:
    config: FitConfig
    task: Task[Outputs, Predictions]
    schema: InputSchema
    input_adapter: InputAdapter | None
    ensemble: Ensemble[Outputs]
    model_columns: list[ColumnKey] | None  # those that the model reads, or None for all
    fingerprint: TrainingFingerprint | None  # for methods that can calibrate on new rows
    n_jobs: int | None

    def convert_input(self, X: FeaturesLike) -> Features:
        """X in the container, column order and dtypes that it had at fit."""
        X = to_indexable(X)
        return self.schema.convert(X, get_estimator_name(self.task)) if count_rows(X) else X

    def convert_labelled_input(self, X: FeaturesLike, y: TargetLike) -> tuple[Features, np.ndarray]:
        X, y = split_target(X, y)
        features, encoded = self.convert_input(X), self.task.encode_target(y)
        require_same_length(count_rows(features), len(encoded))
        return features, encoded

    def map_batches(
        self, X: Features, function: Callable[[Batch[Predictions]], dict[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """Concatenate the function's results for the batches of a converted X, so working memory is bounded.

        Batches run on `n_jobs` threads.
        """
        row_count = count_rows(X)
        X = X if self.input_adapter is None else self.input_adapter.apply(X)
        value_count = min(_BATCH_VALUES, _ENSEMBLE_VALUES // self.ensemble.base_count)
        batch_size = min(value_count // self.task.output_count, _MAX_BATCH_ROWS)
        is_parallel = self.n_jobs not in (None, 1) and row_count > _MIN_PARALLEL_ROWS

        def run_batch(rows: slice) -> dict[str, np.ndarray]:
            batch = X if rows.stop - rows.start == row_count else take_rows(X, rows)
            return function(Batch(batch, rows, self.task.predict_batch(self.ensemble, batch, rows)))

        if row_count <= batch_size and not is_parallel:
            return run_batch(slice(0, row_count))
        slices = list(iter_batches(row_count, min(batch_size, -(-row_count // 2)) if is_parallel else batch_size))
        parts: Iterable[dict[str, np.ndarray]] = map(run_batch, slices)
        if is_parallel:
            parts = Parallel(self.n_jobs, require="sharedmem", return_as="generator")(map(delayed(run_batch), slices))
        results: dict[str, np.ndarray] = {}
        for rows, part in zip(slices, parts, strict=True):
            for name, array in part.items():
                if name not in results:
                    results[name] = np.empty((row_count, *array.shape[1:]), array.dtype)
                results[name][rows] = array
        return results

    def compute_batch_statistics(self, batch: Batch[Predictions], y: np.ndarray) -> RowStatistics:
        """`y` has the rows of all batches."""
        outputs, transform = self.task.get_mean_outputs(batch.predictions), self.ensemble.predictors[0].target_transform
        return self.config.method.rule.compute_statistics(
            self.config, self.task.score, outputs, y[batch.rows], transform
        )

    def score_rows(self, X: FeaturesLike, y: TargetLike) -> tuple[RowStatistics, RowMetadata]:
        """All that calibration needs from labelled rows. A LazyFrame is streamed."""
        if isinstance(X, pl.LazyFrame):
            return self.parse_score_frame(self._stream_score_frames(X, y))
        features, encoded = self.convert_labelled_input(X, y)
        if not len(encoded):
            raise ValueError("X has no rows.")
        matches = {} if self.fingerprint is None else {TRAINING_MATCHES: self.fingerprint.match_rows(features, encoded)}
        statistics = self.map_batches(features, lambda batch: self.compute_batch_statistics(batch, encoded))
        return statistics | matches, extract_metadata(self.config, features)

    def build_score_frame(self, X: FeaturesLike, y: TargetLike) -> pl.DataFrame:
        statistics, metadata = self.score_rows(X, y)
        prefix = self._get_column_prefix()
        columns = [pl.Series(prefix + name, np.ascontiguousarray(values)) for name, values in statistics.items()]
        return pl.DataFrame([*columns, *metadata.to_columns()])

    def parse_score_frame(self, frame: pl.DataFrame) -> tuple[RowStatistics, RowMetadata]:
        if not len(frame):
            raise ValueError("There are no rows to calibrate on.")
        prefix = self._get_column_prefix()
        statistics = {c.name.removeprefix(prefix): c.to_numpy() for c in frame if c.name.startswith(prefix)}
        if not statistics:
            raise ValueError("These scores come from another model. Pass the results of this one's calibration_scores.")
        return statistics, RowMetadata.from_frame(frame)

    def _get_column_prefix(self) -> str:
        """Differs between models whose statistics have another meaning or shape."""
        score = self.task.score
        tails = "tails" if getattr(score, "per_tail", False) else ""
        return f"{_STATISTIC_PREFIX}{self.config.method_name}_{score.name}_{self.task.output_count}{tails}:"

    def _stream_score_frames(self, X: pl.LazyFrame, y: TargetLike) -> pl.DataFrame:
        values = y if isinstance(y, str) else to_named_targets(y)
        if values is None:
            values = as_array(y)
        start, frames = 0, []
        for batch in X.collect_batches(chunk_size=_STREAMED_ROWS):
            batch_y = values if isinstance(values, str) else take_rows(values, slice(start, start + len(batch)))
            try:
                frames.append(self.build_score_frame(batch, batch_y))
            except ValueError as error:
                error.add_note(f"Rows are counted from row {start} of the LazyFrame.")
                raise
            start += len(batch)
        if not isinstance(values, str):
            require_same_length(start, len(values))
        return pl.concat(frames, how="vertical_relaxed") if frames else pl.DataFrame()


def get_estimator_name[Outputs, Predictions](task: Task[Outputs, Predictions]) -> str:
    return "ConformalRegressor" if task.classes is None else "ConformalClassifier"


def require_same_length(row_count: int, label_count: int) -> None:
    if row_count != label_count:
        raise ValueError(f"X and y have inconsistent numbers of samples: {row_count} and {label_count} rows.")
