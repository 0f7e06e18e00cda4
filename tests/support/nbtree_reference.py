"""A naive NBTree implementation. It refits naive Bayes from scratch on the training rows of every resample."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import median_low

SMOOTHING = 0.1


@dataclass(frozen=True)
class Row:
    values: tuple  # str for a category, and None for a missing value
    label: str
    weight: int
    training_counts: tuple  # the row's multiplicity in each resample's training set; 0 where it is held out


def sum_class_weights(rows):
    class_weights = Counter()
    for row in rows:
        class_weights[row.label] += row.weight
    return class_weights


def count_classes(rows):
    return len({row.label for row in rows})


def sum_weights(rows):
    return sum(row.weight for row in rows)


def compute_entropy(rows):
    probabilities = [weight / sum_weights(rows) for weight in sum_class_weights(rows).values()]
    return -sum(probability * math.log(probability) for probability in probabilities)


def compute_gain(rows, children):
    child_entropy = sum(compute_entropy(child) * sum_weights(child) for child in children) / sum_weights(rows)
    return compute_entropy(rows) - child_entropy


def group_rows(rows, get_key):
    groups = defaultdict(list)
    for row in rows:
        groups[get_key(row)].append(row)
    return list(groups.values())


def find_first_maximum(items, compute_score):
    """Scores are rounded, so that floating-point error does not break ties."""
    return max(items, key=lambda item: round(compute_score(item), 11))


def is_categorical(rows, feature):
    return any(isinstance(row.values[feature], str) for row in rows)


def find_mdl_cuts(rows, feature):
    """Return the maximum value of each bin but the last (Fayyad and Irani, 1993)."""
    values = sorted({row.values[feature] for row in rows})
    if len(values) < 2:
        return []

    def split_rows(cut):
        return [row for row in rows if row.values[feature] <= cut], [row for row in rows if row.values[feature] > cut]

    cut = find_first_maximum(values[:-1], lambda cut: compute_gain(rows, split_rows(cut)))
    left, right = split_rows(cut)
    node_cost, *child_costs = (count_classes(subset) * compute_entropy(subset) for subset in (rows, left, right))
    cost = math.log(len(values) - 1) + math.log(3 ** count_classes(rows) - 2) - node_cost + sum(child_costs)
    if compute_gain(rows, (left, right)) * len(rows) <= cost:
        return []
    return [*find_mdl_cuts(left, feature), cut, *find_mdl_cuts(right, feature)]


def find_quartile_cuts(rows, feature):
    values = sorted(row.values[feature] for row in rows)
    midranks = {value: (bisect_left(values, value) + bisect_right(values, value)) / 2 for value in values}
    return list({4 * midrank // len(values): value for value, midrank in midranks.items()}.values())[:-1]


def discretize_features(rows, use_quartiles=False):
    """Return a mapping from id(row) to its bin or category, for each feature that has more than one."""
    encodings = []
    for feature in range(len(rows[0].values)):
        non_missing_rows = [row for row in rows if row.values[feature] is not None]
        entry_by_row = {id(row): row.values[feature] for row in non_missing_rows}
        if not is_categorical(rows, feature):
            cuts = find_mdl_cuts(non_missing_rows, feature)
            if use_quartiles and not cuts and len(non_missing_rows) >= 200:
                cuts = find_quartile_cuts(non_missing_rows, feature)
            entry_by_row = {row_id: sum(value > cut for cut in cuts) for row_id, value in entry_by_row.items()}
        if len(set(entry_by_row.values())) > 1:
            encodings.append(entry_by_row)
    return encodings


def compute_fixed_point_log(value):
    """Return log2(value) in units of 1/2048, from the 11 leading bits of `value`, as the utility estimate does."""
    mantissa, exponent = math.frexp(value)
    return 2048 * (exponent - 1) + round(2048 * math.log2(math.floor(2048 * mantissa) / 1024))


def sum_held_out_errors(rows, encodings, class_scales):
    error_weight = 0
    for resample in range(len(rows[0].training_counts)):
        training_rows = [row for row in rows for _ in range(row.training_counts[resample])]
        priors = sum_class_weights(training_rows)
        tables = [defaultdict(Counter) for _ in encodings]
        for entry_by_row, table in zip(encodings, tables, strict=True):
            for row in training_rows:
                if id(row) in entry_by_row:
                    table[entry_by_row[id(row)]][row.label] += row.weight
        for row in (row for row in rows if not row.training_counts[resample]):
            scores = {label: compute_fixed_point_log(priors[label]) for label in sorted(priors)}
            for entry_by_row, table in zip(encodings, tables, strict=True):
                if entry_by_row.get(id(row)) not in table:
                    continue
                for label in scores:
                    weight = table[entry_by_row[id(row)]][label]
                    total = sum(entry[label] for entry in table.values())
                    scores[label] += compute_fixed_point_log(weight * class_scales[label] + SMOOTHING)
                    scores[label] -= compute_fixed_point_log(total * class_scales[label] + SMOOTHING * len(table))
            if max(scores, key=scores.get, default=None) != row.label:
                error_weight += row.weight
    return error_weight


def propose_split(rows, feature):
    """Return the penalized gain and the children of a feature's candidate split."""
    if is_categorical(rows, feature):
        children = group_rows(rows, lambda row: row.values[feature])
        penalty = (len(children) - 2) * (count_classes(rows) - 1) / 2 / len(rows)
        return compute_gain(rows, children) - penalty, children
    values = sorted(row.values[feature] for row in rows if row.values[feature] is not None)
    thresholds = sorted(set(values))
    gain, children = find_best_threshold(rows, feature, thresholds)
    if len(thresholds) > 2 and gain * len(rows) <= math.log(len(thresholds)) + count_classes(rows):
        return find_best_threshold(rows, feature, [min(median_low(values), thresholds[-2])])
    return gain, children


def find_best_threshold(rows, feature, thresholds):
    def split_rows(threshold, missing_goes_left):
        return group_rows(rows, lambda row: missing_goes_left if (x := row.values[feature]) is None else x <= threshold)

    splits = [split_rows(threshold, goes_left) for threshold in thresholds for goes_left in (False, True)]
    splits = [children for children in splits if len(children) > 1] or [[rows]]
    children = find_first_maximum(splits, lambda children: compute_gain(rows, children))
    return compute_gain(rows, children), children


def grow_tree(rows, class_scales, min_error_cut, min_split_rows, tests_per_row):
    """Return each leaf's rows, and the subtree's adjusted error reduction."""
    if len(rows) < min_split_rows or count_classes(rows) == 1:
        return [rows], 0
    encodings = discretize_features(rows, use_quartiles=True)
    leaf_error = sum_held_out_errors(rows, encodings, class_scales)
    candidates = [
        (sum(sum_held_out_errors(child, encodings, class_scales) for child in split), -round(gain, 11), feature, split)
        for feature in range(len(rows[0].values))
        for gain, split in [propose_split(rows, feature)]
        if len(split) > 1
    ]
    split_error, *_, children = min(candidates, default=(leaf_error, None))
    if leaf_error - split_error <= min_error_cut * leaf_error:
        return [rows], 0
    subtrees = [grow_tree(child, class_scales, min_error_cut, min_split_rows, tests_per_row) for child in children]
    weight_per_error = sum_weights(rows) / len(rows) * tests_per_row
    reduction = (leaf_error - split_error) / weight_per_error - math.sqrt(split_error / weight_per_error)
    reduction += sum(subtree_reduction for _, subtree_reduction in subtrees)
    return ([leaf for leaves, _ in subtrees for leaf in leaves], reduction) if reduction > 0 else ([rows], 0)
