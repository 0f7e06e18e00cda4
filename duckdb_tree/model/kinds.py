"""The kinds of model that a node table can hold, and what their consumers must know about each."""

from typing import NamedTuple

from duckdb_tree.model.output import LeafMean, Output
from duckdb_tree.model.raw_scores import AnomalyScores, RawScores


class KindSpec(NamedTuple):
    output_class: type[Output] = LeafMean  # parses the info; naive Bayes leaves are in columns of their own
    tree_name: str = "Tree"
    tree_count_path: tuple[str, ...] = ()  # the keys under which the info of an ensemble has its tree count
    has_info_at_every_root: bool = False
    allows_groups: bool = False
    allows_multiway_splits: bool = False
    has_naive_bayes_columns: bool = False
    has_learner_state: bool = False
    has_lookups: bool = False  # unless it is imported
    splits_for_naive_bayes: bool = False  # its splits serve naive Bayes leaves, and its impurity is in bits
    has_chance_splits: bool = False  # it grows without a test of significance, so some splits fit noise
    is_bootstrapped: bool = False
    # Shapley values combine a row's value in one column with other rows' in the next. In an isolation forest that makes
    # impossible rows, and so blames two dependent columns even where the row's own values agree.
    default_explanation_method: str = "shap"


KINDS = {
    "tree": KindSpec(allows_groups=True, has_chance_splits=True),
    "forest": KindSpec(
        tree_count_path=("options", "trees"),
        has_info_at_every_root=True,
        allows_groups=True,
        has_chance_splits=True,
        is_bootstrapped=True,
    ),
    "boosted": KindSpec(RawScores, tree_count_path=("tree_count",), allows_groups=True, has_lookups=True),
    "isolation_forest": KindSpec(
        AnomalyScores, tree_count_path=("tree_count",), allows_groups=True, default_explanation_method="path"
    ),
    "nbtree": KindSpec(
        tree_name="NBTree", allows_multiway_splits=True, has_naive_bayes_columns=True, splits_for_naive_bayes=True
    ),
    "stream": KindSpec(has_naive_bayes_columns=True, has_learner_state=True),
}
