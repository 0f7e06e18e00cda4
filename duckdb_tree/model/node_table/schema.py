"""The columns of a node table. docs/node-table.md describes them for users."""

import pyarrow as pa

FORMAT_VERSION = 3
DIRECTIONS_KEY = "monotone_directions"  # in the info of a tree or forest whose leaves were adjusted to be monotone

# For each split kind after LEAF: the operator of every child but the last, then that of the last child.
OPERATORS = ("<=", ">", "in", "not in", "is not null", "is null")

# `prediction` is text here. The SQL macros cast it to the target's type.
NODE_SCHEMA = pa.schema(
    {
        "tree_id": pa.int32(),
        "node_id": pa.int32(),
        "parent_id": pa.int32(),
        "depth": pa.int32(),
        "is_leaf": pa.bool_(),
        "condition": pa.string(),
        "feature": pa.string(),
        "operator": pa.string(),
        "threshold": pa.float64(),
        "categories": pa.list_(pa.string()),
        "takes_missing": pa.bool_(),
        "prediction": pa.string(),
        "row_count": pa.int64(),
        "weight": pa.float64(),
        "impurity": pa.float64(),
        "class_counts": pa.map_(pa.string(), pa.int64()),
        "class_weights": pa.map_(pa.string(), pa.float64()),
        "info": pa.string(),
        "value": pa.float64(),  # absent in format 1
    }
)

# Further columns of models with naive Bayes leaves. Both are NULL at every other node.
LIKELIHOOD_TABLE_TYPE = pa.struct(
    {
        "feature": pa.string(),
        "thresholds": pa.list_(pa.float64()),
        "categories": pa.list_(pa.string()),
        "log_likelihoods": pa.list_(pa.list_(pa.float64())),
    }
)
NAIVE_BAYES_SCHEMA = pa.schema({"log_priors": pa.list_(pa.float64()), "likelihoods": pa.list_(LIKELIHOOD_TABLE_TYPE)})

# The further column of trained boosted models. It is NULL except at the first root of a model with learned features.
LOOKUP_TYPE = pa.struct(
    {
        "transform": pa.int32(),  # an index into the info's `transforms`
        "inputs": pa.list_(pa.string()),
        "keys": pa.list_(pa.string()),
        "second_keys": pa.list_(pa.string()),  # NULL except for a pair of keys
        "row_counts": pa.list_(pa.int64()),
        "scores": pa.list_(pa.list_(pa.float64())),  # a list for each of the transform's `score_labels`
    }
)
LOOKUPS_FIELD = pa.field("lookups", pa.list_(LOOKUP_TYPE))

# Further columns of stream trees. The first is NULL at leaves, and the others at internal nodes.
STREAM_STATE_SCHEMA = pa.schema(
    {
        "saw_missing": pa.bool_(),
        "seen_classes": pa.list_(pa.int32()),
        "bin_features": pa.list_(pa.int32()),
        "bin_least": pa.list_(pa.float64()),
        "bin_greatest": pa.list_(pa.float64()),
        "bin_counts": pa.list_(pa.int64()),
        "bayes_features": pa.list_(pa.int32()),
        "bayes_lead": pa.int64(),
        "bayes_losses": pa.list_(pa.int64()),  # absent in format 1, as is the next
        "rank_sums": pa.list_(pa.float64()),
    }
)

FULL_NODE_SCHEMA = pa.schema([*NODE_SCHEMA, LOOKUPS_FIELD, *NAIVE_BAYES_SCHEMA, *STREAM_STATE_SCHEMA])
