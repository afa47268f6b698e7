"""Models with the stored classes that format version 2 added."""

import json

import numpy as np
import polars as pl
from sklearn.covariance import EllipticEnvelope
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge

from conformalize import conformal_model, save

BUNDLE_NAME = "features"
ROW_COUNT = 400


def generate_rows():
    """From a formula, since NumPy's random streams may change between releases."""
    index = np.arange(ROW_COUNT + 6)
    a, b, noise = (np.sin(index**2 * step) for step in (0.37, 0.91, 1.73))
    frame = pl.DataFrame({"a": a, "b": b, "shop": index % 2, "day": index // 2, "lead": index // 2 % 3 + 1})
    return frame, 9 + 2 * a + noise


def fit_models():
    frame, y = generate_rows()
    X, y = frame[:ROW_COUNT], y[:ROW_COUNT]
    plain, grades = X.select("a", "b", "shop"), np.digitize(y, [8, 10])

    def fit_model(model, features, target, **params):
        return conformal_model(model, random_state=0, **params).fit(features, target)

    def fit_classifier(target, **params):
        return fit_model(LogisticRegression(), plain, target, **params)

    return {
        "recall": fit_classifier(y > 9, method="risk_control", constraints={"recall": 0.8}),
        "abstention": fit_classifier(y > 9, method="risk_control", constraints={"accepted_error": 0.3}),
        "multilabel": fit_classifier(np.c_[y > 9, y > 8], method="risk_control", constraints={"recall": 0.8}),
        "venn_abers": fit_classifier(grades, method="venn_abers"),
        "cross_venn_abers": fit_classifier(y > 9, method="venn_abers", cv=2),
        "ordinal": fit_classifier(grades, nonconformity="ordinal", confidence=0.8),
        "class_levels": fit_classifier(grades, coverage={0: 0.5, 1: 0.6, 2: 0.7}, mondrian=["class", "shop"]),
        "unseen_label": fit_classifier(np.r_[grades[:-1], 7], method="cv+", cv=2),
        "outliers": conformal_model(EllipticEnvelope(random_state=0), random_state=0).fit(X.select("a", "b")),
        "derived_leads": fit_model(Ridge(), X, y, method="pid", mondrian="shop", time="day", coverage=[0.5, 0.8]),
        "lead_column": fit_model(Ridge(), X, y, method="aci", horizon="lead", side="upper", target_range=(0, None)),
        "pairwise": fit_model(KernelRidge(kernel="precomputed"), np.outer(y[:40], y[:40]), y[:40]),
    }


def compute_outputs(name, model):
    """The columns of `predict_frame` for new rows, as one flat list."""
    frame, y = generate_rows()
    X = np.outer(y[ROW_COUNT:], y[:40]) if name == "pairwise" else frame[ROW_COUNT:]
    columns = [column.explode() if column.dtype.is_nested() else column for column in model.predict_frame(X)]
    return np.concatenate([column.cast(pl.Float64).to_numpy() for column in columns]).tolist()


def write_feature_bundle(directory):
    models = fit_models()
    save(models, directory / f"{BUNDLE_NAME}.conformalize")
    outputs = {name: compute_outputs(name, model) for name, model in models.items()}
    (directory / f"{BUNDLE_NAME}.json").write_text(json.dumps(outputs) + "\n")
