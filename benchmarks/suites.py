"""The suites in the order in which they run. Each is a module with a function `main`."""

import importlib

from benchmarks.recording import record_suite

# On two cores, with a populated kernel cache.
ESTIMATED_SECONDS_BY_SUITE = {
    "training": 150,
    "shapes": 150,
    "classes": 80,
    "exact": 80,
    "forests": 100,
    "anomalies": 120,
    "scoring": 65,
    "ensembles": 70,
    "explanations": 90,
    "boosting": 500,
    "intervals": 400,
    "raw": 300,
    "tabarena": 700,
    "groups": 60,
    "evaluation": 110,
    "lookahead": 190,
    "partial_dependence": 80,
    "exposure": 20,
    "calls": 70,
    "estimators": 90,
    "startup": 60,
    "flight": 70,
    "spilling": 160,
    "cluster": 220,
    "forest_memory": 70,
    "interfaces": 100,
    "training_memory": 60,
    "pruning": 40,
    "reports": 30,
    "nbtree": 40,
    "streams": 90,
    "stream_risks": 130,
    "stream_experiments": 300,
    "accuracy": 3600,
}


def run_suite(suite):
    with record_suite(suite):
        importlib.import_module(f"benchmarks.{suite}").main()
