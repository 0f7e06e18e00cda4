"""The task of import_model."""

from decimal import Decimal
from typing import Any

from duckdb_tree.conversion.foreign_categories import CategoriesArgument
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
    options["missing"] = _parse_missing(arguments["missing"])
    options["categories"] = _parse_categories(arguments["categories"])
    options["rounds"] = _parse_rounds(arguments["rounds"])
    return CallbackTask(lambda chunk: None, lambda: LazyNodeTable(import_model(contents[0], **options)))


def _parse_missing(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return float(text)
    except ValueError:
        hint = "pass the number that was missing in training: 0 for a sparse matrix, or 'nan' for none"
        raise TreeError(t"{Argument('missing')} cannot be {text!r}", hint) from None


def _parse_rounds(value: Any) -> str | None:
    if value not in (None, "best", "all"):
        raise TreeError(t"{Argument('rounds')} cannot be {value!r}", "pass 'best' or 'all'")
    return str(value) if value else None


def _parse_categories(value: Any) -> CategoriesArgument:
    """A struct arrives as a dict, and a map as a list of pairs."""
    if value is None:
        return None
    if value == "codes":
        return "codes"
    if isinstance(value, list) and all(isinstance(item, tuple) for item in value):
        value = dict(value)
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
        hint = "pass each feature's values, as in {'stars': [1, 2, 3]}, or 'codes'"
        raise TreeError(t"{Argument('categories')} cannot be {value!r}", hint)
    return {name: _parse_category_values(name, values) for name, values in value.items()}


def _parse_category_values(name: str, values: Any) -> list[Any]:
    is_valid = isinstance(values, list) and all(isinstance(item, str | int | float | Decimal) for item in values)
    if not is_valid or not values or len(set(values)) != len(values):
        reason = t"{Argument('categories')} cannot have {str(values)[:200]} for {name!r}"
        raise TreeError(reason, "pass a list of distinct texts or numbers, without NULL")
    return [float(item) if isinstance(item, Decimal) else item for item in values]
