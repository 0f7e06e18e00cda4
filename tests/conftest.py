import contextlib
import gc
import os
from pathlib import Path

# Set before numba is imported. Users' kernels are cached for an unset variable, which numba distinguishes from 0.
if os.environ.get("DUCKDB_TREE_BOUNDSCHECK") == "0":
    os.environ.pop("NUMBA_BOUNDSCHECK", None)
else:
    os.environ["NUMBA_BOUNDSCHECK"] = "1"

import duckdb
import hypothesis
import pytest

# Opened before duckdb_tree is imported, so it has the Python UDFs instead of the native functions.
PYTHON_UDF_DATABASE = duckdb.connect()

pytest.register_assert_rewrite("tests.support")

import duckdb_tree  # noqa: E402
from duckdb_tree.runtime import kernel_cache  # noqa: E402
from tests.support.connection_pool import ConnectionPool  # noqa: E402

kernel_cache.first_miss_callbacks.clear()  # the tests already use all cores
gc.set_threshold(100_000)  # by default, collections take a tenth of numba's compile time

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.register_profile("long", hypothesis.settings.get_profile("quick"), max_examples=1000)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_itemcollected(item):
    """Let `-k real_data` select the tests that read the public data sets."""
    if "data_directory" in item.fixturenames:
        item.extra_keyword_matches.add("real_data")


def open_udf_connection():
    duckdb_tree.register(cursor := PYTHON_UDF_DATABASE.cursor())
    return cursor


@pytest.fixture(scope="session")
def native_pool():
    with contextlib.closing(ConnectionPool(duckdb_tree.connect)) as pool:
        yield pool


@pytest.fixture(scope="session")
def udf_pool():
    with contextlib.closing(ConnectionPool(open_udf_connection)) as pool:
        yield pool


@pytest.fixture
def connection(native_pool):
    with native_pool.borrow_connection() as native_connection:
        yield native_connection


@pytest.fixture
def udf_connection(udf_pool):
    with udf_pool.borrow_connection() as cursor:
        yield cursor


@pytest.fixture(params=["connection", "udf_connection"])
def any_connection(request):
    """Once with the native functions, and once with the Python UDFs."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def data_directory():
    """The directory of public data sets as Parquet."""
    if not os.environ.get("DUCKDB_TREE_DATA"):
        pytest.skip("DUCKDB_TREE_DATA is not set")
    return Path(os.environ["DUCKDB_TREE_DATA"])
