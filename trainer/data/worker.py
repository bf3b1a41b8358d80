"""A decoding process, and the handle to one.

It is a plain subprocess on pipes. A fork is unsafe beside a trainer's threads, and multiprocessing's spawn would run
the user's script again. It ends when its input closes, so it cannot outlive its parent.
"""

import json
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, NamedTuple

from trainer.data.entries import look_of
from trainer.data.framing import Framing
from trainer.text import cause


class Decoded(NamedTuple):
    look: int
    remarks: int
    pixels: bytes


def send(stream: IO[bytes], facts: Any, blobs: Sequence[bytes]) -> None:
    stream.write(json.dumps([facts, [len(blob) for blob in blobs]]).encode() + b"\n" + b"".join(blobs))
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[Any, list[bytes]]:
    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError
    facts, sizes = json.loads(line)
    blobs = [stream.read(size) for size in sizes]
    if sum(map(len, blobs)) != sum(sizes):
        raise EOFError
    return facts, blobs


class Worker:
    """Starts its process when first needed, and again after a crash."""

    def __init__(self, framing: Framing) -> None:
        self.framing = framing
        self.process: Any = None

    def decode(self, contents: Sequence[bytes]) -> list[Decoded | str]:
        """For each file, its pixels or the reason why it has none."""
        if not contents:
            return []
        try:
            return self.ask(contents)
        except (EOFError, BrokenPipeError):
            self.stop()
        if len(contents) > 1:
            return [result for content in contents for result in self.decode([content])]
        with suppress(EOFError, BrokenPipeError):  # once more, lest a file be blamed for a kill from outside
            return self.ask(contents)
        self.stop()
        return ["the decoder crashed on it, or ran out of memory"]

    def ask(self, contents: Sequence[bytes]) -> list[Decoded | str]:
        process = self.process or self.start()
        send(process.stdin, asdict(self.framing), contents)
        answers = zip(*receive(process.stdout), strict=True)
        return [facts if isinstance(facts, str) else Decoded(facts[0], facts[1], blob) for facts, blob in answers]

    def start(self) -> Any:
        search_path = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent to act on
        )
        if not self.process.stdout.readline():
            raise RuntimeError("an image decoding process failed to start")
        return self.process

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def serve() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # launchers signal every descendant; the parent decides when to stop
    from trainer.data.decode import decode

    # C libraries chatter about odd files. What matters reaches the report, with the file's name.
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "wb")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

    def attempt(content: bytes, framing: Framing) -> tuple[Any, bytes]:
        try:
            pixels, remarks = decode(content, framing)
        except Exception as error:  # damaged files raise errors of every type
            return cause(error), b""
        return [look_of(pixels), remarks], pixels.tobytes()

    with suppress(EOFError, BrokenPipeError):
        send(answers, "ready", [])
        while True:
            settings, contents = receive(sys.stdin.buffer)
            framing = Framing(**settings)
            facts, blobs = zip(*(attempt(content, framing) for content in contents), strict=True)
            send(answers, facts, blobs)


if __name__ == "__main__":
    serve()
