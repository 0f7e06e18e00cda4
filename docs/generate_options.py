"""Write docs/options.md from the option declarations and the learner registry: python docs/generate_options.py"""

from pathlib import Path

from duckdb_tree.learners.registry import CROSS_VALIDATION_OPTIONS, LEARNERS
from duckdb_tree.options import COLUMN_OPTIONS, OPTION_SPECS

OUTPUT_PATH = Path(__file__).with_name("options.md")
OPTION_NAMES_BY_FUNCTION = {spec.train_function: spec.option_names for spec in LEARNERS.values()} | {
    "train_model": CROSS_VALIDATION_OPTIONS,
    "tree_cross_validate": CROSS_VALIDATION_OPTIONS,
    "count_table": (*COLUMN_OPTIONS, "task"),
    "build_bitmaps": COLUMN_OPTIONS,
}
_INTRODUCTION = """\
<!-- Generated from duckdb_tree/options.py by `python docs/generate_options.py`. Do not edit. -->

# Options

Options are named arguments, as in `max_depth := 4`, and NULL selects the default. The scikit-learn and LightGBM columns
name the nearest equivalent parameter, whose default may differ. See also [task inference](data.md#task-inference) and
[limits](limits.md).

| option | description | values | default | functions | scikit-learn | LightGBM |
|---|---|---|---|---|---|---|
"""


def format_equivalent(equivalent: str) -> str:
    """Format "name (remark)" with the name as code."""
    name, separator, remark = equivalent.partition(" ")
    return f"`{name}`{separator}{remark}" if name else ""


def format_option_row(name: str) -> str:
    spec = OPTION_SPECS[name]
    functions = ", ".join(f"`{function}`" for function, names in OPTION_NAMES_BY_FUNCTION.items() if name in names)
    equivalents = map(format_equivalent, (spec.sklearn_equivalent, spec.lightgbm_equivalent))
    cells = [f"`{name}`", spec.description, spec.domain.description, spec.default_text, functions, *equivalents]
    return f"| {' | '.join(cells)} |\n"


def format_options_page() -> str:
    return _INTRODUCTION + "".join(map(format_option_row, OPTION_SPECS))


if __name__ == "__main__":
    OUTPUT_PATH.write_text(format_options_page(), "utf-8")
