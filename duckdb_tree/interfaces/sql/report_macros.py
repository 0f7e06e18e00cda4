"""The SQL macro of each report. They call the macros of udfs/jobs.sql."""

from collections import defaultdict
from collections.abc import Iterable

from duckdb_tree.interfaces.sql.reports import Parameter, ReportSpec


def format_report_macros(specs: Iterable[ReportSpec]) -> str:
    overloads_by_name = defaultdict(list)
    for spec in specs:
        overloads_by_name[spec.name].append(f"({_format_signature(spec)}) AS TABLE ({_format_query(spec)})")
    return "\n".join(
        f"CREATE OR REPLACE TEMP MACRO {name}{', '.join(overloads)};" for name, overloads in overloads_by_name.items()
    )


def _format_signature(spec: ReportSpec) -> str:
    tables = ["model", "source"] if spec.takes_source else ["model"]
    return ", ".join([*tables, *(f"{parameter.name} := {parameter.default}" for parameter in spec.parameters)])


def _format_query(spec: ReportSpec) -> str:
    """The job's rows have a column `group_key` if the model has one, which the EXCLUDE clauses keep."""
    if spec.returns_model:
        return _format_model_query(spec)
    query = f"""SELECT * EXCLUDE (__tree_result, __tree_null_row), __tree_result.* {_format_casts(spec)}
        FROM (
            SELECT * EXCLUDE (__tree_job_id, __tree_row_index),
                system.main.{spec.fetch_udf_name}(__tree_job_id, __tree_row_index) AS __tree_result
            FROM {_format_job(spec)}
        )"""
    if (column := spec.optional_column) is None:
        return query
    other_names = [name for name in ("group_key", *spec.schema.names) if name != column.name]
    pattern = f"CASE WHEN {column.parameter_name} IS NULL THEN '(?i)^({'|'.join(other_names)})$' ELSE '.' END"
    return f"SELECT COLUMNS({pattern}) FROM ({query})"


def _format_model_query(spec: ReportSpec) -> str:
    """The cast converts `prediction`, and drops the columns that the model lacks, except `value` in format 1."""
    return f"""SELECT * EXCLUDE (__tree_result, __tree_null_row), __tree_result.*
        FROM (
            SELECT * EXCLUDE (__tree_job_id, __tree_row_index), cast_to_type(
                system.main.{spec.fetch_udf_name}(__tree_job_id, __tree_row_index),
                (
                    SELECT struct_pack(*COLUMNS('(?i)^({"|".join(spec.schema.names)})$'))
                    FROM (FROM __tree_read_source(model) UNION ALL BY NAME SELECT NULL::DOUBLE AS value) LIMIT 0
                )
            ) AS __tree_result
            FROM {_format_job(spec)}
        )"""


def _format_job(spec: ReportSpec) -> str:
    arguments = "{" + ", ".join(map(_format_argument, spec.parameters)) + "}" if spec.parameters else "NULL"
    if spec.takes_source:
        return f"__tree_run_evaluation('{spec.name}', model, source, {arguments})"
    return f"__tree_run_on_model('{spec.name}', model, {arguments})"


def _format_argument(parameter: Parameter) -> str:
    value = f"{parameter.name}::{parameter.sql_type}" if parameter.sql_type else parameter.name
    return f"'{parameter.name}': {value}"


def _format_casts(spec: ReportSpec) -> str:
    casts = [
        f"cast_to_type(__tree_result.{name}, __tree_type_of(model, 'prediction')) AS {name}"
        for name in spec.prediction_columns
    ]
    if column := spec.source_column:
        source_type = f"__tree_label_type(__tree_null_row, {column.parameter_name})"
        casts.append(f"cast_to_type(__tree_result.{column.name}, {source_type}) AS {column.name}")
    return f"REPLACE ({', '.join(casts)})" if casts else ""
