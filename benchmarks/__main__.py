"""Run suites, each in a process of its own, so that a failure or a timeout loses no other suite's results."""

import argparse
import compileall
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time

import psutil

from benchmarks.harness import find_checkouts
from benchmarks.recording import THREAD_COUNT
from benchmarks.suites import ESTIMATED_SECONDS_BY_SUITE, run_suite


def run_suite_process(suite, timeout_seconds):
    """Return whether the suite succeeded."""
    process = multiprocessing.get_context("spawn").Process(target=run_suite, args=[suite])
    process.start()
    process.join(timeout_seconds)
    if process.is_alive():
        print(f"{suite} exceeded its timeout of {timeout_seconds} s.", file=sys.stderr)
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.join()
    return process.exitcode == 0


def main():
    estimates = ESTIMATED_SECONDS_BY_SUITE
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Print Markdown tables, and store them in benchmarks/results/.",
        epilog=f"Estimated seconds on two cores: {', '.join(f'{name} {time}' for name, time in estimates.items())}.",
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", choices=estimates, help="by default all")
    parser.add_argument("--skip", nargs="+", default=[], metavar="SUITE", choices=estimates)
    parser.add_argument("--timeout-factor", type=float, help="stop a suite after this multiple of its estimate")
    arguments = parser.parse_args()
    suites = [suite for suite in arguments.suites or estimates if suite not in arguments.skip]

    for checkout in find_checkouts().values():  # as an installation would, since some suites time the import
        compileall.compile_dir(checkout / "duckdb_tree", quiet=1)
    failed_suites = []
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {"TMPDIR": directory, "OMP_NUM_THREADS": str(THREAD_COUNT)}
        for index, suite in enumerate(suites):
            remaining_minutes = sum(estimates[name] for name in suites[index:]) / 60
            print(f"## {suite}\n\nAbout {remaining_minutes:.0f} minutes remain at full scale.\n", flush=True)
            start = time.monotonic()
            timeout_seconds = arguments.timeout_factor and arguments.timeout_factor * estimates[suite]
            if not run_suite_process(suite, timeout_seconds):
                failed_suites.append(suite)
            print(f"{suite} took {time.monotonic() - start:.0f} s; its estimate is {estimates[suite]} s.\n", flush=True)
    if failed_suites:
        sys.exit(f"These suites failed: {' '.join(failed_suites)}")


if __name__ == "__main__":
    main()
