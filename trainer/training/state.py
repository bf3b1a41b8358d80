"""Everything that a training step changes, and the step itself."""

import math
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from accelerate import Accelerator
from ema_pytorch import EMA
from torch import Tensor, nn

from trainer.config.run import Config
from trainer.data.augmentation import augmented, whole_shifts
from trainer.data.batches import Batch, Examples
from trainer.data.order import Purpose, derived_seed
from trainer.diffusion.denoiser import Denoiser, denoising_loss, per_image
from trainer.pipeline import Pipeline, condition_of
from trainer.ranks import Ranks
from trainer.storage.checkpoint import Checkpoint
from trainer.training.divergence import MOST_BAD_STEPS, LossWatch
from trainer.training.dropout import DropoutKeys, set_dropout_rate
from trainer.training.schedule import Schedule
from trainer.training.window import LossWindow


@dataclass
class TrainState:
    config: Config
    accelerator: Accelerator
    denoiser: Denoiser
    prepared: nn.Module
    """The denoiser as Accelerate wrapped it."""
    optimizer: torch.optim.Optimizer
    ema: EMA
    pipeline: Pipeline
    """Samples from the EMA weights."""
    examples: Examples
    dropout_keys: DropoutKeys
    passes: int
    window: LossWindow = field(default_factory=LossWindow)
    watch: LossWatch = field(default_factory=LossWatch)
    schedule: Schedule = field(default_factory=Schedule)
    regularization: float = 0.0
    """From 0 to 1: the strength of whichever of dropout and augmentation is `auto`."""
    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0

    def __post_init__(self) -> None:
        self.regularize(self.regularization)

    @property
    def is_finished(self) -> bool:
        return self.config.steps is not None and self.step >= self.config.steps

    def learning_rate(self, step: int) -> float:
        assert self.config.optimizer.lr
        return self.config.optimizer.lr * self.schedule.factor(self.config, step)

    def end_at(self, steps: int) -> None:
        before, self.config = self.config, self.config.updated({"steps": steps})
        self.schedule.move_end(before, self.config, self.step)

    def regularize(self, strength: float) -> None:
        self.regularization = strength
        if self.config.model.dropout == "auto" and self.config.model.kind != "custom":
            set_dropout_rate(self.denoiser, self.config.model.dropout_at(strength))

    def read_losses(self, ranks: Ranks) -> None:
        """This waits for the device, so it is done now and then. All ranks must call it."""
        self.watch.add(self.window.collect(ranks))

    def divergence(self, is_last: bool) -> str | None:
        """What has gone wrong, if anything. At the last step, there is no time left to recover."""
        skipped, high = self.skipped_in_a_row, self.watch.high_in_a_row
        if skipped >= MOST_BAD_STEPS or (is_last and skipped > 1 and not self.accelerator.scaler):
            return f"no gradient has been finite from step {self.step - skipped + 1} to step {self.step}"
        if high >= MOST_BAD_STEPS or (is_last and self.watch.is_exploding):
            return f"the loss has exploded to {self.watch.latest:.3g} in the {high} steps up to step {self.step}"
        return None

    def advance(self, batch: Batch) -> None:
        if self.config.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if self.step % self.config.log.every == 0:
            self.window = LossWindow()
        loss = self.accumulate_gradients(batch)
        # The one scalar that a step reads from the device. Gradients are already averaged, so all ranks read the same.
        norm = self.accelerator.clip_grad_norm_(
            self.denoiser.parameters(), self.config.optimizer.clip or math.inf
        ).item()
        if math.isfinite(norm):
            for group in self.optimizer.param_groups:
                group["lr"] = self.learning_rate(self.step)
            self.optimizer.step()
            self.ema.update()
            self.window.add(loss, norm)
            self.skipped_in_a_row = 0
        else:
            if self.accelerator.scaler:
                self.accelerator.scaler.update()
            self.skipped += 1
            self.skipped_in_a_row += 1
        self.optimizer.zero_grad()
        self.step += 1

    def accumulate_gradients(self, batch: Batch) -> Tensor:
        """Returns this rank's mean loss, still on the device."""
        passes, rank = self.passes, self.accelerator.process_index
        noise = self.global_noise().chunk(self.accelerator.num_processes)[rank].chunk(passes)
        # For whatever randomness someone else's network has besides nn.Dropout.
        self.global_generator.manual_seed(derived_seed(self.config.seed, Purpose.GLOBAL, self.step, rank))
        losses = []
        for index, parts in enumerate(zip(*(tensor.chunk(passes) for tensor in batch), strict=True)):
            with nullcontext() if index == passes - 1 else self.accelerator.no_sync(self.prepared):
                loss = self.loss(Batch(*parts), noise[index]) / passes
                self.accelerator.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def loss(self, batch: Batch, noise: Tensor) -> Tensor:
        clean, augmentation = self.examples.clean(batch.stored, batch.flip), None
        if chance := self.config.diffusion.augment_at(self.regularization):
            augmentation = batch.augmentation(chance)
            if self.config.model.autoencoder and self.config.diffusion.augment == "auto":
                augmentation = whole_shifts(augmentation, *clean.shape[2:])
            clean = augmented(clean, augmentation)
        condition = condition_of(self.config, self.pipeline.classes, batch.label, augmentation)
        sigma = self.denoiser.process.training_sigma(batch.quantile)
        self.dropout_keys.current = batch.dropout_key
        estimate = self.prepared(clean + per_image(sigma) * noise, sigma, condition)
        return denoising_loss(self.denoiser.process, estimate, clean, sigma, self.config.diffusion.loss)

    def global_noise(self) -> Tensor:
        """Every rank draws the whole batch's noise, which costs less than a generator per image would."""
        assert self.config.batch
        self.global_generator.manual_seed(derived_seed(self.config.seed, Purpose.NOISE, self.step))
        return torch.randn(self.config.batch, *self.pipeline.shape, device=self.accelerator.device)

    @property
    def global_generator(self) -> torch.Generator:
        device = self.accelerator.device
        return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"model.{name}": tensor for name, tensor in self.denoiser.state_dict().items()}
        tensors |= {f"ema.{name}": tensor for name, tensor in self.pipeline.denoiser.state_dict().items()}
        for name, parameter in self.denoiser.named_parameters():
            moments = self.optimizer.state.get(parameter, {})
            tensors |= {f"optimizer.{name}.{key}": tensor for key, tensor in moments.items()}
        return tensors

    def counters(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        return {
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
            "losses": list(self.window.losses),
            "gradient_norms": list(self.window.norms),
            "loss_scaler": scaler.state_dict() if scaler else None,
            "loss_watch": asdict(self.watch),
            "schedule": self.schedule.stored(),
            "regularization": self.regularization,
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        step, counters = checkpoint.step, checkpoint.manifest["counters"]
        self.step, self.skipped, self.skipped_in_a_row = step, counters["skipped"], counters["skipped_in_a_row"]
        self.window = LossWindow([*counters["losses"]], [*counters["gradient_norms"]])
        self.watch = LossWatch(**counters.get("loss_watch", {}))
        self.schedule = Schedule.of(checkpoint)
        self.schedule.change_budget(checkpoint.config, self.config, step)
        self.regularize(counters.get("regularization", 0.0))
        self.denoiser.load_state_dict(checkpoint.tensors("model."))
        self.pipeline.denoiser.load_state_dict(checkpoint.tensors("ema."))
        self.ema.step.fill_(step - self.skipped)
        self.ema.initted.fill_(step > self.skipped)
        for name, tensor in checkpoint.tensors("optimizer.").items():
            owner, _, key = name.rpartition(".")
            parameter = self.denoiser.get_parameter(owner)
            # Fused Adam walks memory, so a moment must have its parameter's layout, which a file does not keep.
            like = parameter if tensor.shape == parameter.shape else tensor
            self.optimizer.state[parameter][key] = torch.empty_like(like, device=parameter.device).copy_(tensor)
        if self.accelerator.scaler and counters["loss_scaler"]:
            self.accelerator.scaler.load_state_dict(counters["loss_scaler"])
