"""Filling the kernel cache in worker processes, by calling the functions on small tables.

A kernel is compiled for the dtypes of its arguments, so the tables cover those that depend on the data.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping

import duckdb
import pyarrow as pa

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.sql.registration import connect, register
from duckdb_tree.learners.registry import LEARNERS, LearnerSpec
from duckdb_tree.model.node_table.schema import NODE_SCHEMA
from duckdb_tree.options import OPTION_SPECS
from duckdb_tree.runtime import kernel_cache
from duckdb_tree.runtime.cpus import get_cpu_count
from duckdb_tree.runtime.workers import start_worker

_MAX_WORKERS = 8
# A database that is opened before the package is imported has the Python UDFs.
_WORKER_SCRIPT = """
import duckdb
udf_connection = duckdb.connect()
from duckdb_tree.interfaces.sql import warmup
warmup.kernel_cache.first_miss_callbacks.clear()
"""

_SOURCE_QUERY = """
SELECT sin(i) AS x, nullif(i % 7, 6) AS n, 'c' || i % 5 AS c, DATE '2000-01-01' + (i % 9)::INTEGER AS d, {target} AS y,
    1 + i % 3 AS w
FROM range(1200) AS numbers(i)
"""
# A timestamp, a key, a text of several words, a list and a struct, which all get derived features.
_DERIVED_SOURCE_QUERY = """
SELECT * EXCLUDE i, d + INTERVAL (i % 24) HOUR AS moment, 'k' || i % 150 AS key, 'w' || i % 11 || ' ' || c AS words,
    [c, 'e' || i % 4] AS elements, {'x': x} AS fields
FROM (SELECT *, row_number() OVER () AS i FROM t)
"""
_TARGETS = ("(x > 0) <> (c < 'c2')", "'k' || (2 * x + i % 5)::INTEGER", "'k' || i % 300", "2 + x + i % 5")
# Each is combined with each of a learner's choices. With over 256 bins or classes, an index has two bytes.
_VARIANTS: tuple[dict[str, object], ...] = ({}, {"max_bins": 1000}, {"weight": "w"}, {"max_bins": 1000, "weight": "w"})
_CHOICE_OPTIONS = ("algorithm", "utility", "loss")  # those that select kernels
# Without `trees`, boosting holds out rows, from which it chooses its rounds and settings.
_VALIDATED: dict[str, object] = {"trees": None, "max_depth": None, "early_stopping_rounds": 1, "learning_rate": 1}
_OTHER_OPTIONS: tuple[dict[str, object], ...] = (
    _VALIDATED,
    {"prune": "cost_complexity"},
    {"prune": "mdl"},
    {"class_weight": "balanced"},
    {"monotone": {"x": 1}},
    {"max_bins": 1000, "max_depth": None},
    {"group_by": "c", "max_depth": None},
    {"fold_by": "n"},
    {"order_by": "d"},
    {"row_fraction": 0.5, "feature_fraction": 0.5},
)
_ARGUMENT_BY_PARAMETER = {"model": "'m'", "source": "'t'", "row": "t", "target": "'y'"}
_OTHER_CALLS = (
    "FROM tree_prune('m', max_leaves := 2)",
    "FROM tree_cross_validate('t', 'y', folds := 2, fold_by := 'n')",
    "FROM tree_cross_validate('t', 'y', folds := 2, max_bins := 1000, algorithm := 'bitmap')",
    "WITH e AS (FROM train_forest('t', 'y', trees := 20, max_depth := 6)) SELECT predict('e', t) FROM t",  # by bitmaps
    "WITH g AS (FROM train_tree('t', 'y', group_by := 'c')) SELECT predict('g', t), predict_explain('g', t) FROM t",
    "WITH e AS (FROM train_forest('t', 'y', trees := 3, group_by := 'c')) SELECT predict_interval('e', t) FROM t",
    "FROM count_table('t', 'y', max_bins := 1000)",
    "FROM build_bitmaps('t', max_bins := 1000)",
    "SELECT predict_explain('m', t, method := 'path') FROM t LIMIT 1",
)


def compile_all_kernels(variables: Mapping[str, str]) -> None:
    """Divide the learners and targets among one worker for each core, with `variables` in its environment."""
    worker_count = min(get_cpu_count(), _MAX_WORKERS)
    scripts = [f"warmup.run_workloads(udf_connection, {index}, {worker_count})" for index in range(worker_count)]
    for worker in [start_worker(_WORKER_SCRIPT + script, subprocess.PIPE, variables) for script in scripts]:
        assert worker.stderr
        with worker.stderr:
            last_line = worker.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        if worker.wait():
            raise TreeError(f"a compiler process exited with status {worker.returncode}", last_line or "run it again")


def start_compiling_ahead() -> None:
    """While this process compiles the kernels that read rows, compile the largest later ones on the other cores."""
    calls = ["warmup.compile_split_search()", "warmup.compile_lookahead()", "warmup.compile_prediction()"]
    worker_count = min(get_cpu_count() - 1, len(calls))
    # In an application that embeds Python, sys.executable is the application.
    if os.path.basename(sys.executable or "").startswith("python") and kernel_cache.is_writable():
        for index in range(worker_count):
            with contextlib.suppress(OSError, RuntimeError):  # at a limit on processes or threads
                start_worker(_WORKER_SCRIPT + "\n".join(calls[index::worker_count]))


def compile_split_search() -> None:
    from duckdb_tree.training.growth.histogram_search import search_empty_node  # numba is slow to import

    search_empty_node()


def compile_lookahead() -> None:
    from duckdb_tree.learners.lookahead.search import search_empty_sample

    search_empty_sample()


def compile_prediction() -> None:
    """Predict with a model of one leaf, which takes no training."""
    info = {
        "format_version": 1,
        "kind": "tree",
        "model_id": "0",
        "task": "regression",
        "target": "y",
        "target_type": "DOUBLE",
        "classes": [],
        "features": [{"name": "x", "type": "DOUBLE", "categorical": False}],
        "options": {},
        "skipped_columns": {},
        "rows_skipped": 0,
    }
    leaf = {"tree_id": 0, "node_id": 0, "depth": 0, "is_leaf": True, "prediction": "0", "info": json.dumps(info)}
    leaf |= {"row_count": 1, "weight": 1, "impurity": 0}
    with connect() as connection:
        connection.register("m", pa.Table.from_pylist([leaf], NODE_SCHEMA))
        connection.execute("SELECT predict('m', {'x': 0.0})").fetchall()


def run_workloads(udf_connection: duckdb.DuckDBPyConnection, worker_index: int, worker_count: int) -> None:
    register(udf_connection)
    connections = connect(), udf_connection
    calls = [*_iter_function_calls(udf_connection), *_OTHER_CALLS]
    # Workers take different learners, since one that needs a kernel that another is compiling has to wait.
    workloads = list(itertools.product(LEARNERS.values(), _TARGETS))
    start, stop = (len(workloads) * index // worker_count for index in (worker_index, worker_index + 1))
    for learner, target in workloads[start:stop]:
        for connection in connections:
            connection.execute(f"CREATE OR REPLACE TABLE t AS {_SOURCE_QUERY.format(target=target)}")
        # The first target suits every learner, so an error on it is a real one. Other combinations may be unsupported.
        create_model = f"CREATE OR REPLACE TABLE m AS {_format_training(learner, {})}"
        if target == _TARGETS[0]:
            udf_connection.execute(create_model)
        for statement in _iter_trainings(learner):
            _try_statement(connections[0], statement)
        for connection in connections:
            if _try_statement(connection, create_model):
                for statement in calls:
                    if "'m'" in statement or learner.kind == "tree":
                        _try_statement(connection, statement)
        for connection in connections:
            _run_derived_workload(connection, learner)


def _run_derived_workload(connection: duckdb.DuckDBPyConnection, learner: LearnerSpec) -> None:
    """Train and score on `t` with further columns, which replaces `t` and `m`."""
    if "derived_features" not in learner.option_names:
        return
    connection.execute(f"CREATE OR REPLACE TABLE t AS {_DERIVED_SOURCE_QUERY}")
    for variant in _VARIANTS:
        if _try_statement(connection, f"CREATE OR REPLACE TABLE m AS {_format_training(learner, variant)}"):
            _try_statement(connection, "SELECT predict('m', t), predict_explain('m', t) FROM (FROM t LIMIT 3) AS t")


def _try_statement(connection: duckdb.DuckDBPyConnection, statement: str) -> bool:
    with contextlib.suppress(duckdb.Error):
        connection.execute(statement).to_arrow_table()
        return True
    return False


def _iter_trainings(learner: LearnerSpec) -> Iterator[str]:
    choice_names = [name for name in _CHOICE_OPTIONS if name in learner.option_names]
    choices = [{name: choice} for name in choice_names for choice in OPTION_SPECS[name].domain.choices]
    combinations = [variant | choice for variant in _VARIANTS for choice in choices or [{}]]
    if "early_stopping_rounds" in learner.option_names:
        combinations += [_VALIDATED | variant for variant in _VARIANTS]
        combinations += [_VALIDATED | {"order_by": "d"}, _VALIDATED | {"fold_by": "n"}]
    yield from dict.fromkeys(_format_training(learner, options) for options in (*combinations, *_OTHER_OPTIONS))
    if not learner.is_supervised:
        return
    tree_count = ", trees := 3" * ("trees" in learner.option_names)
    yield f"FROM tree_cross_validate('t', 'y', folds := 2, max_depth := 2, kind := '{learner.kind}'{tree_count})"


def _format_training(learner: LearnerSpec, options: dict[str, object]) -> str:
    """Options that the learner lacks are left out."""
    options = {"trees": 3, "max_depth": 3} | options
    arguments = [
        f", {name} := {'MAP ' if isinstance(value, dict) else ''}{value!r}"
        for name, value in options.items()
        if name in learner.option_names and value is not None
    ]
    target = ", 'y'" if learner.is_supervised else ""
    return f"FROM {learner.train_function}('t'{target}{''.join(arguments)})"


def _iter_function_calls(connection: duckdb.DuckDBPyConnection) -> Iterator[str]:
    """Call every public macro that takes a model or a source, other than to train."""
    macros = connection.execute("""
        SELECT DISTINCT function_name, function_type, parameters FROM duckdb_functions()
        WHERE NOT internal AND parameters[1] IN ('model', 'source') AND NOT starts_with(function_name, 'train_')
        ORDER BY ALL
    """).fetchall()
    for name, function_type, parameters in macros:
        known_parameters = itertools.takewhile(_ARGUMENT_BY_PARAMETER.__contains__, parameters)
        call = f"{name}({', '.join(_ARGUMENT_BY_PARAMETER[parameter] for parameter in known_parameters)})"
        yield f"FROM {call}" if function_type == "table_macro" else f"SELECT {call} FROM (FROM t LIMIT 3) AS t"
