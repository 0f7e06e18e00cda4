"""Feature importance: the mean decrease in impurity from splits and, in an NBTree, from the naive Bayes leaves."""

import numpy as np
import pyarrow as pa

from duckdb_tree.inspection.naive_bayes_contributions import compute_mutual_information
from duckdb_tree.inspection.schemas import IMPORTANCE_SCHEMA
from duckdb_tree.inspection.source_sums import sum_by_source
from duckdb_tree.model.effective_sample import EffectiveSample
from duckdb_tree.model.model import Model
from duckdb_tree.model.tree import CATEGORICAL
from duckdb_tree.runtime.jit import Array

_CHANCE_MARGIN = 1.5  # in small nodes, the statistic of noise reaches 2 ln 2 for each degree of freedom
_DISCOUNT_EXPONENT = 4
_THRESHOLD_SAMPLE_SIZE = 50_000  # the splits from which each feature's number of thresholds is estimated


def compute_feature_importance(model: Model) -> pa.RecordBatch:
    """Return each source column's, in descending order. They sum to 1, with equal weight for each tree, or are 0."""
    nodes = model.nodes
    feature_count = len(model.features)
    decreases = nodes.weight * (nodes.impurity[nodes.parent] - nodes.impurity)  # those of roots go to the unused bin 0
    splits = nodes.child_count.nonzero()[0]
    splits = splits[nodes.depth[splits].argsort(kind="stable")]  # the summation order: level by level across trees
    gains = np.bincount(nodes.parent + 1, decreases, nodes.node_count + 1)[splits + 1].clip(0)

    tree_gains = np.bincount(nodes.tree_index[splits], gains)[nodes.tree_index[splits]]
    if model.kind_spec.has_chance_splits and model.training_info["options"].get("prune") not in ("mdl", "pessimistic"):
        gains = gains * _compute_chance_discounts(model, splits)  # those two methods have removed the chance splits
    total_gain = gains.sum()
    if not model.output.has_score_terms:  # later boosted trees matter less than earlier ones
        gains = gains / np.where(tree_gains > 0, tree_gains, 1)
    importances = np.bincount(nodes.feature[splits], gains, feature_count)
    if (leaves := model.naive_bayes) and model.kind_spec.splits_for_naive_bayes:
        table_weights = nodes.weight[leaves.nodes].repeat(leaves.table_counts)
        table_gains = compute_mutual_information(leaves, nodes.take_frequencies(leaves.nodes)) * table_weights
        importances = importances * total_gain + np.bincount(leaves.feature, table_gains, feature_count)
    importances = sum_by_source(importances, model.features, model.source_names)
    importances = importances / (importances.sum() or 1.0)

    order = np.argsort(-importances, kind="stable")
    names = pa.array(model.source_names, pa.string())
    return pa.record_batch([names.take(order), importances[order]], schema=IMPORTANCE_SCHEMA)


def _compute_chance_discounts(model: Model, splits: Array) -> Array:
    """Return a factor for each split: 1 if its χ² statistic exceeds what a search on noise reaches, else far less.

    Without it, the many small splits that fit noise outweigh the real ones, on the features with the most values.
    """
    nodes = model.nodes
    sample = EffectiveSample.from_tree(model.nodes)
    features = nodes.feature[splits]
    row_counts = nodes.row_count[splits]
    impurity = sample.entropy if nodes.class_count else nodes.impurity
    decreases = np.bincount(nodes.parent + 1, sample.weight * (impurity[nodes.parent] - impurity), nodes.node_count + 1)
    chi_squared = decreases[splits + 1].clip(0) * sample.rows_per_weight[splits]
    chi_squared *= 2 * np.log(2) if nodes.class_count else 1 / np.where(impurity[splits] > 0, impurity[splits], np.inf)
    if model.kind_spec.is_bootstrapped:
        chi_squared /= 2  # a bootstrap sample has twice the variance of independent rows

    thresholds = np.unique((features + 1j * np.nan_to_num(nodes.threshold[splits]))[:_THRESHOLD_SAMPLE_SIZE])
    threshold_counts = np.bincount(thresholds.real.astype(np.int64), minlength=len(model.features))[features]
    candidate_counts = len(model.features) * np.minimum(threshold_counts, row_counts).clip(1)
    category_counts = np.array([max(len(categories), 2) for categories in model.categories])[features]
    present_counts = (category_counts * -np.expm1(-row_counts / category_counts)).clip(2)  # expected in the node
    class_degrees = (np.diff(nodes.class_statistics.offsets)[splits] - 1).clip(1)
    degrees = class_degrees + np.where(nodes.split_kind[splits] == CATEGORICAL, present_counts - 2, 0)
    chance_level = _CHANCE_MARGIN * (degrees + 2 * np.log(candidate_counts))
    return np.minimum(chi_squared / chance_level, 1) ** _DISCOUNT_EXPONENT
