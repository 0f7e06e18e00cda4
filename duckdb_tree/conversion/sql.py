"""Export of a model as one SQL expression, which a database can evaluate without this package."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from duckdb_tree.conversion.calibration_sql import Bound, format_bound, format_calibrated_scores, parse_bound
from duckdb_tree.conversion.derived_sql import FeatureScopes
from duckdb_tree.conversion.dialect import Dialect
from duckdb_tree.conversion.duckdb_dialect import DuckDBDialect
from duckdb_tree.conversion.naive_bayes_sql import format_naive_bayes_scores
from duckdb_tree.conversion.postgres_dialect import PostgresDialect
from duckdb_tree.conversion.tree_lists_sql import TreeLists, needs_tree_lists
from duckdb_tree.data.literals import format_quoted_identifier
from duckdb_tree.errors import Argument, TreeError, suggest_name
from duckdb_tree.model.arguments import find_requested_class
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import ModelSet
from duckdb_tree.model.output import UNBOUNDED
from duckdb_tree.model.predicates import Region, create_predicate_formatters
from duckdb_tree.model.raw_scores import MAX_LOG_ODDS, RawScores
from duckdb_tree.runtime.jit import Array

_DIALECTS: dict[str, Dialect] = {"duckdb": DuckDBDialect(), "postgres": PostgresDialect()}
_INDENT = "  "

type _LeafFormatter = Callable[[int], str]  # from a leaf's node index to the SQL for its output


def export_sql(
    model: Model, label: str | None = None, dialect: Any = None, bound: Any = None, coverage: Any = None
) -> str:
    """Return SQL for the prediction, for the probability of the class `label`, or for a `bound` of the interval."""
    return _format_model(model, label, _find_dialect(dialect), parse_bound(bound, coverage, label))


def export_grouped_sql(
    model_set: ModelSet, label: str | None = None, dialect: Any = None, bound: Any = None, coverage: Any = None
) -> str:
    """As `export_sql`. The result is NULL for a row whose group has no model."""
    sql_dialect = _find_dialect(dialect)
    interval_bound = parse_bound(bound, coverage, label)
    label = model_set.find_own_label(label)

    def format_group(model: Model) -> str:
        if label is not None and label not in model.classes:
            return sql_dialect.format_double(0.0)
        return _format_model(model, label, sql_dialect, interval_bound)

    key_formatter = sql_dialect.predicate_formatter_class(
        model_set.key_column, strict=True, is_imported=False, missing_range=None
    )
    cases = []
    for key, sql in model_set.map_groups(format_group, range(len(model_set.keys))).items():
        region = Region(has_values=False) if key is None else Region(included=(key,), has_missing=False)
        cases.append(f"WHEN {key_formatter.format_region(region)} THEN {sql}\n")
    return f"CASE\n{''.join(cases)}END"


def _find_dialect(dialect: Any) -> Dialect:
    name = "duckdb" if dialect is None else str(dialect).lower()
    if name not in _DIALECTS:
        raise TreeError(t"there is no {Argument('dialect')} {dialect!r}", suggest_name(name, list(_DIALECTS)))
    return _DIALECTS[name]


def _format_model(model: Model, label: str | None, dialect: Dialect, bound: Bound | None = None) -> str:
    if bound:
        return format_bound(model, bound, dialect, lambda part: _format_model(part, None, dialect))
    class_index = 0 if model.is_regression and label is None else find_requested_class(model, label)
    features = list(model.features)
    scopes = FeatureScopes(features, dialect)
    for index in model.used_features.tolist():
        features[index] = scopes.bind_column(features[index])
    return scopes.enclose_body(_ModelFormatter(replace(model, features=features), dialect).format_output(class_index))


class _ModelFormatter:
    def __init__(self, model: Model, dialect: Dialect) -> None:
        self._model = model
        self._nodes = model.nodes
        self._dialect = dialect
        self._labels = [dialect.format_label(model.target, text) for text in model.classes]
        self._predicate_formatters = create_predicate_formatters(model, True, dialect.predicate_formatter_class)
        self._naive_bayes_scores = format_naive_bayes_scores(model, dialect, self._predicate_formatters)
        has_tree_lists = isinstance(dialect, DuckDBDialect) and needs_tree_lists(model)
        self._tree_lists = TreeLists(model) if has_tree_lists else None

    def format_output(self, class_index: int | None) -> str:
        """Return SQL for a class's probability, for the value if `class_index` is 0 in regression, or for the label."""
        if not (calibration := self._model.probability_calibration):
            return self._format_uncalibrated_output(class_index)
        probabilities = list(map(self._format_uncalibrated_output, range(len(self._labels))))
        scores = format_calibrated_scores(calibration, probabilities, self._dialect)
        if class_index is None:
            return self._dialect.format_best_label(scores, self._labels)
        return self._dialect.format_softmax(scores, class_index)

    def _format_uncalibrated_output(self, class_index: int | None) -> str:
        if isinstance(self._model.output, RawScores):
            return self._format_linked_scores(self._model.output, class_index)
        if class_index is not None:
            return self._format_value(class_index)
        return self._format_soft_vote() if self._model.tree_count > 1 else self._format_subtree(0, self._format_label)

    def _format_label(self, leaf: int) -> str:
        if scores := self._naive_bayes_scores.get(leaf):
            return self._dialect.format_best_label(scores, self._labels)
        return self._labels[self._nodes.predicted_class.item(leaf)]

    def _format_value(self, class_index: int) -> str:
        """Return SQL for one column of `Tree.outputs`, aggregated over the trees."""
        model = self._model
        dialect = self._dialect
        values = self._nodes.outputs[:, class_index]

        def format_leaf(leaf: int) -> str:
            if not (scores := self._naive_bayes_scores.get(leaf)):
                return dialect.format_double(values.item(leaf))
            fraction = self._nodes.uniform_fraction
            scale, offset = map(dialect.format_double, (1 - fraction, fraction / len(model.classes)))
            return f"{dialect.format_softmax(scores, class_index)} * {scale} + {offset}"

        if model.tree_count == 1:
            return self._format_subtree(0, format_leaf)
        if self._tree_lists:
            return f"({self._tree_lists.format_sum(self._nodes.roots, values)} / {model.tree_count})"
        return f"({dialect.format_sum(self._format_trees(self._nodes.roots, format_leaf))} / {model.tree_count})"

    def _format_linked_scores(self, output: RawScores, class_index: int | None) -> str:
        """The arithmetic is that of prediction/boosting.py."""
        link = output.link
        dialect = self._dialect
        scores = self._format_raw_scores(output.baseline)
        if output.bounds != UNBOUNDED:
            lower, upper = map(dialect.format_double, output.bounds)
            return f"least(greatest({scores[0]}, {lower}), {upper})"
        if link == "identity":
            return scores[0]
        if link == "log":
            return self._multiply_by_exposure(dialect.format_exp(scores[0]))
        if link == "log1p":
            return f"({dialect.format_exp(scores[0])} - 1)"
        if link == "logit":
            return self._format_logit_output(scores[0], class_index)
        if class_index is None:
            return dialect.format_best_label(dialect.format_array(scores), self._labels)
        return dialect.format_softmax(dialect.format_array(scores), class_index, -MAX_LOG_ODDS)

    def _multiply_by_exposure(self, rate: str) -> str:
        """An expression cannot raise an error, so an invalid exposure gives NULL."""
        if not (column := self._model.exposure_column):
            return rate
        exposure = f"CAST({format_quoted_identifier(column.name)} AS DOUBLE PRECISION)"
        return f"CASE WHEN {exposure} > 0 AND {exposure} < 'Infinity' THEN {exposure} * {rate} END"

    def _format_raw_scores(self, baselines: tuple[float, ...]) -> list[str]:
        format_double = self._dialect.format_double
        scores = []
        for score_index, baseline in enumerate(baselines):
            roots = self._nodes.roots[self._model.tree_scores == score_index]
            if self._tree_lists:
                scores.append(self._tree_lists.format_sum(roots, self._nodes.value, baseline))
                continue
            trees = self._format_trees(roots, lambda leaf: format_double(self._nodes.value.item(leaf)))
            scores.append(self._dialect.format_sum([format_double(baseline), *trees]))
        return scores

    def _format_logit_output(self, score: str, class_index: int | None) -> str:
        """`score` is the log odds of a rate, or of the second class."""
        if class_index is None:
            return f"CASE WHEN {score} > 0 THEN {self._labels[1]} ELSE {self._labels[0]} END"
        limit = self._dialect.format_double(MAX_LOG_ODDS)
        log_odds = f"least(greatest({score}, -{limit}), {limit})"
        if self._model.is_regression or class_index == 1:
            return f"(1 / (1 + exp(-{log_odds})))"
        return f"(1 / (1 + exp({log_odds})))"

    def _format_soft_vote(self) -> str:
        """Each tree yields a row number in a matrix of the distinct probability vectors."""
        if self._tree_lists:
            sums = self._tree_lists.format_array_sum(self._nodes.roots, self._nodes.outputs)
            return self._dialect.format_best_label(sums, self._labels)
        number_by_vector: dict[tuple[float, ...], int] = {}

        def format_row_number(leaf: int) -> str:
            vector = tuple(self._nodes.outputs[leaf].tolist())
            return str(number_by_vector.setdefault(vector, len(number_by_vector) + 1))

        row_numbers = self._format_trees(self._nodes.roots, format_row_number)
        sums = self._dialect.format_row_sum(list(number_by_vector), row_numbers)
        return self._dialect.format_best_label(sums, self._labels)

    def _format_trees(self, roots: Array, format_leaf: _LeafFormatter) -> list[str]:
        """Return one line for each tree."""
        return [self._format_subtree(root, format_leaf, " ", "") for root in roots.tolist()]

    def _format_subtree(
        self, node: int, format_leaf: _LeafFormatter, separator: str = "\n", indent: str = _INDENT
    ) -> str:
        """The child with the most rows continues in the same CASE, so nesting is logarithmic in the row count."""
        branches = []
        inner_separator = separator + indent
        while children := self._nodes.get_children(node):
            *smaller_children, node = sorted(children, key=self._model.node_sizes.item)
            for child in smaller_children:
                branches.append((child, self._format_subtree(child, format_leaf, inner_separator, indent)))
        else_sql = format_leaf(node)
        while branches and branches[-1][1] == else_sql:
            branches.pop()
        if not branches:
            return else_sql
        cases = "".join(f"{inner_separator}WHEN {self._format_predicate(child)} THEN {sql}" for child, sql in branches)
        return f"CASE{cases}{inner_separator}ELSE {else_sql}{separator}END"

    def _format_predicate(self, node: int) -> str:
        feature = self._nodes.feature.item(self._nodes.parent.item(node))
        return self._predicate_formatters[feature].format_region(Region().intersect_branch(self._model, node))
