"""A flag for each option of any learner."""

import argparse
import contextlib
import json
from typing import Any

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.messages import format_flag
from duckdb_tree.learners.registry import LEARNERS
from duckdb_tree.options import COLUMN_NAMES, OPTION_SPECS, PARSE_ERRORS

_OPTION_NAMES = [name for name in OPTION_SPECS if any(name in learner.option_names for learner in LEARNERS.values())]


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training options")
    for name in _OPTION_NAMES:
        spec = OPTION_SPECS[name]
        help_text = f"{spec.description} Takes {_describe_domain(name)}. Default: {spec.default_text}."
        group.add_argument(format_flag(name), action="append", metavar="VALUE", help=help_text.replace("%", "%%"))


def parse_option_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were passed. If a flag is repeated, lists are concatenated, else the last value wins."""
    options = {}
    for name in _OPTION_NAMES:
        if values := [_parse_flag_value(name, text) for text in getattr(arguments, name) or ()]:
            is_list = isinstance(values[-1], list)
            options[name] = [item for value in values for item in value] if is_list else values[-1]
    return options


def _parse_flag_value(name: str, text: str) -> Any:
    """Return the first interpretation of `text` that is in the option's domain."""
    for parse_text in (json.loads, float, str, _split_names):
        with contextlib.suppress(*PARSE_ERRORS):
            value = parse_text(text)
            OPTION_SPECS[name].domain.parse_value(value)
            return value
    raise TreeError(f"{format_flag(name)} cannot be {text!r}", f"pass {_describe_domain(name)}")


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _describe_domain(name: str) -> str:
    domain = OPTION_SPECS[name].domain
    return "comma-separated column names" if domain is COLUMN_NAMES else domain.description
