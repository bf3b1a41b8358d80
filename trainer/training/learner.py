"""The weights and all that updates them."""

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
from trainer.storage.averages import LONGER, tracked_lengths
from trainer.storage.checkpoint import Checkpoint
from trainer.training.average import WeightAverage
from trainer.training.compiler import Compiler
from trainer.training.cuda_graphs import CudaGraphs, Part
from trainer.training.dropout import use_keyed_dropout
from trainer.training.exchange import Exchange
from trainer.training.guide import Snapshots
from trainer.training.loss_scale import LossScale
from trainer.training.objective import Batch, Denoising, Objective
from trainer.training.optimizer import Gradient, MuonAdamW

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
    """The weights, their averages and their optimizer. Nothing in an update waits for the device."""

    def __init__(
        self,
        denoiser: Denoiser,
        objective: Objective,
        plan: Plan,
        accelerator: Accelerator,
        compiler: Compiler,
        graphs: CudaGraphs,
    ) -> None:
        device, options = accelerator.device, plan.optimizer
        self.denoiser, self.objective = denoiser, objective
        self.dropout_keys = use_keyed_dropout(denoiser)
        self.lengths = tracked_lengths(options.ema_length)
        self.averages = {
            prefix: WeightAverage(denoiser.to(device), length) for prefix, length in self.lengths.items() if length
        }
        self.average = self.averages["ema."]
        objective.attach(denoiser)
        loss = Loss(denoiser, objective.to(device))
        named = {name.removeprefix("denoiser."): each for name, each in loss.named_parameters() if each.requires_grad}
        if any(each.is_complex() for each in named.values()):
            raise UserError("complex weights cannot be trained; store them as real ones, and use view_as_complex")
        self.optimizer = MuonAdamW(
            named,
            hidden_matrices(denoiser.network) if options.kind == "muon" else [],
            options,
            torch.bfloat16 if plan.precision == "bf16" else torch.float32,
            hardware.launch_flops(device, "bf16" if plan.precision == "bf16" else "fp32"),
        )
        self.loss_scale = LossScale(dynamic=plan.precision == "fp16").to(device)
        # Someone else's objective may branch on the step, or keep what it likes, so it stays plain Python.
        is_foreign = type(objective) is not Denoising
        self.autograd_settings = compiler.module(denoiser if is_foreign else loss, may_retain_graph=is_foreign)
        self.differentiate = graphs.replayed(self.gradient)
        self.descend = graphs.replayed(compiler.function(self.descent, same_on_all_ranks=True))
        self.exchange = Exchange(loss, accelerator, uses_ddp=not graphs.is_on, compresses=plan.compress_gradients)
        for average in self.averages.values():
            average.ema_model.load_state_dict(denoiser.state_dict())
        self.snapshots = Snapshots(self.average.ema_model) if plan.sampling.autoguidance != 1 else None
        self.tracked = {0.0: denoiser} | {self.lengths[key]: each.ema_model for key, each in self.averages.items()}

    def gradient(self, passes: Sequence[Pass]) -> tuple[Gradient, list[tuple[str, Tensor]]]:
        """Summed over the passes, and this rank's losses of each pass."""
        losses = []
        for index, (batch, keys) in enumerate(passes, 1):
            self.dropout_keys.set(keys)
            with self.autograd_settings, nullcontext() if index == len(passes) else self.exchange.paused():
                named = self.exchange.loss(batch)
                named["loss"].backward(self.loss_scale.scale)
            losses += [(name, value.detach().to(keys.device)) for name, value in named.items()]
        return self.optimizer.take_gradient(), losses

    def descent(self, gradient: Tensor, unused: frozenset[int], passes: int) -> Tensor:
        """All ranks have the same gradient, so they skip the same steps without having to agree."""
        norm = self.optimizer.step(gradient, unused, divisor=self.loss_scale.scale * passes)
        for average in self.averages.values():
            average.update(norm.isfinite())
        self.loss_scale.update(norm.isfinite())
        return norm

    def update(self, passes: Sequence[Pass], learning_rate: float) -> list[tuple[str, Tensor]]:
        """Returns the losses of each pass, and the gradient's norm. If that is not finite, no weight has changed."""
        self.optimizer.rate.fill_(learning_rate)
        gradient, losses = self.differentiate(passes)
        self.exchange.average(gradient.values)
        # Each new set of weights that have a gradient would be compiled again.
        descend: Part = self.descent if gradient.unused else self.descend
        return [*losses, ("grad_norm", descend(*gradient, len(passes)))]

    def copy_main_rank(self) -> None:
        averaged = (tensor for average in self.averages.values() for tensor in average.parameters())
        for tensor in (*self.optimizer.weights, *self.optimizer.buffers(), *averaged):
            torch.distributed.broadcast(tensor.detach(), src=0)

    @property
    def modules(self) -> dict[str, nn.Module]:
        """By the prefix of their tensors in a checkpoint."""
        averages = {prefix: average.ema_model for prefix, average in self.averages.items()}
        modules = {"model.": self.denoiser, **averages, "objective.": self.objective}
        return modules | ({"snapshots.": self.snapshots} if self.snapshots else {})

    def tensors(self) -> dict[str, Tensor]:
        states = {prefix: module.state_dict() for prefix, module in self.modules.items()}
        states["optimizer."] = self.optimizer.moments()
        return {prefix + name: tensor for prefix, state in states.items() for name, tensor in state.items()}

    def buffer_names(self) -> set[str]:
        """Those of `tensors` that no gradient trains."""
        return {prefix + name for prefix, module in self.modules.items() for name, _ in module.named_buffers()}

    def load_modules(self, checkpoint: Checkpoint) -> None:
        for prefix, module in self.modules.items():
            try:
                if (tensors := checkpoint.tensors(prefix)) or not isinstance(module, Snapshots):
                    module.load_state_dict(tensors)
                else:  # autoguidance has been turned on since
                    module.start_from(self.average.ema_model.state_dict())
            except RuntimeError as error:
                raise UserError(f"{checkpoint.path} does not fit this network or objective: {error}") from None

    def load(self, checkpoint: Checkpoint, updates: int) -> None:
        if not self.snapshots and checkpoint.tensors("snapshots.guide."):  # it may be turned on again
            self.snapshots = Snapshots(self.average.ema_model)
        if LONGER in self.averages and not checkpoint.tensors(LONGER):
            # The run is older than format 6, and an average cannot begin halfway.
            del self.averages[LONGER], self.tracked[self.lengths[LONGER]]
        self.load_modules(checkpoint)
        self.optimizer.load_moments(checkpoint.tensors("optimizer."), updates)
        for average in self.averages.values():
            average.step.fill_(updates)
        self.loss_scale.load(checkpoint.manifest["counters"]["loss_scaler"])
