"""A suite's tables and comparisons, which are written to benchmarks/results/<suite>.json as they are measured."""

import json
import os
import platform
import re
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import psutil

from duckdb_tree.runtime.cpus import get_cpu_count

# A scale below 1 shrinks every job, to test the suites. Its results and pages are kept out of version control.
SCALE = float(os.environ.get("DUCKDB_TREE_SCALE", 1))
ROOT_DIRECTORY = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT_DIRECTORY if SCALE == 1 else ROOT_DIRECTORY / "build/scaled"
RESULTS_DIRECTORY = OUTPUT_DIRECTORY / "benchmarks/results"
THREAD_COUNT = get_cpu_count()
LIBRARIES = {
    *("duckdb", "numba", "pyarrow", "distributed", "dbt-core", "catboost", "lightgbm", "onnxruntime", "pycontree"),
    *("river", "scikit-learn", "shap", "xgboost", "ydf"),
}

_record = {}


def describe_environment():
    cpu_model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    versions = {package.name: package.version for package in metadata.distributions() if package.name in LIBRARIES}
    return {
        "cpu": cpu_model[1] if cpu_model else platform.machine(),
        "cores": THREAD_COUNT,
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "versions": {"Python": platform.python_version(), **dict(sorted(versions.items()))},
    }


@contextmanager
def record_suite(suite):
    """The suite's previous results are replaced when it has its first row."""
    _record.update(suite=suite, is_complete=False, environment=describe_environment(), tables=[], comparisons=[])
    yield
    _record["is_complete"] = True
    _save_record()


def _save_record():
    text = json.dumps(_record, indent=1, ensure_ascii=False)
    text = re.sub(r"\n {5}|\n {4}(?=[\]}])", " ", text)  # one line for each row
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (RESULTS_DIRECTORY / f"{_record['suite']}.json").write_text(text + "\n", "utf-8")


def format_row(cells):
    return "| " + " | ".join(cells) + " |"


def format_header(header):
    return f"{format_row(header)}\n|" + "---|" * len(header)


def print_table(header, rows, name=None):
    """Print Markdown and save it after each row, since one can take minutes. The manual selects tables by `name`."""
    table = {"name": name or header[0], "header": list(header), "rows": []}
    _record["tables"].append(table)
    print(format_header(header), flush=True)
    for row in rows:
        table["rows"].append(list(map(str, row)))
        print(format_row(table["rows"][-1]), flush=True)
        _save_record()
    print()


def record_comparison(job, metric, value, value_by_peer):
    """Record our `value` beside the peers', for the manual's summary. It is saved with the next row."""
    peers = {peer: float(f"{peer_value:.6g}") for peer, peer_value in value_by_peer.items()}
    _record["comparisons"].append({"job": job, "metric": metric, "ours": float(f"{value:.6g}"), "peers": peers})
