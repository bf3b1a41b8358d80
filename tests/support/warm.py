"""Commands in processes that are forked from one with torch imported, which saves each of them several seconds.

They are for tests that need a process or several ranks, but are not about starting or ending. Those use `completed`.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[2]  # not imported, since each process imports this file, and should import Imago itself
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["accelerate.commands.launch", "torch._dynamo", "torch.distributed.run"])
# torchrun, which Accelerate calls, then forks its ranks too.
FORKED_RANKS = {"PET_RUN_PATH": "1", "PET_START_METHOD": "fork"}


def run_module(arguments, environment, outputs):
    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(environment | FORKED_RANKS)
    for descriptor, file in enumerate(outputs, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = arguments
    try:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # which multiprocessing would skip


def forked(command):
    """`python -m MODULE ...`, which has to succeed. What it launches must be named as a file, not as a module."""
    assert command[:2] == [sys.executable, "-m"]
    with TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = context.Process(target=run_module, args=([*map(str, command[2:])], dict(os.environ), outputs))
        process.start()
        process.join(900)
        process.terminate()
        result = subprocess.CompletedProcess(command, process.exitcode, *(file.read_text() for file in outputs))
    assert result.returncode == 0, result.stderr
    return result
