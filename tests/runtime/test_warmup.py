"""After `duckdb-tree compile`, no call compiles."""

import subprocess
import sys

from duckdb_tree.interfaces.cli.main import main
from duckdb_tree.interfaces.sql import warmup
from duckdb_tree.learners.lookahead import search
from duckdb_tree.runtime import packing
from duckdb_tree.training.growth import histogram_search

SCRIPT = """
import duckdb
udf_connection = duckdb.connect()
import duckdb_tree
from duckdb_tree.learners.registry import LEARNERS
from numba.core import event

duckdb_tree.register(udf_connection)
with event.install_recorder("numba:run_pass") as recorder:
    for connection in (duckdb_tree.connect(), udf_connection):
        connection.execute("SET enable_progress_bar = false")
        connection.execute("CREATE TABLE t AS SELECT cos(i)::FLOAT AS a, i % 4 AS b, 'v' || i % 9 AS c, "
                           "(a + b > 2)::TEXT AS y FROM range(3000) r(i)")
        connection.execute("CREATE TABLE anomalies AS FROM train_isolation_forest('t')")
        connection.execute("SELECT predict('anomalies', t), predict_explain('anomalies', t) FROM t").fetchall()
        for learner in [learner for learner in LEARNERS.values() if learner.is_supervised]:
            connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {learner.train_function}('t', 'y')")
            connection.execute("SELECT predict('m', t), predict_proba('m', t), predict_explain('m', t) "
                               "FROM (FROM t LIMIT 5) t").fetchall()
            for call in ("tree_evaluate('m', 't')", "tree_confusion('m', 't')", "tree_importance('m')"):
                connection.execute(f"FROM {call}").fetchall()
        connection.execute("CREATE OR REPLACE TABLE m AS FROM train_stream_tree('t', 'y')")
        for call in ("train_tree('t', 'a')", "train_forest('t', 'a', trees := 4, weight := 'b')", "build_bitmaps('t')",
                     "train_tree('t', 'c', algorithm := 'sprint')", "tree_cross_validate('t', 'y')",
                     "train_tree('t', 'y', max_depth := 3)", "count_table('t', 'y')", "update_stream_tree('m', 't')"):
            connection.execute(f"FROM {call}").fetchall()
print(sorted({item.data["qualname"] for _, item in recorder.buffer}))
"""


def test_no_call_compiles_after_the_compile_command():
    assert main(["compile"]) == 0
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).strip() == "[]"


def test_compile_command_reports_an_unwritable_cache(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert main(["compile"]) == 1
    assert "cannot write to the kernel cache" in capsys.readouterr().err


def test_workers_compile_the_signatures_that_calls_use(connection):
    connection.execute("CREATE TABLE t AS SELECT i % 9 AS x, i % 9 > 4 AS y FROM range(100) r(i)")
    connection.execute("CREATE TABLE m AS FROM train_tree('t', 'y', max_depth := 3)")
    connection.execute("SELECT predict('m', t) FROM t").fetchall()
    kernels = histogram_search._search_nodes, search._run_trials, packing._store_arguments
    expected = [list(kernel.signatures) for kernel in kernels]
    warmup.compile_split_search()
    warmup.compile_lookahead()
    warmup.compile_prediction()
    assert [kernel.signatures for kernel in kernels] == expected
