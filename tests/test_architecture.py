"""The architecture page and the import rules describe the package."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_architecture_page_lists_the_packages_in_the_enforced_order():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    layers = re.findall(r"\w+", " ".join(reversed(contracts[0]["layers"])))
    packages = [name for name in layers if (ROOT / "duckdb_tree" / name).is_dir()]
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE) == packages


def test_one_file_imports_the_internals_of_numba():
    paths = [path for path in ROOT.glob("duckdb_tree/**/*.py") if "numba.core" in path.read_text("utf-8")]
    assert [path.name for path in paths] == ["numba_internals.py"]


def test_the_wheel_lists_every_package():
    root = Path(__file__).parents[1]
    packages = {".".join(path.parent.relative_to(root).parts) for path in root.glob("duckdb_tree/**/*.py")}
    settings = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))
    assert set(settings["tool"]["setuptools"]["packages"]) == packages | {"duckdb_tree.udfs"}
