"""Reasons to stop early: a signal, a file, a deadline, or a launcher that has gone."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Self

from trainer.config.training import StopConfig
from trainer.errors import StoppedError
from trainer.launcher import launcher
from trainer.training.objective import Denoising
from trainer.training.trainer import Trainer

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
SECONDS_BETWEEN_LOOKS = 0.25  # at the file system, which may be a slow shared one


class StopRequest:
    """This rank's own view. While entered, signals ask for a stop instead of ending the process."""

    def __init__(self, options: StopConfig, stop_file: Path, started: float) -> None:
        self.files = [stop_file, *([Path(options.file)] if options.file else [])]
        self.deadline = started + 60 * options.minutes if options.minutes else None
        self.launcher = os.getppid() if launcher() else None
        self.noticed: str | None = None
        self.signal: signal.Signals | None = None
        self.next_look = 0.0

    def __enter__(self) -> Self:
        # An ignored hang-up stays ignored: that is what nohup asked for.
        heeded = [number for number in SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
        is_allowed = threading.current_thread() is threading.main_thread()
        self.handlers = {number: signal.signal(number, self.on_signal) for number in heeded if is_allowed}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self.signal = signal.Signals(number)
        self.noticed = self.signal.name

    def reason(self) -> str | None:
        if not self.noticed and time.monotonic() >= self.next_look:
            self.next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
            if self.launcher not in (None, os.getppid()):
                self.noticed = "the launcher's end"
            elif self.deadline and time.time() >= self.deadline:
                self.noticed = "the deadline"
            elif any(file.exists() for file in self.files):
                self.noticed = "the stop file"
        return self.noticed

    @contextmanager
    def interrupting(self, trainer: Trainer) -> Iterator[None]:
        """Lets a stop abandon Imago's own sampling at any network call, and some steps between any two layers."""

        def check(*hook_arguments: object) -> None:
            if (trainer.ranks.is_agreeing or trainer.is_stepping) and (reason := self.reason()):
                raise StoppedError(reason)

        # One step of a lone CPU process can outlast the 5 s that TERM leaves it. No weight changes before its end, but
        # a running statistic or an objective's own state could.
        network, is_alone = trainer.denoiser.network, trainer.ranks.count == 1 and trainer.model.device.type == "cpu"
        stored_buffers = network.state_dict().keys() & dict(network.named_buffers())
        is_stateless = type(trainer.objective) is Denoising and not stored_buffers
        with ExitStack() as hooks:
            hooks.enter_context(trainer.model.denoiser.register_forward_pre_hook(check))
            if is_alone and is_stateless and not trainer.compiler.is_on:
                for module in trainer.denoiser.modules():
                    hooks.enter_context(module.register_forward_pre_hook(check))
                for parameter in trainer.learner.optimizer.trained.values():
                    hooks.enter_context(parameter.register_hook(check))
            yield
