"""The cache key changes with everything that can end up in a kernel's machine code, and with nothing else."""

import itertools

import pytest

from duckdb_tree.runtime.kernel_cache import compute_cache_key

IMPORT_STATEMENTS = [
    "from package.shared.constants import LIMIT",
    "from package.shared.constants import *",
    "from package.shared import constants",
    "from package.shared import (\n    unrelated,\n    constants as renamed,\n)",
    "from package.shared import unrelated, \\\n    constants",
    "import package.shared.constants",
    "import os, package.shared.constants as constants",
    "import os; from package.shared import constants",
    "from ..shared.constants import LIMIT",
    "from ..shared import constants",
    "from . import sibling",
    "from .sibling import LIMIT",
    "from package.reexporting import LIMIT",
    "try:\n    import missing\nexcept ImportError:\n    from package.shared import constants",
    "import os\n\n\ndef get_limit():\n    from package.shared.constants import LIMIT\n\n\ndef get_name():\n    pass",
]


@pytest.fixture
def compute_key(tmp_path):
    """Return a function that writes a package with some files replaced, and computes the key of one module."""
    counter = itertools.count()

    def write_and_hash(replaced_files, module_name="package.kernels.main", compiler_settings="numba 1"):
        import_root = tmp_path / str(next(counter))
        files = {
            "__init__.py": "",
            "shared/__init__.py": "",
            "shared/constants.py": "LIMIT = 1",
            "shared/unrelated.py": "",
            "reexporting/__init__.py": "from ..shared.constants import LIMIT",
            "kernels/__init__.py": "",
            "kernels/main.py": "",
            "kernels/sibling.py": "from package.shared.constants import LIMIT\nfrom . import main",
        }
        for name, source in (files | replaced_files).items():
            path = import_root / "package" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        return compute_cache_key(module_name, compiler_settings, import_root)

    return write_and_hash


@pytest.mark.parametrize("statement", IMPORT_STATEMENTS)
def test_key_changes_with_an_imported_module(compute_key, statement):
    files = {"kernels/main.py": statement}
    assert compute_key(files) == compute_key(files)
    assert compute_key(files) != compute_key(files | {"shared/constants.py": "LIMIT = 2"})


def test_key_ignores_a_module_that_is_not_imported(compute_key):
    files = {"kernels/main.py": "from package.shared.constants import LIMIT"}
    assert compute_key(files) == compute_key(files | {"shared/unrelated.py": "LIMIT = 2"})


def test_key_changes_when_a_file_moves(compute_key):
    files = {"kernels/main.py": "LIMIT = 1", "shared/main.py": "LIMIT = 1"}
    assert compute_key(files, "package.kernels.main") != compute_key(files, "package.shared.main")


def test_key_changes_with_the_compiler_settings(compute_key):
    assert compute_key({}, compiler_settings="numba 1") != compute_key({}, compiler_settings="numba 2")


def test_module_without_a_source_file_has_no_key(compute_key):
    with pytest.raises(ModuleNotFoundError, match=r"package\.kernels\.moved"):
        compute_key({}, "package.kernels.moved")
