"""The weights and all that updates them."""

import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer import hardware
from trainer.config.run import Plan
from trainer.diffusion.denoiser import Denoiser
from trainer.errors import UserError
from trainer.models.network import hidden_matrices
from trainer.storage.checkpoint import Checkpoint
from trainer.training.average import WeightAverage
from trainer.training.dropout import use_keyed_dropout
from trainer.training.objective import Batch, Objective
from trainer.training.optimizer import MuonAdamW

Pass = tuple[Batch, Tensor]
"""A batch, and its examples' keys for dropout."""


class Loss(nn.Module):
    """The objective and the denoiser as the one module that DDP wraps, however often the one calls the other."""

    def __init__(self, denoiser: Denoiser, objective: Objective) -> None:
        super().__init__()
        self.denoiser, self.objective = denoiser, objective

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with torch.autocast(batch.clean.device.type, enabled=False):  # only the network runs in low precision
            losses = self.objective(self.denoiser, batch)
        if not (
            isinstance(losses, dict)
            and losses
            and all(torch.is_tensor(each) and not each.ndim for each in losses.values())
        ):
            raise UserError(
                f"{type(self.objective).__name__} must return a dict of losses, each a tensor of one number"
            )
        return losses if "loss" in losses else {"loss": torch.stack([*losses.values()]).sum()} | losses


class Learner:
    """The weights, their average and their optimizer, on the tuned path."""

    def __init__(self, denoiser: Denoiser, objective: Objective, plan: Plan, accelerator: Accelerator) -> None:
        device, options = accelerator.device, plan.optimizer
        self.denoiser, self.objective, self.accelerator, self.clip = denoiser, objective, accelerator, options.clip
        self.dropout_keys = use_keyed_dropout(denoiser)
        self.average = WeightAverage(denoiser.to(device), options.ema_length)  # its counters stay on the CPU
        objective.attach(denoiser)
        loss = Loss(denoiser, objective.to(device))
        named = {name.removeprefix("denoiser."): each for name, each in loss.named_parameters() if each.requires_grad}
        self.optimizer = MuonAdamW(
            named,
            hidden_matrices(denoiser.network) if options.kind == "muon" else [],
            matmul_dtype=torch.bfloat16 if plan.precision == "bf16" else torch.float32,
            lr=options.lr,
            betas=(options.beta1, options.beta2),
            weight_decay=options.weight_decay,
        )
        if (device.type == "cuda" if plan.compile is None else plan.compile) and hardware.compiler_works(device):
            # In place, which keeps the names of the weights.
            denoiser.network.compile(dynamic=False, mode="reduce-overhead" if plan.cuda_graphs else None)
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "`broadcast_buffers` is deprecated"
            )  # Accelerate has no other way to say it
            self.loss, self.scaled_optimizer = accelerator.prepare(loss, self.optimizer)
        # DDP has just given every rank the main rank's parameters, but neither its buffers nor its average.
        for buffer in loss.buffers() if accelerator.num_processes > 1 else ():
            torch.distributed.broadcast(buffer, src=0)
        self.average.ema_model.load_state_dict(denoiser.state_dict())

    def accumulate_gradients(self, passes: Sequence[Pass]) -> dict[str, Tensor]:
        """Returns this rank's mean losses, still on the device."""
        means: dict[str, Tensor] = {}
        for index, (batch, self.dropout_keys.current) in enumerate(passes, 1):
            with nullcontext() if index == len(passes) else self.accelerator.no_sync(self.loss):
                shares = {name: value / len(passes) for name, value in self.loss(batch).items()}
                self.accelerator.backward(shares["loss"])
            means |= {
                name: share.detach() + means[name] if name in means else share.detach()
                for name, share in shares.items()
            }
        return means

    def update(self, passes: Sequence[Pass], learning_rate: float) -> dict[str, Tensor] | None:
        """Returns the losses and the gradient's norm. If that is not finite, it changes nothing and returns None."""
        losses = self.accumulate_gradients(passes)
        norm = self.accelerator.clip_grad_norm_(self.optimizer.trained.values(), self.clip or math.inf)
        # The one scalar that a step reads from the device. Gradients are already averaged, so all ranks read the same.
        if is_finite := math.isfinite(norm.item()):
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.scaled_optimizer.step()
            self.average.update()
        elif self.accelerator.scaler:
            self.accelerator.scaler.update()
        self.scaled_optimizer.zero_grad()
        return losses | {"grad_norm": norm} if is_finite else None

    @property
    def modules(self) -> dict[str, nn.Module]:
        """By the prefix of their tensors in a checkpoint."""
        return {"model.": self.denoiser, "ema.": self.average.ema_model, "objective.": self.objective}

    def tensors(self) -> dict[str, Tensor]:
        states = {prefix: module.state_dict() for prefix, module in self.modules.items()}
        states["optimizer."] = self.optimizer.moments()
        return {prefix + name: tensor for prefix, state in states.items() for name, tensor in state.items()}

    def buffer_names(self) -> set[str]:
        """Those of `tensors` that no gradient trains."""
        return {prefix + name for prefix, module in self.modules.items() for name, _ in module.named_buffers()}

    def load(self, checkpoint: Checkpoint, updates: int) -> None:
        for prefix, module in self.modules.items():
            try:
                module.load_state_dict(checkpoint.tensors(prefix))
            except RuntimeError as error:
                raise UserError(f"{checkpoint.path} does not fit this network or objective: {error}") from None
        self.optimizer.load_moments(checkpoint.tensors("optimizer."))
        self.average.resume_after(updates)
        if self.accelerator.scaler and (scale := checkpoint.manifest["counters"]["loss_scaler"]):
            self.accelerator.scaler.load_state_dict(scale)
