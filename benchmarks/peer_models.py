"""One two-class ensemble of this package, rewritten as a model of XGBoost, LightGBM and ONNX Runtime.

Each `load_*` function takes an Ensemble, and returns a function from a float32 matrix to one class's probabilities.
"""

import json
from dataclasses import dataclass

import numpy as np

from benchmarks.harness import THREAD_COUNT
from duckdb_tree.model.tree import LEAF, THRESHOLD

MAX_FLOAT = np.finfo(np.float32).max


@dataclass(frozen=True)
class PeerTree:
    """The arrays are by node. A split's children are `left` and `left + 1`."""

    is_leaf: np.ndarray
    left: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray  # float32: a value that is at most this goes left
    missing_goes_left: np.ndarray
    is_left_code: dict  # for each categorical split, a bool array by category code
    value: np.ndarray


@dataclass(frozen=True)
class Ensemble:
    """The sum of the leaves' values is the log odds if `is_boosted`, and otherwise the probability."""

    trees: list
    is_categorical: list  # by feature
    is_boosted: bool

    @classmethod
    def from_model(cls, model, categories_by_name):
        """A category's code is its index in `categories_by_name`, where None stands for missing values."""
        trees = []
        nodes = model.nodes
        values = nodes.value.copy() if model.output.has_score_terms else nodes.outputs[:, 1] / model.tree_count
        values[nodes.tree_index == 0] += model.output.baseline[0] if model.output.has_score_terms else 0
        for root, tree in zip(nodes.roots, nodes.split_trees(), strict=True):
            is_leaf = tree.split_kind == LEAF
            missing_goes_left = tree.takes_missing[tree.first_child]
            is_left_code = {}
            for node in (~is_leaf).nonzero()[0].tolist():
                if categories := categories_by_name.get(model.features[tree.feature[node]].name):
                    child = tree.first_child[node]
                    listed = set(model.get_categories(root + child) if tree.categories[child].is_valid else categories)
                    is_left = [missing_goes_left[node] if text is None else text in listed for text in categories]
                    is_left_code[node] = np.array(is_left)
            threshold = np.where(tree.split_kind == THRESHOLD, tree.threshold, MAX_FLOAT / 2).astype(np.float32)
            arrays = is_leaf, tree.first_child, tree.feature.clip(0), threshold, missing_goes_left
            trees.append(PeerTree(*arrays, is_left_code, values[root : root + tree.node_count]))
        return cls(trees, [feature.is_categorical for feature in model.features], model.output.has_score_terms)


def format_xgboost_tree(tree, tree_id, feature_count):
    node_count = len(tree.value)
    right_codes = [(~mask).nonzero()[0].tolist() for mask in tree.is_left_code.values()]
    sizes = list(map(len, right_codes))
    return {
        "id": tree_id,
        "tree_param": {"num_nodes": str(node_count), "num_feature": str(feature_count), "size_leaf_vector": "1"},
        "left_children": np.where(tree.is_leaf, -1, tree.left).tolist(),
        "right_children": np.where(tree.is_leaf, -1, tree.left + 1).tolist(),
        "parents": [2**31 - 1, *(~tree.is_leaf).nonzero()[0].repeat(2).tolist()],
        "split_indices": tree.feature.tolist(),
        "split_conditions": np.where(tree.is_leaf, tree.value, np.nextafter(tree.threshold, np.inf)).tolist(),
        "default_left": tree.missing_goes_left.astype(int).tolist(),
        "split_type": [int(node in tree.is_left_code) for node in range(node_count)],
        "categories_nodes": list(tree.is_left_code),
        "categories_sizes": sizes,
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories": [code for codes in right_codes for code in codes],
        **dict.fromkeys(("base_weights", "loss_changes", "sum_hessian"), [1.0] * node_count),
    }


def load_xgboost(ensemble):
    import xgboost

    feature_count = len(ensemble.is_categorical)
    tree_count = len(ensemble.trees)
    model = {
        "gbtree_model_param": {"num_trees": str(tree_count), "num_parallel_tree": "1"},
        "tree_info": [0] * tree_count,
        "trees": [format_xgboost_tree(tree, index, feature_count) for index, tree in enumerate(ensemble.trees)],
    }
    objective, base_score = ("binary:logistic", "0.5") if ensemble.is_boosted else ("reg:squarederror", "0")
    learner = {
        "attributes": {},
        "learner_model_param": {"base_score": base_score, "num_class": "0", "num_feature": str(feature_count)},
        "objective": {"name": objective, "reg_loss_param": {"scale_pos_weight": "1"}},
        "gradient_booster": {"name": "gbtree", "model": model},
    }
    content = bytearray(json.dumps({"version": [3, 0, 0], "learner": learner}).encode())
    return xgboost.Booster({"nthread": THREAD_COUNT}, model_file=content).inplace_predict


def format_lightgbm_tree(tree, tree_id):
    splits = (~tree.is_leaf).nonzero()[0]
    is_leaf = tree.is_leaf
    references = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
    is_categorical = np.isin(splits, list(tree.is_left_code))
    masks = (np.append(mask, np.zeros(-len(mask) % 32, bool)) for mask in tree.is_left_code.values())
    bitsets = [np.packbits(mask, bitorder="little").view("<u4").tolist() for mask in masks]
    fields = {
        "Tree": [tree_id],
        "num_leaves": [is_leaf.sum()],
        "num_cat": [len(bitsets)],
        "split_feature": tree.feature[splits],
        "threshold": np.where(is_categorical, is_categorical.cumsum() - 1, tree.threshold[splits]),
        "decision_type": np.where(is_categorical, 1, 8 + 2 * tree.missing_goes_left[splits]),
        "left_child": references[tree.left[splits]],
        "right_child": references[tree.left[splits] + 1],
        "leaf_value": tree.value[is_leaf],
        "cat_boundaries": np.cumsum([0, *map(len, bitsets)]),
        "cat_threshold": [word for bitset in bitsets for word in bitset],
    }
    return "".join(f"{name}={' '.join(map(str, values))}\n" for name, values in fields.items())


def load_lightgbm(ensemble):
    import lightgbm

    feature_count = len(ensemble.is_categorical)
    header = {
        "num_class": 1,
        "label_index": 0,
        "max_feature_idx": feature_count - 1,
        "objective": "binary sigmoid:1" if ensemble.is_boosted else "regression",
        "feature_names": " ".join(f"f{index}" for index in range(feature_count)),
        "feature_infos": " ".join(["none"] * feature_count),
    }
    lines = ["tree", *(f"{name}={value}" for name, value in header.items()), ""]
    lines += [format_lightgbm_tree(tree, index) for index, tree in enumerate(ensemble.trees)]
    booster = lightgbm.Booster(model_str="\n".join([*lines, "end of trees", "", "pandas_categorical:null", ""]))
    return lambda matrix: booster.predict(matrix, num_threads=THREAD_COUNT)


def load_onnx_runtime(ensemble):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    # The operator's node modes.
    less_or_equal = 0
    member = 6
    roots = []
    splits = []
    leaf_values = []
    members = []
    for tree in ensemble.trees:
        leaf_ids = len(leaf_values) + tree.is_leaf.cumsum()
        split_ids = len(splits) + (~tree.is_leaf).cumsum()
        branches = np.stack([np.where(tree.is_leaf, leaf_ids, split_ids) - 1, tree.is_leaf], axis=1).tolist()
        roots.append(len(splits))
        leaf_values += tree.value[tree.is_leaf].tolist()
        for node in (~tree.is_leaf).nonzero()[0].tolist():
            mode = less_or_equal
            true_branch, false_branch = branches[tree.left[node] : tree.left[node] + 2]
            if (mask := tree.is_left_code.get(node)) is not None:
                if mask.mean() > 0.5:  # a shorter list is faster
                    mask = ~mask
                    true_branch, false_branch = false_branch, true_branch
                mode = member
                members += [*mask.nonzero()[0].tolist(), np.nan]
            condition = mode, tree.threshold[node], tree.feature.item(node), int(tree.missing_goes_left[node])
            splits.append((*condition, *true_branch, *false_branch))
    modes, thresholds, *columns = zip(*splits, strict=True)
    names = "featureids", "missing_value_tracks_true", "truenodeids", "trueleafs", "falsenodeids", "falseleafs"
    tensors = {"nodes_modes": np.uint8(modes), "nodes_splits": np.float32(thresholds)}
    tensors |= {"leaf_weights": np.float32(leaf_values)} | (
        {"membership_values": np.float32(members)} if members else {}
    )
    attributes = {f"nodes_{name}": column for name, column in zip(names, columns, strict=True)}
    attributes |= {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    attributes |= {"tree_roots": roots, "n_targets": 1, "leaf_targetids": [0] * len(leaf_values)}
    operators = [
        helper.make_node("TreeEnsemble", ["rows"], ["sums"], domain="ai.onnx.ml", **attributes),
        helper.make_node("Sigmoid" if ensemble.is_boosted else "Identity", ["sums"], ["probabilities"]),
    ]
    rows = helper.make_tensor_value_info("rows", TensorProto.FLOAT, [None, len(ensemble.is_categorical)])
    probabilities = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, [None, 1])
    graph = helper.make_graph(operators, "ensemble", [rows], [probabilities])
    operator_sets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    model = helper.make_model(graph, opset_imports=operator_sets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda matrix: session.run(None, {"rows": matrix})[0].ravel()
