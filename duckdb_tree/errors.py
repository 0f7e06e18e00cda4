"""The errors that users see, with structured fields that each interface renders in its own syntax."""

import contextlib
import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from string.templatelib import Template, convert
from typing import Any, NamedTuple

type Message = str | Template


class Argument(NamedTuple):
    """An option, with or without a value, to interpolate in a template string: t"pass {Argument('seed', 1)}"."""

    name: str
    value: Any = None


def format_sql_argument(argument: Argument) -> str:
    return argument.name if argument.value is None else f"{argument.name} := {argument.value!r}"


class TreeError(Exception):
    """Invalid input. It renders as "function: reason; hint."

    `reason` names the parameter and its value, and `hint` the remedy; neither ends with a period. `function` is the
    function that the user called.
    """

    def __init__(self, reason: Message, hint: Message) -> None:
        super().__init__(reason, hint)
        self.reason = reason
        self.hint = hint
        self.function: str | None = None

    def __str__(self) -> str:
        return f"{self.function}: {self.format_message()}" if self.function else self.format_message()

    def __reduce__(self) -> tuple[Any, ...]:
        """Bypass __init__, whose signature differs among subclasses. Dask pickles the errors of its workers."""
        return type(self).__new__, (type(self), *self.args), vars(self)

    def format_message(self, format_argument: Callable[[Argument], str] = format_sql_argument) -> str:
        """Return the reason and the hint as one sentence, with each `Argument` written by `format_argument`."""
        message = "; ".join(_render_message(part, format_argument) for part in (self.reason, self.hint))
        return message if message.endswith("?") else f"{message}."


class RowTypeError(TreeError):
    def __init__(self) -> None:
        super().__init__("the row argument is not a struct", "pass a table alias, or a struct such as {'age': 30}")


class InternalFunctionError(TreeError):
    def __init__(self) -> None:
        super().__init__("functions whose names start with __tree are internal", "call the documented functions")


def _render_message(message: Message, format_argument: Callable[[Argument], str]) -> str:
    if isinstance(message, str):
        return message
    parts = []
    for part in message:
        if isinstance(part, str):
            parts.append(part)
        elif isinstance(part.value, Argument):
            parts.append(format_argument(part.value))
        else:
            parts.append(format(convert(part.value, part.conversion), part.format_spec))
    return "".join(parts)


@contextlib.contextmanager
def prefix_errors(function: str) -> Iterator[None]:
    """Record in every TreeError the name of the function that the user called."""
    try:
        yield
    except TreeError as error:
        error.function = function
        raise


def format_error(error: Exception) -> str:
    """Return an error's message on one line, without the prefixes and the query excerpt that DuckDB adds."""
    message = str(error).partition("\n\nLINE")[0].removeprefix("Invalid Input Error: ")
    return " ".join(message.removeprefix("Python exception occurred while executing the UDF: TreeError: ").split())


def format_list(items: Sequence[object], max_items: int = 10) -> str:
    """Quote the first `max_items` items, as in "'a', 'b' and 3 more"."""
    quoted = ", ".join(repr(item) for item in items[:max_items])
    return quoted if len(items) <= max_items else f"{quoted} and {len(items) - max_items:,} more"


def find_nearest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that is most similar to `name`, ignoring case, or None if none is similar."""
    candidate_by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.lower(), candidate_by_lower_case, n=1, cutoff=0.5)
    return candidate_by_lower_case[matches[0]] if matches else None


def suggest_name(name: str, candidates: Sequence[str]) -> str:
    """Return the hint for a misspelled name: the nearest candidate if there is one, else the list of candidates."""
    nearest_name = find_nearest_name(name, candidates)
    return f"did you mean {nearest_name!r}?" if nearest_name else f"choose from {format_list(candidates)}"
