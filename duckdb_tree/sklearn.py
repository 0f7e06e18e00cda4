"""scikit-learn estimators, whose parameters are the options of the SQL functions. Requires the extra `sklearn`."""

from duckdb_tree.interfaces.estimators.base import NodeTableClassifier, NodeTableRegressor
from duckdb_tree.interfaces.estimators.outliers import NodeTableOutlierDetector
from duckdb_tree.interfaces.estimators.parameters import generate_parameters

__all__ = [
    "BoostedTreesClassifier",
    "BoostedTreesRegressor",
    "ForestClassifier",
    "ForestRegressor",
    "IsolationForest",
    "TreeClassifier",
    "TreeRegressor",
]


@generate_parameters("tree")
class TreeClassifier(NodeTableClassifier):
    """A classification tree, trained by `train_tree`."""


@generate_parameters("tree")
class TreeRegressor(NodeTableRegressor):
    """A regression tree, trained by `train_tree`."""


@generate_parameters("forest")
class ForestClassifier(NodeTableClassifier):
    """A random forest for classification, trained by `train_forest`."""


@generate_parameters("forest")
class ForestRegressor(NodeTableRegressor):
    """A random forest for regression, trained by `train_forest`."""


@generate_parameters("boosted")
class BoostedTreesClassifier(NodeTableClassifier):
    """Gradient-boosted trees for classification, trained by `train_boosted_trees`."""


@generate_parameters("boosted")
class BoostedTreesRegressor(NodeTableRegressor):
    """Gradient-boosted trees for regression, trained by `train_boosted_trees`."""


@generate_parameters(
    "isolation_forest",
    contamination="The fraction of the training rows that predict calls outliers, up to 0.5, or 'auto' for those with "
    "an anomaly score above 0.6. Default: 'auto'.",
)
class IsolationForest(NodeTableOutlierDetector):
    """An anomaly detector, trained by `train_isolation_forest`."""
