import numpy as np

from conformalize.models.fit_params import find_initial_model_param, take_params


def test_take_params_column_and_validation_arguments_are_not_sliced():
    values = [1, 2, 3]
    unsliced = dict.fromkeys(["feature_weights", "step__cat_features", "eval_sample_weight", "y_val"], values)
    selected = take_params(unsliced | {"step__sample_weight": values}, np.array([2, 0]), 3)
    assert selected == unsliced | {"step__sample_weight": [3, 1]}


def test_find_initial_model_param_pipeline_prefix_returns_full_name():
    assert find_initial_model_param({"init_model": None, "step__xgb_model": "model.json"}) == "step__xgb_model"
    assert find_initial_model_param({"init_model": None, "verbose": 1}) is None
