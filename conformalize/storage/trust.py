"""The types of other libraries that a file may name although `trusted` does not list them.

skops calls whatever it trusts, with arguments from the file, if the file asks for the right loader. So a name is
allowed for one loader only: a booster may be rebuilt from its state, but not constructed from a path. Nor is a package
trusted as a whole, since scikit-learn has functions that read pickles, and SciPy's distributions run `exec` on their
state.
"""

from collections.abc import Callable, Collection
from importlib import import_module

from sklearn import metrics

from conformalize.storage.skops_schema import SchemaNode, get_type_name, iter_nodes

type TrustedItem = str | type | Callable[..., object]
type Trusted = TrustedItem | Collection[TrustedItem] | None


def is_library_name(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "conformalize"


def _qualify_names(module: str, names: str) -> set[str]:
    return {f"{module}.{name}" for name in names.split()}


_ALLOWED_NAMES_BY_LOADER = {
    "ObjectNode": {
        *_qualify_names("lightgbm.sklearn", "LGBMModel LGBMRegressor LGBMClassifier LGBMRanker"),
        *_qualify_names(
            "xgboost.sklearn", "XGBModel XGBRegressor XGBClassifier XGBRanker XGBRFRegressor XGBRFClassifier"
        ),
        *_qualify_names("sklearn.calibration", "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling"),
        *_qualify_names("sklearn.metrics._scorer", "_Scorer _CurveScorer _PassthroughScorer _MultimetricScorer"),
        *_qualify_names(
            "sklearn.model_selection._search_successive_halving", "HalvingGridSearchCV HalvingRandomSearchCV"
        ),
        *_qualify_names("sklearn.neural_network._stochastic_optimizers", "AdamOptimizer SGDOptimizer"),
        *_qualify_names("sklearn.utils._metadata_requests", "MetadataRequest MethodMetadataRequest"),
        *_qualify_names("sklearn.impute._iterative", "IterativeImputer"),
        "lightgbm.basic.Booster",
        "xgboost.core.Booster",
        *_qualify_names("xgboost.callback", "EarlyStopping EvaluationMonitor"),
        *_qualify_names("scipy.interpolate._bsplines", "BSpline _BSpline"),
        "sklearn.cluster._bisect_k_means._BisectingTree",
        "sklearn.compose._column_transformer.make_column_selector",
        "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
        "sklearn.gaussian_process._gpc._BinaryGaussianProcessClassifierLaplace",
        "sklearn.multiclass._ConstantPredictor",
        "sklearn.neighbors._ball_tree.BallTree",
        "sklearn.neighbors._kd_tree.KDTree",
    },
    "FunctionNode": {
        *_qualify_names("numpy", "mean median min max sum ravel"),
        *_qualify_names("sklearn.cluster._kmeans", "_kmeans_single_lloyd _kmeans_single_elkan"),
        *_qualify_names("sklearn.feature_selection._univariate_selection", "chi2 f_classif f_regression r_regression"),
        *_qualify_names("sklearn.feature_selection._mutual_info", "mutual_info_classif mutual_info_regression"),
        "scipy._lib.array_api_compat.numpy._aliases.asarray",
        "sklearn.utils.validation.check_array",
        "xgboost.collective.communicator_print",
        *(
            f"{getattr(metrics, name).__module__}.{name}"
            for name in metrics.__all__
            if name.endswith(("_score", "_error", "_loss", "_deviance", "_corrcoef"))
        ),
    },
    "TypeNode": {
        "collections.OrderedDict",
        "builtins.object",
        *_qualify_names("numpy", "number integer floating asarray"),
    },
    "ConstructorFromReduceNode": {
        *_qualify_names("datetime", "date datetime time timedelta timezone"),
        "decimal.Decimal",
        "zoneinfo.ZoneInfo",
    },
    "SparseMatrixNode": {
        f"scipy.sparse._{layout}.{layout}_{kind}" for layout in ("csr", "csc", "coo") for kind in ("matrix", "array")
    },
    "DictNode": {"sklearn.utils._bunch.Bunch", "collections.OrderedDict"},
    "DTypeNode": {"numpy.dtype"},
    "PartialNode": {"functools.partial"},
    "TreeNode": {"sklearn.tree._tree.Tree"},
    "TupleNode": {"sklearn.impute._iterative._ImputerTriplet"},
}
# Every class that these modules define only holds numbers.
_DATA_ONLY_MODULES = (
    "sklearn._loss.loss",
    "sklearn.gaussian_process.kernels",
    "sklearn.metrics._dist_metrics",
    "sklearn.model_selection._split",
)


def _is_allowed(loader: str, name: str) -> bool:
    module, _, class_name = name.rpartition(".")
    if loader == "ObjectNode" and module in _DATA_ONLY_MODULES:
        return getattr(getattr(import_module(module), class_name, None), "__module__", None) == module
    return name in _ALLOWED_NAMES_BY_LOADER.get(loader, ())


def find_allowed_names(schema: SchemaNode) -> set[str]:
    """Return the names that a skops file uses only with a loader for which they are allowed."""
    uses = {(node["__loader__"], get_type_name(node)) for node in iter_nodes(schema)}
    return {name for _, name in uses} - {name for loader, name in uses if not _is_allowed(loader, name)}


def parse_trusted_names(trusted: Trusted) -> set[str]:
    if trusted is None:
        return set()
    names = set()
    for item in trusted if isinstance(trusted, list | tuple | set | frozenset) else [trusted]:
        if isinstance(item, str):
            names.add(item)
        elif hasattr(item, "__name__"):
            names.add(f"{item.__module__}.{item.__name__}")
        else:
            raise TypeError(
                f"trusted must list types, functions or their full names, got {item!r}. "
                "untrusted_types(path) returns the names."
            )
    return names
