"""Kernels that one process compiled run in the next, from the cache alone."""

import subprocess
import sys

import duckdb_tree

SCRIPT = """
SET enable_progress_bar = false;
CREATE TABLE t AS SELECT i % 7 AS a, sin(i) AS b, 'c' || i % 3 AS c, a > 3 OR b > 0.5 AS y FROM range(500) r(i);
CREATE TABLE tree AS FROM train_tree('t', 'y');
CREATE TABLE forest AS FROM train_forest('t', 'y', trees := 3);
CREATE TABLE bayes AS FROM train_nbtree('t', 'y');
CREATE TABLE stream AS FROM train_stream_tree('t', 'y');
SELECT list((predict('tree', t), predict('forest', t), predict_proba('bayes', t), predict('stream', t))) FROM t
"""
SECOND_PROCESS_SCRIPT = """
import sys, duckdb_tree
print(duckdb_tree.connect().execute(sys.argv[1]).fetchall())
assert 'numba.np.arraymath' not in sys.modules, 'the compiler was loaded'
"""


def test_a_later_process_does_not_load_the_compiler():
    expected = duckdb_tree.connect().execute(SCRIPT).fetchall()
    process = subprocess.run(
        [sys.executable, "-c", SECOND_PROCESS_SCRIPT, SCRIPT], capture_output=True, text=True, check=False
    )
    assert (process.stderr, process.stdout.strip()) == ("", str(expected))
