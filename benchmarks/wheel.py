"""Builds and installs the wheel with kernels, and measures its startup and what its fixed CPU target costs.

It needs a package index and compiles every kernel, so it is not a suite. Run `python -m benchmarks.wheel DIRECTORY`.
A wheel that is already in DIRECTORY is used again. The exit status is 1 if an example compiles.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llvmlite.binding

from benchmarks.recording import ROOT_DIRECTORY

EXAMPLE_DIRECTORY = ROOT_DIRECTORY / "examples/sql"
REPEAT_COUNT = 5
LIGHTGBM_SCRIPT = """
import lightgbm, numpy as np
features = np.random.default_rng(0).integers(0, 60, (20_000, 3))
labels = (features[:, 0] > 30) & (features[:, 1] < 25)
parameters = {"objective": "binary", "max_depth": 3, "verbose": -1}
model = lightgbm.train(parameters, lightgbm.Dataset(features[:15_000], labels[:15_000]), num_boost_round=1)
print(model.predict(features[15_000:]).mean())
"""
JOBS_SCRIPT = """
import json, timeit, duckdb_tree
connection = duckdb_tree.connect()
columns = ", ".join(f"hash(i, {index}) % 10000 / 10000 AS x{index}" for index in range(20))
connection.execute("SET enable_progress_bar = false")
connection.execute(f"CREATE TABLE t AS SELECT {columns}, x0 * x1 + sin(9 * x2) / 4 > x3 AS y FROM range(500000) r(i)")
statements = {
    "train a tree": "CREATE OR REPLACE TABLE m AS FROM train_tree('t', 'y', max_depth := 10)",
    "boost 100 rounds": "CREATE OR REPLACE TABLE m AS FROM train_boosted_trees('t', 'y', trees := 100)",
    "predict": "SELECT count(predict('m', t)) FROM t",
    "explain": "SELECT count(predict_explain('m', t)) FROM (FROM t LIMIT 5000) t",
}
print(json.dumps({
    name: min(timeit.repeat(lambda: connection.execute(statement).fetchall(), number=1, repeat=4))
    for name, statement in statements.items()
}))
"""


def install_wheel(directory):
    """Return the Python of a new environment that has the wheel, and LightGBM without its optional imports."""
    if not any(directory.glob("*.whl")):
        command = ["-m", "pip", "wheel", "-q", "--no-deps", "--wheel-dir", directory, ROOT_DIRECTORY]
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory / "builder"], check=True)
        environment = os.environ | {"DUCKDB_TREE_BUILD_KERNELS": "1"}
        subprocess.run([directory / "builder/bin/python", *command], env=environment, check=True)
    (wheel,) = directory.glob("*.whl")
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")
    subprocess.run([sys.executable, "-m", "venv", "--clear", directory / "user"], check=True)
    python = directory / "user/bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", wheel, "lightgbm"], check=True)
    return python


def run_with_empty_cache(command, **variables):
    """Return the seconds, the output, and the names of the kernels that were compiled."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "PYTHON"))}
    with tempfile.TemporaryDirectory() as directory:
        environment |= {"NUMBA_CACHE_DIR": directory} | variables
        start = time.perf_counter()
        output = subprocess.check_output(command, cwd=directory, env=environment, text=True)
        seconds = time.perf_counter() - start
        entries = [path for path in Path(directory).glob("duckdb-tree-kernels/*/*") if not path.suffix]
    return seconds, output, sorted(path.name.partition("-")[0] for path in entries)


def create_example_command(python, path):
    return [python, "-m", "duckdb_tree", "run", path]


def count_compilations(python):
    compilation_count = 0
    for path in sorted(EXAMPLE_DIRECTORY.glob("*.sql")):
        _, _, kernel_names = run_with_empty_cache(create_example_command(python, path))
        print(f"{path.name} compiles {len(kernel_names)} kernels", *kernel_names, flush=True)
        compilation_count += len(kernel_names)
    return compilation_count


def compare_startup(python):
    commands = create_example_command(python, EXAMPLE_DIRECTORY / "quickstart.sql"), [python, "-c", LIGHTGBM_SCRIPT]
    own_seconds, peer_seconds = (
        min(run_with_empty_cache(command)[0] for _ in range(REPEAT_COUNT)) for command in commands
    )
    print(f"quick start {own_seconds:.2f} s, LightGBM {peer_seconds:.2f} s, ratio {own_seconds / peer_seconds:.2f}")


def compare_targets(python):
    command = [python, "-c", JOBS_SCRIPT]
    cpu_name = llvmlite.binding.get_host_cpu_name()
    bundled_seconds = json.loads(run_with_empty_cache(command)[1])
    host_seconds = json.loads(run_with_empty_cache(command, NUMBA_CPU_NAME=cpu_name)[1])
    for name, seconds in bundled_seconds.items():
        print(f"{name}: {seconds:.3f} s with the wheel's kernels, {host_seconds[name]:.3f} s with those for {cpu_name}")


def main(directory):
    python = install_wheel(directory)
    compilation_count = count_compilations(python)
    compare_startup(python)
    compare_targets(python)
    sys.exit(1 if compilation_count else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
