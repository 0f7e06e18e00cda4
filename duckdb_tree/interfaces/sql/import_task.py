"""The task of import_model."""

from typing import Any

from duckdb_tree.conversion.importing import import_model
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.interfaces.sql.jobs import CallbackTask, Task
from duckdb_tree.interfaces.sql.tasks import Call
from duckdb_tree.model.node_table.writer import LazyNodeTable


def create_import_task(call: Call) -> Task:
    arguments = call.arguments
    if len(contents := arguments["contents"] or []) != 1:
        reason = f"path {arguments['path']!r} matches {'several files' if contents else 'no file'}"
        raise TreeError(reason, "pass the path of one XGBoost or LightGBM model")
    options: dict[str, Any] = {}
    for name in ("features", "categorical"):
        if (names := arguments[name]) is not None:
            if not isinstance(names, list) or not all(isinstance(item, str) for item in names):
                raise TreeError(t"{Argument(name)} cannot be {names!r}", "pass a list of column names")
            options[name] = names
    if (target := arguments["target"]) is not None:
        if not isinstance(target, str):
            raise TreeError(t"{Argument('target')} cannot be {target!r}", "pass a column's name in single quotes")
        options["target"] = target
    if arguments["labels_text"] is not None:
        element_type, bracket, _ = arguments["labels_type"].rpartition("[")
        if not bracket or arguments["labels"] is None:
            raise TreeError(t"{Argument('labels')} cannot be {arguments['labels_text']!r}", "pass a list of labels")
        options |= {"labels": arguments["labels"], "label_type": element_type}
    return CallbackTask(lambda chunk: None, lambda: LazyNodeTable(import_model(contents[0], **options)))
