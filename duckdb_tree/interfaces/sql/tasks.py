"""The task of each table function. Its module is imported on first use, because numba is slow to import."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import InternalFunctionError
from duckdb_tree.interfaces.sql.jobs import Task, get_job
from duckdb_tree.interfaces.sql.reports import REPORTS
from duckdb_tree.learners.registry import LEARNERS
from duckdb_tree.options import parse_size
from duckdb_tree.runtime.allocator import MIN_MEMORY_LIMIT, SpillingAllocator
from duckdb_tree.runtime.context import ExecutionContext

if TYPE_CHECKING:
    from duckdb_tree.interfaces.sql.model_cache import LoadedModel

# Each factory takes a Call and returns a Task.
_FACTORY_BY_FUNCTION = {
    **{spec.train_function: "source_tasks:create_training_task" for spec in LEARNERS.values()},
    **{spec.update_function: "source_tasks:create_update_task" for spec in LEARNERS.values() if spec.update_function},
    "train_model": "source_tasks:create_model_task",
    "tree_cross_validate": "source_tasks:create_cross_validation_task",
    "import_model": "import_task:create_import_task",
    "build_bitmaps": "source_tasks:create_bitmap_task",
    **{spec.name: "report_tasks:create_report_task" for spec in REPORTS},
    "count_table": "source_tasks:create_count_task",
}
_DEFAULT_MEMORY_FRACTION = 0.5  # of DuckDB's memory_limit


@dataclass(frozen=True, kw_only=True)
class Call:
    """What a macro passed to `__tree_run_on_source`."""

    function: str
    arguments: dict[str, Any]
    target: Any
    columns: list[Column]  # all of the source's, including those that are not read
    model_job_id: int | None
    context: ExecutionContext
    memory_limit: str  # DuckDB's setting
    temp_directory: str
    time_zone: str

    def limit_memory(self, byte_count: int | None = None) -> None:
        """Set the size beyond which the context's allocations spill."""
        if byte_count is None:
            byte_count = max(int(_DEFAULT_MEMORY_FRACTION * parse_size(self.memory_limit)), MIN_MEMORY_LIMIT)
        self.context.allocator = SpillingAllocator(byte_count, self.temp_directory)

    def load_model(self) -> LoadedModel:
        if self.model_job_id is None:
            raise InternalFunctionError
        return get_job(self.model_job_id).task.load_model()


def create_task(call: Call) -> Task:
    if call.function not in _FACTORY_BY_FUNCTION:
        raise InternalFunctionError
    return pkgutil.resolve_name(f"{__package__}.{_FACTORY_BY_FUNCTION[call.function]}")(call)
