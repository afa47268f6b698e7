"""Which arguments of `fit` reach the wrapped model."""

from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import process_routing

from conformalize.data.containers import as_array
from conformalize.data.types import Estimator, FitParams
from conformalize.models.fit_params import get_weight_parameter_name
from conformalize.models.inspection import has_tags, is_frozen, is_search
from conformalize.resampling.splitters import accepts_groups


def route_fit_params(router: BaseEstimator, estimator: Estimator, fit_params: FitParams) -> FitParams:
    params = {name: value for name, value in fit_params.items() if name != "groups" and value is not None}
    if is_frozen(estimator):
        if params:
            raise ValueError(f"A frozen model is not fitted again, so it cannot use {', '.join(params)}.")
        return {}
    if get_config()["enable_metadata_routing"] and has_tags(estimator):
        return dict(process_routing(router, "fit", **fit_params)["estimator"]["fit"]) if fit_params else {}
    if "sample_weight" in params:
        params[get_weight_parameter_name(estimator)] = params.pop("sample_weight")
    if fit_params.get("groups") is not None and is_search(estimator) and accepts_groups(vars(estimator)["cv"]):
        params["groups"] = as_array(fit_params["groups"])
    return params
