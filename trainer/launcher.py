"""The `accelerate launch` or `torchrun` that may have started this process, and the environment that it gave."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


def launcher() -> psutil.Process | None:
    is_launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    return psutil.Process().parent() if is_launched else None


def has_launchers_default_threads() -> bool:
    """Unless told otherwise the launcher allows one thread, which would leave a CPU mostly idle."""
    parent = launcher()
    if parent is None:
        return False
    try:
        flags = [argument for argument in parent.cmdline() if argument.startswith("--num") and "threads" in argument]
        return not flags and "OMP_NUM_THREADS" not in parent.environ()
    except psutil.AccessDenied:  # macOS may hide even a parent's
        return os.environ.get("OMP_NUM_THREADS") == "1"


@contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """Sets the variables that have a value. Afterwards all of them are as before, whoever has set them since."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update({name: value for name, value in values.items() if value})
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
