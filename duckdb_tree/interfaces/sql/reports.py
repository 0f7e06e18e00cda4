"""The registry of reports: the table functions that take a model. It imports a report's module only on demand.

A report's macro, result type and fetch UDF follow from its entry.
"""

import enum
import pkgutil
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import pyarrow as pa

from duckdb_tree.errors import InternalFunctionError
from duckdb_tree.evaluation.schemas import CONFUSION_SCHEMA, DRIFT_SCHEMA, EVALUATION_SCHEMA, THRESHOLD_SCHEMA
from duckdb_tree.inspection.schemas import IMPORTANCE_SCHEMA, PARTIAL_DEPENDENCE_SCHEMA, RULES_SCHEMA
from duckdb_tree.model.node_table.schema import FULL_NODE_SCHEMA, NODE_SCHEMA


class Parameter(NamedTuple):
    """An optional parameter of a report's macro, and a keyword argument of its factory."""

    name: str
    default: str = "NULL"  # as SQL
    sql_type: str | None = None  # to which the macro casts the argument
    needs_rows: bool = False  # if the argument is a column's name, the Task needs whole rows instead of their leaves


class ParameterColumn(NamedTuple):
    """A column of the result that depends on an argument."""

    name: str
    parameter_name: str


class GroupLabel(enum.Enum):
    """What `label` means for a model with groups, some of which may lack that class."""

    SELECTS_GROUPS = enum.auto()  # those groups have no result
    REQUIRED = enum.auto()  # the same, and the default is one label for all groups
    OPTIONAL = enum.auto()  # the same default, but those groups are reported without `label` and `threshold`


class ReportSpec(NamedTuple):
    """With groups, a report runs once for each, on its model and its rows, and its result starts with `group_key`."""

    name: str  # of the SQL function; entries with one name are overloads, and have one schema
    # "module:callable", relative to the package. It takes the Model and the `parameters`. It returns a Task if the
    # report `takes_source`, and otherwise the result, a table with the columns of `schema`.
    factory_path: str
    schema: pa.Schema
    parameters: tuple[Parameter, ...] = ()
    takes_source: bool = True
    takes_context: bool = False  # the factory also takes `context`, an ExecutionContext
    prediction_columns: tuple[str, ...] = ()  # text that the macro casts to the type of the model's predictions
    optional_column: ParameterColumn | None = None  # it is omitted if the argument is NULL
    source_column: ParameterColumn | None = None  # text that the macro casts to the type of the argument's column
    group_label: GroupLabel = GroupLabel.SELECTS_GROUPS
    takes_leaves: bool = False  # its Task is a LeafEvaluator, so one traversal can serve all groups
    # Its Task returns a Model. The result is a node table with the columns of `model`, and so has every group.
    returns_model: bool = False
    # A factory that takes the ModelSet instead. Its Task gets all rows, and its result comes first, under the key NULL.
    key_factory_path: str | None = None

    @property
    def fetch_udf_name(self) -> str:
        return f"__tree_fetch_{self.name}"


_LABEL = Parameter("label", sql_type="VARCHAR")
_THRESHOLD = Parameter("threshold")
_WEIGHT = Parameter("weight")
_COSTS = [Parameter(name, "1", needs_rows=True) for name in ("false_positive_cost", "false_negative_cost")]

REPORTS = (
    ReportSpec(
        "tree_evaluate",
        "evaluation.metrics_evaluator:create_metrics_evaluator",
        EVALUATION_SCHEMA,
        (_LABEL, _THRESHOLD, _WEIGHT, Parameter("segment_by", sql_type="VARCHAR", needs_rows=True)),
        optional_column=ParameterColumn("segment", "segment_by"),
        source_column=ParameterColumn("segment", "segment_by"),
        group_label=GroupLabel.OPTIONAL,
        takes_leaves=True,
    ),
    ReportSpec(
        "tree_confusion",
        "evaluation.confusion:ConfusionEvaluator",
        CONFUSION_SCHEMA,
        (_WEIGHT, _LABEL, _THRESHOLD),
        prediction_columns=("actual", "predicted"),
        optional_column=ParameterColumn("weight", "weight"),  # a PIVOT would group by it
        group_label=GroupLabel.OPTIONAL,
        takes_leaves=True,
    ),
    ReportSpec(
        "tree_sweep_thresholds",
        "evaluation.threshold_sweep:ThresholdSweep",
        THRESHOLD_SCHEMA,
        (_LABEL, *_COSTS, _WEIGHT),
        group_label=GroupLabel.REQUIRED,
        takes_leaves=True,
    ),
    ReportSpec(
        "tree_detect_drift",
        "evaluation.drift:DriftDetector.from_model",
        DRIFT_SCHEMA,
        (Parameter("exclude"),),
        key_factory_path="evaluation.drift:DriftDetector.from_group_column",
    ),
    ReportSpec(
        "tree_rules",
        "inspection.rules:extract_rules",
        RULES_SCHEMA,
        (_LABEL, Parameter("tree_id")),
        takes_source=False,
        prediction_columns=("prediction",),
    ),
    ReportSpec(
        "tree_importance", "inspection.importance:compute_feature_importance", IMPORTANCE_SCHEMA, takes_source=False
    ),
    ReportSpec(
        "tree_importance",
        "inspection.permutation_importance:PermutationImportance",
        IMPORTANCE_SCHEMA,
        (_WEIGHT, Parameter("seed")),
        takes_context=True,
    ),
    ReportSpec(
        "tree_partial_dependence",
        "inspection.partial_dependence:PartialDependence",
        PARTIAL_DEPENDENCE_SCHEMA,
        (Parameter("feature", sql_type="VARCHAR"), _LABEL),
        takes_context=True,
        source_column=ParameterColumn("value", "feature"),
        group_label=GroupLabel.REQUIRED,
    ),
    ReportSpec(
        "tree_calibrate",
        "learners.calibration.source:SourceCalibrator",
        FULL_NODE_SCHEMA,
        (_WEIGHT,),
        takes_context=True,
        returns_model=True,
    ),
    ReportSpec(
        "tree_prune",
        "interfaces.sql.report_tasks:create_pruned_node_table",
        NODE_SCHEMA,
        (Parameter("max_leaves"), Parameter("complexity")),
        takes_source=False,
        prediction_columns=("prediction",),
    ),
)


def find_report(name: str, argument_names: Collection[str]) -> ReportSpec:
    """Return the overload that has these parameters."""
    for spec in REPORTS:
        if spec.name == name and {parameter.name for parameter in spec.parameters} == set(argument_names):
            return spec
    raise InternalFunctionError


def load_factory(path: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(f"duckdb_tree.{path}")
