"""Fitted state is replaced in one step, so no interrupt or thread sees part of a change."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from conformalize import conformal_model
from tests.synthetic import make_regression_data

X, Y = make_regression_data(600)
X[:, 2] = np.arange(600) % 3


def interrupt_at_line(line_count, function):
    """Run the function with a KeyboardInterrupt at that line of the library. Returns whether it was interrupted."""

    def trace_line(frame, event, argument):
        nonlocal line_count
        if "conformalize" not in frame.f_globals.get("__name__", ""):
            return None
        line_count -= event == "line"
        if line_count < 0:
            raise KeyboardInterrupt
        return trace_line

    sys.settrace(trace_line)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize(("method", "operation"), [("pid", "update"), ("inductive", "calibrate"), ("inductive", "fit")])
def test_interrupt_at_any_line_leaves_old_or_new_state(method, operation):
    template = conformal_model(Ridge(), method, mondrian=2, random_state=0).fit(X[:400], Y[:400])
    serialized = pickle.dumps(template)
    old_bounds = template.predict_interval(X[:3])
    new_bounds = getattr(template, operation)(X[400:], 3 * Y[400:]).predict_interval(X[:3])
    assert not np.array_equal(old_bounds, new_bounds)
    for line_count in range(0, 100_000, 7):
        model = pickle.loads(serialized)
        if not interrupt_at_line(line_count, lambda model=model: getattr(model, operation)(X[400:], 3 * Y[400:])):
            break
        bounds = model.predict_interval(X[:3])
        assert np.array_equal(bounds, old_bounds) or np.array_equal(bounds, new_bounds)
    assert line_count > 50


def test_predict_during_calibrate_gives_old_or_new_bounds():
    model = conformal_model(Ridge(), mondrian=2, random_state=0).fit(X[:200], Y[:200])
    calibration_sets = [(X[200:400], Y[200:400]), (X[400:][::-1], 3 * Y[400:][::-1])]
    expected = {model.calibrate(*rows).predict_interval(X[:3]).tobytes() for rows in calibration_sets}

    def recalibrate_repeatedly():
        for index in range(100):
            model.calibrate(*calibration_sets[index % 2])

    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as executor:
            future, observed = executor.submit(recalibrate_repeatedly), set()
            while not future.done():
                observed.add(model.predict_interval(X[:3]).tobytes())
            future.result()
    finally:
        sys.setswitchinterval(switch_interval)
    assert observed == expected
