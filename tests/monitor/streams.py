"""Models and streams that the monitor's tests share."""

from functools import cache

import numpy as np
from sklearn.linear_model import LinearRegression

from conformalize import ExchangeabilityMonitor, conformal_model


def generate_rows(row_count, seed, shift=0.0, noise=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2)) + np.array([shift, 0])
    return X, X.sum(axis=1) + noise * rng.normal(size=row_count)


@cache
def fit_model(method="inductive", row_count=800):
    return conformal_model(LinearRegression(), method=method, random_state=0).fit(*generate_rows(row_count, 0))


def create_monitor(**params):
    defaults = {"model": fit_model(), "reference": generate_rows(800, 0)[0], "random_state": 0}
    return ExchangeabilityMonitor(**defaults | params)
