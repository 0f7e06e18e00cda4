"""With DUCKDB_TREE_BUILD_KERNELS=1, the wheel contains compiled kernels. pyproject.toml has all other settings."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

DEFAULT_TARGET = "aarch64" if platform.machine().lower() in ("aarch64", "arm64") else "x86-64-v3"


class PlatformDistribution(Distribution):
    """Gives the wheel the Python, ABI and platform tags of the interpreter that builds it."""

    def has_ext_modules(self) -> bool:
        return True


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            bundle_kernels(Path(self.build_lib), os.environ.get("DUCKDB_TREE_KERNEL_TARGET") or DEFAULT_TARGET)


def bundle_kernels(import_root: Path, target_name: str) -> None:
    """Compile the package in `import_root` into an empty cache, and copy the cache to `kernel_cache.BUNDLED_ROOT`."""
    bundled_root = import_root / "duckdb_tree/runtime/bundled_kernels"
    if bundled_root.exists():  # from an earlier build
        shutil.rmtree(bundled_root)
    with tempfile.TemporaryDirectory() as directory:
        # Settings such as NUMBA_BOUNDSCHECK would give kernels that users' processes do not load.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment["NUMBA_CACHE_DIR"] = directory
        environment["PYTHONPYCACHEPREFIX"] = directory  # the wheel gets every file in `import_root`
        environment.pop("PYTHONSAFEPATH", None)  # the package must come from the working directory
        command = [sys.executable, "-m", "duckdb_tree", "compile", "--target", target_name]
        subprocess.run(command, cwd=import_root, env=environment, check=True)
        cache_root = Path(directory, "duckdb-tree-kernels")
        shutil.copytree(cache_root, bundled_root, ignore=shutil.ignore_patterns("*.lock", "*.reference"))


if os.environ.get("DUCKDB_TREE_BUILD_KERNELS") == "1":
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    setup(
        distclass=PlatformDistribution, cmdclass={"build_py": BuildWithKernels}, setup_requires=project["dependencies"]
    )
else:
    setup()
