"""A decoding process, and the handle to one.

It is a plain subprocess on pipes. A fork is unsafe beside a trainer's threads, and multiprocessing's spawn would run
the user's script again. It ends when its input closes, so it cannot outlive its parent.
"""

import os
import pickle
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from trainer.data.entries import Decoded
from trainer.data.framing import Framing
from trainer.text import cause

if TYPE_CHECKING:
    from trainer.data.cutting import Row

CRASHED = "the decoder crashed on it, or ran out of memory"
DIED = (EOFError, BrokenPipeError, pickle.UnpicklingError)  # the last if it died in the middle of a message


def attempt(content: bytes, framing: Framing) -> Decoded | str:
    from trainer.data.bands import decode_bands
    from trainer.data.decode import decode

    try:
        return Decoded.of(*(decode_bands if framing.depth else decode)(content, framing))
    except Exception as error:  # damaged files raise errors of every type
        return cause(error)


def attempt_cutting(content: bytes, framing: Framing) -> "Iterator[Row | str]":
    from trainer.data.cutting import cut

    try:
        yield from cut(content, framing)
    except Exception as error:
        yield cause(error)


def send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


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
        except DIED:
            self.stop()
        if len(contents) > 1:
            return [result for content in contents for result in self.decode([content])]
        with suppress(*DIED):  # once more, lest a file be blamed for a kill from outside
            return self.ask(contents)
        self.stop()
        return [CRASHED]

    def ask(self, contents: Sequence[bytes]) -> list[Decoded | str]:
        process = self.process or self.start()
        send(process.stdin, (self.framing, contents))
        return pickle.load(process.stdout)

    def cut(self, content: bytes) -> "Iterator[Row | str]":
        """Starts on the file at once. Its rows of patches wait in the pipe, and a reason ends them if it is faulty."""
        process = self.process or self.start()
        with suppress(*DIED):
            send(process.stdin, (self.framing, [content]))

        def rows() -> "Iterator[Row | str]":
            try:
                yield from iter(lambda: pickle.load(process.stdout), None)
            except DIED:
                self.stop()
                yield CRASHED

        return rows()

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
    # C libraries chatter about odd files. What matters reaches the report, with the file's name.
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "wb")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

    with suppress(*DIED):
        os.write(answers.fileno(), b"ready\n")
        while True:
            framing, contents = pickle.load(sys.stdin.buffer)
            if framing.fit == "patches":
                for answer in chain(attempt_cutting(contents[0], framing), [None]):
                    send(answers, answer)
            else:
                send(answers, [attempt(content, framing) for content in contents])


if __name__ == "__main__":
    serve()
