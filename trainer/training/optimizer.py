"""Muon for hidden matrices, and AdamW for the rest, as one update that never waits for the device."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config.training import OptimizerPlan

ADAM_EPSILON = 1e-8
Stack = list[nn.Parameter]
"""Matrices of one shape."""


class Gradient(NamedTuple):
    values: Tensor
    """Of the optimizer's `weights`, end to end."""
    unused: frozenset[int]
    """The places among them of those that the loss did not reach."""


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings the singular values of each wide matrix near 1, by the Newton-Schulz iteration of Jordan et al. 2024."""
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def flat(tensor: Tensor) -> Tensor:
    """Output by output; a view of a channels_last filter."""
    return (tensor.movedim(1, -1) if tensor.ndim > 2 else tensor).reshape(-1)


def shaped(values: Tensor, like: Tensor) -> Tensor:
    """The way back from `flat`."""
    if like.ndim <= 2:
        return values.view(like.shape)
    return values.view(len(like), *like.shape[2:], like.shape[1]).movedim(-1, 1)


def padded_sides(stacks: Sequence[Stack]) -> tuple[int, int]:
    """Of the smallest wide matrix that holds each of them."""
    sides = [sorted((len(first), first.numel() // len(first))) for first, *_ in stacks]
    return max([short for short, _ in sides]), max([long for _, long in sides])


def batched(stacks: Iterable[Stack], launch_flops: float) -> list[list[Stack]]:
    """Zeros around a matrix change nothing, so shapes share their products where that saves time."""

    def cost(batch: list[Stack]) -> float:
        short, long = padded_sides(batch)
        return 3 * launch_flops + sum(map(len, batch)) * (4 * short**2 * long + 2 * short**3)

    batches: list[list[Stack]] = []
    for stack in sorted(stacks, key=lambda stack: padded_sides([stack])):
        if batches and cost([*batches[-1], stack]) < cost(batches[-1]) + cost([stack]):
            batches[-1].append(stack)
        else:
            batches.append([stack])
    return batches


class MuonAdamW(nn.Module):
    """The moments of all weights lie end to end, Muon's first, so that a few kernels update them all.

    torch's own optimizers take a kernel for each few tensors, and can skip a step only by asking the host.
    """

    first: Tensor
    second: Tensor
    updates: Tensor
    rate: Tensor

    def __init__(
        self,
        trained: Mapping[str, nn.Parameter],
        matrices: Iterable[nn.Parameter],
        options: OptimizerPlan,
        matmul_dtype: torch.dtype = torch.float32,
        launch_flops: float = 0,
    ) -> None:
        """`launch_flops` is the arithmetic that the device could do while the host launches one kernel."""
        super().__init__()
        self.trained, self.matmul_dtype, self.launch_flops = trained, matmul_dtype, launch_flops
        self.betas, self.weight_decay, self.clip = (options.beta1, options.beta2), options.weight_decay, options.clip
        device = next(iter(trained.values())).device
        self.register_buffer("updates", torch.tensor(0, device=device))
        self.register_buffer("rate", torch.tensor(0.0, device=device))
        self.assign(set(matrices))

    def assign(self, matrices: set[nn.Parameter]) -> None:
        stacks: dict[torch.Size, Stack] = defaultdict(list)
        for weight in self.trained.values():
            if weight in matrices:
                stacks[weight.shape].append(weight)
        self.batches = batched(stacks.values(), self.launch_flops)
        self.matrices = list(chain(*chain(*self.batches)))
        self.others = [weight for weight in self.trained.values() if weight not in matrices]
        self.weights = self.matrices + self.others
        self.register_buffer("first", self.rate.new_zeros(sum(weight.numel() for weight in self.weights)))
        self.register_buffer("second", self.rate.new_zeros(sum(weight.numel() for weight in self.others)))

    def moments(self) -> dict[str, Tensor]:
        """Views, under the names that torch's optimizers give them."""
        names = {weight: name for name, weight in self.trained.items()}
        keys = ["momentum"] * len(self.matrices) + ["exp_avg"] * len(self.others) + ["exp_avg_sq"] * len(self.others)
        views = per_weight(self.first, self.weights) + per_weight(self.second, self.others)
        owners = self.weights + self.others
        return {f"{names[weight]}.{key}": view for weight, key, view in zip(owners, keys, views, strict=True)} | {
            f"{names[weight]}.step": self.updates.float() for weight in self.others
        }

    def load_moments(self, stored: Mapping[str, Tensor], updates: int) -> None:
        # A weight stays with the method that has trained it so far, even if the network's rule has changed since.
        by_rule = set(self.matrices)
        self.assign(
            {
                weight
                for name, weight in self.trained.items()
                if f"{name}.momentum" in stored or (weight in by_rule and f"{name}.exp_avg" not in stored)
            }
        )
        self.updates.fill_(updates)
        for name, moment in self.moments().items():
            if name in stored:
                moment.copy_(stored[name])

    def take_gradient(self) -> Gradient:
        """Leaves the weights without one."""
        unused = frozenset(index for index, weight in enumerate(self.weights) if weight.grad is None)
        parts = [flat(torch.zeros_like(weight) if weight.grad is None else weight.grad) for weight in self.weights]
        for weight in self.weights:
            weight.grad = None
        return Gradient(torch.cat(parts), unused)

    @torch.no_grad()
    def step(self, gradient: Tensor, unused: frozenset[int], divisor: Tensor) -> Tensor:
        """Takes a gradient that is `divisor` times too large. Returns its norm; unless finite, nothing moves."""
        gradient = gradient.float() / divisor
        norm = gradient.square().sum().sqrt()
        is_finite = norm.isfinite()
        if self.clip:
            gradient = gradient * (self.clip / (norm + 1e-6)).clamp(max=1)
        gradient, rate = torch.where(is_finite, gradient, 0), self.rate * is_finite

        self.updates += is_finite
        end, moves = len(self.first) - len(self.second), is_finite
        if unused:  # such a weight keeps its moments
            sizes = enumerate(weight.numel() for weight in self.weights)
            moves = torch.cat([(is_finite & (index not in unused)).expand(size) for index, size in sizes])
        self.first.lerp_(gradient, (1 - self.betas[0]) * moves)
        self.second.lerp_(gradient[end:].square(), (1 - self.betas[1]) * (moves[end:] if moves.ndim else moves))
        changes = self.muon(gradient[:end].lerp(self.first[:end], self.betas[0]), rate)
        changes += self.adam(self.first[end:], rate)

        used = [index for index in range(len(self.weights)) if index not in unused]
        weights: list[Tensor] = [self.weights[index] for index in used]
        if self.weight_decay:
            torch._foreach_mul_(weights, 1 - rate * self.weight_decay)
        torch._foreach_sub_(weights, [changes[index] for index in used])
        return norm

    def adam(self, first: Tensor, rate: Tensor) -> list[Tensor]:
        """Kingma and Ba 2015, algorithm 1."""
        first_bias, second_bias = (1 - beta ** self.updates.clamp(min=1) for beta in self.betas)
        change = rate / first_bias * first / ((self.second / second_bias).sqrt() + ADAM_EPSILON)
        return per_weight(change, self.others)

    def muon(self, nesterov: Tensor, rate: Tensor) -> list[Tensor]:
        changes, start = [], 0
        for batch in self.batches:
            (short, long), wide = padded_sides(batch), []
            for stack in batch:
                x = nesterov[start : (start := start + len(stack) * stack[0].numel())]
                x = x.view(len(stack), len(stack[0]), -1)
                wide.append(x.mT if x.shape[1] > x.shape[2] else x)
            together = torch.cat([F.pad(x, (0, long - x.shape[2], 0, short - x.shape[1])) for x in wide])
            results = orthogonalised(together, self.matmul_dtype).split([len(stack) for stack in batch])
            for stack, x, result in zip(batch, wide, results, strict=True):
                _, rows, columns = x.shape
                # This factor gives the update AdamW's size, so that both share a learning rate (Liu et al. 2025).
                change = result[:, :rows, :columns].float() * (rate * 0.2 * columns**0.5)
                changes += per_weight((change if rows == len(stack[0]) else change.mT).reshape(-1), stack)
        return changes


def per_weight(values: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Views of values that lie end to end, each in the shape of its weight."""
    parts = values.split([weight.numel() for weight in weights])
    return [shaped(part, weight) for part, weight in zip(parts, weights, strict=True)]
