"""The rows that one fit may train on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from conformalize.data.containers import take_rows
from conformalize.data.labels import encode_labels
from conformalize.data.splits import Split, make_random_folds
from conformalize.data.types import Estimator, Features, FitParams, RowIndex
from conformalize.models.boosters.adapter import adapt_boosters, use_holdout_groups
from conformalize.models.cloning import clone_model, clone_with_seed
from conformalize.models.fit_params import find_sample_weight, take_params
from conformalize.models.inspection import has_tags, is_frozen, is_pairwise, unwrap_frozen
from conformalize.models.pairwise import PairwiseModel
from conformalize.models.predictors import PointPredictor, predict_numbers
from conformalize.models.probabilities import ProbabilityPredictor
from conformalize.models.target_transform import TargetTransform

_INNER_FOLDS = 3


def prepare_model(model: Estimator, seed: int, target_count: int = 1) -> Estimator:
    """The seeded template that each fit clones."""
    if is_frozen(model):
        return model
    model = adapt_boosters(clone_with_seed(model, seed))
    if target_count == 1 or not has_tags(model) or get_tags(model).target_tags.multi_output:
        return model
    if is_classifier(model):
        from sklearn.multiclass import OneVsRestClassifier

        return model if get_tags(model).classifier_tags.multi_label else OneVsRestClassifier(model)
    from sklearn.multioutput import MultiOutputRegressor

    wrapped: Estimator = MultiOutputRegressor(model)
    return wrapped


@dataclass(frozen=True)
class TrainingData:
    """A predictor factory gets no calibration rows in this object, so nothing that it fits depends on them."""

    estimator: Estimator  # from `prepare_model`
    X: Features
    y: np.ndarray  # float targets, or each label's index in `classes` (-1 if a frozen model lacks it)
    params: FitParams
    groups: np.ndarray | None  # integer codes from 0
    seed: int
    coverage: float
    classes: np.ndarray | None = None
    averages_models: bool = False  # the outputs of several fits are averaged, so they need one target scale
    pairwise_indices: np.ndarray | None = None  # for a precomputed kernel, the column of X that belongs to each row

    def __len__(self) -> int:
        return len(self.y)

    @property
    def is_frozen(self) -> bool:
        return is_frozen(self.estimator)

    @property
    def weights(self) -> np.ndarray | None:
        return find_sample_weight(self.params)

    @property
    def n_targets(self) -> int:
        return int(self.y.shape[1]) if self.y.ndim == 2 else 1

    def take_rows(self, rows: RowIndex) -> Self:
        return replace(
            self,
            X=take_rows(self.X, rows),
            y=self.y[rows],
            params=take_params(self.params, rows, len(self)),
            groups=None if self.groups is None else self.groups[rows],
            pairwise_indices=None if self.pairwise_indices is None else self.pairwise_indices[rows],
        )

    def fit_model(self, estimator: Estimator | None = None) -> Estimator:
        """A fitted clone of the user's model, or of another prepared one. A frozen model is returned unchanged."""
        estimator = self.estimator if estimator is None else estimator
        if is_frozen(estimator):
            return unwrap_frozen(estimator)
        model = clone_model(estimator)
        y = self.y if self.classes is None else self.classes[self.y]
        if self.pairwise_indices is not None and is_pairwise(model):
            pairwise_model = PairwiseModel(model, self.pairwise_indices)
            model.fit(pairwise_model.select_columns(self.X), y, **self.params)
            return pairwise_model
        with use_holdout_groups(model, self.groups):
            model.fit(self.X, y, **self.params)
        return model

    def fit_point(self) -> PointPredictor:
        model = self.fit_model()
        transform = TargetTransform.from_model(model) if self.n_targets == 1 else None
        if transform is not None and transform.is_learned and self.averages_models:
            transform = None
        return PointPredictor(model, transform)

    def fit_probabilities(self) -> ProbabilityPredictor:
        assert self.classes is not None
        class_count = len(self.classes)
        if self.is_frozen:
            return ProbabilityPredictor(self.fit_model(), np.arange(class_count), class_count)
        training_classes = self.classes[np.unique(self.y)]
        if len(training_classes) == 1 < class_count:  # most models reject a single class
            from sklearn.dummy import DummyClassifier

            model = DummyClassifier().fit(np.zeros((1, 1)), training_classes)
        else:
            model = self.fit_model()
        model_classes = np.asarray(getattr(model, "classes_", training_classes))
        return ProbabilityPredictor(model, encode_labels(model_classes, self.classes), class_count)

    def make_inner_folds(self, fold_count: int = _INNER_FOLDS) -> list[Split]:
        """Splits of these rows. The copies of a row in a bootstrap sample are in one fold."""
        return make_random_folds(len(self), fold_count, self.seed + 1, self.groups)

    def predict_out_of_sample(self, predictor: PointPredictor) -> np.ndarray:
        """For each row, the prediction of a model that was not trained on it, on `predictor`'s calibration scale."""
        folds = [] if self.is_frozen else self.make_inner_folds()
        if len(folds) < 2:
            return predictor.predict_outputs(take_rows(self.X, np.arange(len(self)))).point
        predictions = np.empty(self.y.shape)
        for train, held_out in folds:
            predictions[held_out] = predict_numbers(self.take_rows(train).fit_model(), take_rows(self.X, held_out))
        return predictor.transform_target(predictions)
