"""Train and score decision trees inside DuckDB."""

from duckdb_tree import cluster
from duckdb_tree.interfaces.notebook import show_model
from duckdb_tree.interfaces.sql.native import register_native_functions
from duckdb_tree.interfaces.sql.registration import connect, register
from duckdb_tree.interfaces.sql.warmup import start_compiling_ahead
from duckdb_tree.runtime.kernel_cache import first_miss_callbacks

__version__ = "0.3.0"
__all__ = ["__version__", "cluster", "connect", "register", "show_model"]

register_native_functions()  # on import, since DuckDB accepts native functions only while it opens a database
first_miss_callbacks.append(start_compiling_ahead)
