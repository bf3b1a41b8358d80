"""The training loop, and its step."""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from trainer import hardware
from trainer.config.run import Plan
from trainer.data.batches import Examples
from trainer.data.order import Purpose, derived_seed
from trainer.data.stream import Draws, Stream
from trainer.diffusion.denoiser import Denoiser
from trainer.errors import StoppedError
from trainer.models.codecs import Codec
from trainer.ranks import Ranks
from trainer.sampling.averages import Averages
from trainer.sampling.pipeline import Pipeline
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.run_folder import Row
from trainer.training.callback import Callback, checked_figures, named_callbacks, stored_state
from trainer.training.clock import UNTIMED_STEPS, Clock
from trainer.training.compiler import Compiler
from trainer.training.cuda_graphs import CudaGraphs
from trainer.training.dropout import set_dropout_rate
from trainer.training.guide import is_snapshot
from trainer.training.learner import Learner
from trainer.training.losses import MOST_UNREAD_STEPS, Losses
from trainer.training.objective import Denoising, Objective
from trainer.training.passes import Passes
from trainer.training.schedule import Schedule


class Trainer:
    """Trains a denoiser towards an objective. Saving, logging and all else between the steps is a callback's work."""

    def __init__(
        self,
        denoiser: Denoiser,
        objective: Objective,
        examples: Examples,
        plan: Plan,
        callbacks: Sequence[Callback],
        accelerator: Accelerator,
        ranks: Ranks,
        codec: Codec,
        classes: tuple[str, ...] = (),
        passes: int = 1,
        compiles: bool = False,
        replays: bool = False,
    ) -> None:
        self.denoiser, self.objective, self.examples, self.plan = denoiser, objective, examples, plan
        self.callbacks, self.accelerator, self.ranks = callbacks, accelerator, ranks
        device, size = accelerator.device, plan.batch // ranks.count
        share = slice(ranks.index * size, (ranks.index + 1) * size)
        self.compiler, self.graphs = Compiler(compiles), CudaGraphs(replays)
        self.passes = Passes(examples, plan, classes, share, passes, device, self.compiler, self.graphs)
        flip, hiding = plan.dataset.flip, plan.diffusion.label_dropout
        self.stream = Stream(examples, plan.batch, device, share, plan.seed, flip, hiding, self.passes.uniforms)
        self.learner = Learner(denoiser, objective, plan, accelerator, self.compiler, self.graphs)
        guide = self.learner.snapshots.guide if self.learner.snapshots else None
        averages = Averages(plan.optimizer.ema_length, self.learner.tracked)
        self.model = Pipeline(self.learner.average.ema_model, codec, plan, classes, guide, averages=averages)
        """Samples from the averaged weights."""
        self.step = self.first_step = 0
        self.losses, self.schedule, self.clock = Losses(), Schedule(), Clock()
        self.is_stepping = False
        self.stop_reason: str | None = None
        self.states_before: dict[int, Any] = {}
        """Of the callbacks that have run at this step, by their `id`."""
        self.regularize(0.0)

    @property
    def is_main(self) -> bool:
        return self.ranks.is_main

    @property
    def is_finished(self) -> bool:
        return self.plan.steps is not None and self.step >= self.plan.steps

    def train(self, recorded: Row | None = None) -> None:
        """`recorded` is the row of a restored checkpoint's step, if its callbacks had all run."""
        with ExitStack() as stack:
            for callback in self.callbacks:
                stack.enter_context(callback.running(self))
            stack.enter_context(self.memory_advice())
            try:
                if self.step and not self.stop_reason:
                    self.run_callbacks(recorded)
                    self.stop_reason = None  # or a callback that stopped the run at this step would do so for ever
                batches = stack.enter_context(closing(self.batches()))
                while not (self.is_finished or self.stop_reason):
                    with self.clock.timing("data"):
                        draws = next(batches)
                    with self.clock.timing("steps"):
                        self.advance(draws)
                    self.schedule.spend(self.clock.lap(), is_counted=self.step > self.first_step + UNTIMED_STEPS)
                    if self.is_finished or len(self.losses.unread) >= MOST_UNREAD_STEPS:
                        self.read_losses(is_last=self.is_finished)
                    self.run_callbacks()
            except (StoppedError, KeyboardInterrupt) as stopped:
                self.stop_reason, self.is_stepping = str(stopped) or "an interrupt", False

    def run_callbacks(self, recorded: Row | None = None) -> None:
        """With a `recorded` row, this only brings the callbacks that have a state up to date."""
        row: Row = {}
        callbacks = [callback for callback in self.callbacks if callback.has_state] if recorded else self.callbacks
        for callback in callbacks:
            if callback.is_due(self):
                self.states_before[id(callback)] = stored_state(callback)
                if not callback.is_built_in:
                    self.seed_torch(Purpose.CALLBACKS)
                with self.clock.timing(type(callback).__name__.lower()):
                    row |= checked_figures(callback, callback.run(self))
        if row := recorded or (row and {"step": self.step} | row):
            with self.clock.timing("log"):
                for callback in callbacks:
                    self.states_before.setdefault(id(callback), stored_state(callback))
                    callback.on_row(self, row)

    def seed_torch(self, purpose: Purpose) -> None:
        """For whatever randomness someone else's code has."""
        seed = derived_seed(self.plan.seed, purpose, self.step, self.ranks.index)
        torch.default_generator.manual_seed(seed)
        hardware.global_generator(self.accelerator.device).manual_seed(seed)

    def batches(self) -> Generator[Draws, None, None]:
        return self.stream.from_step(self.step)

    def advance(self, draws: Draws) -> None:
        """The step. It only queues work for the device; `read_losses` finds out later how that went."""
        self.is_stepping = True
        self.compiler.begin_step()
        passes = self.passes.of(draws, self.step)
        self.seed_torch(Purpose.GLOBAL)
        figures = self.learner.update(passes, self.learning_rate(self.step))
        if self.step % self.plan.log.every == 0:
            self.losses.window = {}
        self.step, self.states_before, self.is_stepping = self.step + 1, {}, False
        self.losses.add(self.step, figures)
        if self.learner.snapshots and is_snapshot(self.step):
            self.learner.snapshots.take(self.model.denoiser)
        if self.compiler.is_new:
            if self.compiler.settle(self.ranks):
                self.learner.copy_main_rank()
            if not self.compiler.is_on:
                self.graphs.forget()  # a part that ran compiled has yet to warm up its eager kernels

    def learning_rate(self, step: int) -> float:
        return self.plan.optimizer.lr * self.schedule.factor(self.plan, step)

    def read_losses(self, is_last: bool = False) -> Losses:
        """Waits for the device, and raises if training has diverged. All ranks must call it."""
        with self.clock.timing("steps"):
            self.losses.read(self.ranks, watched="loss" if type(self.objective) is Denoising else "denoising")
        self.losses.check(self.step, is_last, may_skip=self.learner.loss_scale.dynamic)
        return self.losses

    def stop(self, reason: str = "a callback") -> None:
        """Saves and ends this launch after this step's callbacks. Call it on all ranks."""
        self.stop_reason = None if self.is_finished else reason

    def end_at(self, steps: int) -> None:
        before, self.plan = self.plan, self.plan.updated({"steps": steps})
        self.schedule.move_end(before, self.plan, self.step)

    def regularize(self, strength: float) -> None:
        """From 0 to 1, for whichever of dropout and augmentation is `auto`."""
        self.regularization = strength
        self.graphs.forget()  # uncompiled, the step leaves out whichever is at 0
        self.passes.set_augmentation(self.plan.diffusion.augment_at(strength))
        if self.plan.model.dropout == "auto":
            set_dropout_rate(self.denoiser, self.plan.model.dropout_at(strength))

    def shared_pixels(
        self, indices: Sequence[int], seed: int, model: Pipeline | None = None, **sampling: Any
    ) -> list[np.ndarray]:
        """Samples, drawn by all ranks. They get whole batches, since a GPU is no quicker with less than one."""
        size = self.model.batch_size
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]
        return list(chain(*self.ranks.dealt(partial((model or self.model).levels, seed=seed, **sampling), batches)))

    def memory_advice(self) -> AbstractContextManager[None]:
        return hardware.memory_advice(
            f"training at --batch {self.plan.batch}. Lower --batch, or keep it and pass "
            f"--accumulate {2 * self.passes.count}, which trains the same model in smaller passes."
        )

    def counters(self) -> dict[str, Any]:
        """All that a checkpoint holds besides tensors. Callbacks are as they were before they ran at this step."""
        named = named_callbacks(self.callbacks)
        states = {name: self.states_before.get(id(each), stored_state(each)) for name, each in named.items()}
        return {
            "losses": self.losses.stored(),
            "schedule": self.schedule.stored(),
            "regularization": self.regularization,
            "loss_scaler": self.learner.loss_scale.stored(),
            "callbacks": {name: state for name, state in states.items() if state},
        }

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """To the checkpoint's step, if there is one."""
        if self.ranks.count > 2 and not self.graphs.is_on:
            # DDP regroups its gradients after the first pass, which changes the order in which three or more ranks
            # add them. With that pass spent here, a resumed run adds as the uninterrupted one did.
            self.compiler.begin_step()
            self.learner.gradient(self.passes.of(next(self.batches()), self.step))
        if checkpoint is None:
            return
        counters = checkpoint.manifest["counters"]
        self.step = self.first_step = checkpoint.step
        self.losses, self.schedule = Losses.of(counters), Schedule.of(checkpoint)
        self.schedule.change_budget(checkpoint.config, self.plan, self.step)
        self.regularize(counters.get("regularization", 0.0))
        self.learner.load(checkpoint, updates=self.step - self.losses.skipped)
        self.graphs.forget()
        for name, callback in named_callbacks(self.callbacks).items():
            if state := counters.get("callbacks", {}).get(name):
                callback.load_state_dict(state)
