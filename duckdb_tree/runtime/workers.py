"""Worker processes that fill the kernel cache. numba holds the GIL while it compiles, so threads would gain nothing.

Unlike those of `multiprocessing`, they never import the main module, and a daemonic process can start them.
"""

import atexit
import os
import subprocess
import sys
import threading
from collections.abc import Mapping

# The parent holds the other end of standard input, so reading it returns when the parent exits, even by SIGKILL.
# The pipe is first moved to another descriptor: on Windows, importing NumPy queries standard input, and so would wait
# for the pending read (https://github.com/numpy/numpy/issues/24290).
_PROLOGUE = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.SIG_IGN)
parent_pipe = os.dup(0)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

def exit_with_parent():
    os.read(parent_pipe, 1)
    os._exit(1)

threading.Thread(target=exit_with_parent, daemon=True).start()
import gc
gc.set_threshold(100_000)
"""


def start_worker(
    script: str, stderr: int = subprocess.DEVNULL, variables: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Run Python source in a process that has this one's import path, and does not outlive it.

    `variables` are added to its environment.
    """
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-c", _PROLOGUE + script]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=stderr, env=environment
    )

    def reap_worker() -> None:
        process.wait()
        if process.stdin:
            process.stdin.close()

    def stop_worker() -> None:
        process.kill()
        reaper.join()

    reaper = threading.Thread(target=reap_worker, daemon=True)
    reaper.start()
    atexit.register(stop_worker)
    return process
