"""Write the manual's tables of options from their declarations: python docs/generate_options.py

It writes all of options.md, and in a learner's page the text between `<!-- options: FUNCTION -->` and
`<!-- end of options -->`.
"""

import re
from pathlib import Path

from duckdb_tree.learners.registry import CROSS_VALIDATION_OPTIONS, LEARNERS
from duckdb_tree.options import COLUMN_OPTIONS, OPTION_SPECS

MANUAL_DIRECTORY = Path(__file__).parent
BLOCK_PATTERN = re.compile(r"<!-- options: (\w+) -->\n.*?<!-- end of options -->", re.DOTALL)
OPTION_NAMES_BY_FUNCTION = {spec.train_function: spec.option_names for spec in LEARNERS.values()} | {
    "train_model": CROSS_VALIDATION_OPTIONS,
    "tree_cross_validate": CROSS_VALIDATION_OPTIONS,
    "count_table": (*COLUMN_OPTIONS, "task"),
    "build_bitmaps": COLUMN_OPTIONS,
}
# These mean the same in every learner, so its page only names them.
_COMMON_OPTIONS = (*COLUMN_OPTIONS, "task", "weight", "class_weight", "group_by", "seed", "memory_limit")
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


def format_learner_block(function: str) -> str:
    option_names = OPTION_NAMES_BY_FUNCTION[function]
    lines = [f"<!-- options: {function} -->", "", "| option | description | values | default |", "|---|---|---|---|"]
    for name in option_names:
        if name not in _COMMON_OPTIONS:
            spec = OPTION_SPECS[name]
            lines.append(f"| `{name}` | {spec.description} | {spec.domain.description} | {spec.default_text} |")
    common_names = ", ".join(f"`{name}`" for name in _COMMON_OPTIONS if name in option_names)
    lines += ["", f"`{function}` also takes these [common options](options.md): {common_names}."]
    return "\n".join([*lines, "", "<!-- end of options -->"])


def generate_pages() -> dict[Path, str]:
    """Return the up-to-date text of each page that has generated parts."""
    text_by_path = {MANUAL_DIRECTORY / "options.md": format_options_page()}
    for path in MANUAL_DIRECTORY.glob("*.md"):
        text = path.read_text("utf-8")
        if BLOCK_PATTERN.search(text):
            text_by_path[path] = BLOCK_PATTERN.sub(lambda block: format_learner_block(block[1]), text)
    return text_by_path


if __name__ == "__main__":
    for page_path, page_text in generate_pages().items():
        page_path.write_text(page_text, "utf-8")
