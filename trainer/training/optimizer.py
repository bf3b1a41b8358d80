"""Muon for hidden matrices, and fused AdamW for the rest."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

# Smaller matrices, such as those that touch pixels or classes, train better under Adam.
SMALLEST_MUON_SIDE = 32
ADAM_ONLY = ("embedding", "modulation", "stem", "head")


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings the singular values of each wide matrix near 1, by the Newton-Schulz iteration of Jordan et al. 2024."""
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def as_rows(tensor: Tensor) -> Tensor:
    """One row per output; a view of a channels_last filter."""
    return tensor.movedim(1, -1).flatten(1)


def is_hidden_matrix(name: str, parameter: Tensor) -> bool:
    is_large = parameter.ndim > 1 and min(as_rows(parameter).shape) >= SMALLEST_MUON_SIDE
    return is_large and not any(part in name for part in ADAM_ONLY)


class MuonAdamW(torch.optim.AdamW):
    """With `muon` off this is fused AdamW. torch's own Muon takes no convolutions and does not batch its iterations."""

    def __init__(self, model: nn.Module, muon: bool, matmul_dtype: torch.dtype, **adam: Any) -> None:
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        super().__init__(trained.values(), fused=True, **adam)
        self.matmul_dtype = matmul_dtype
        self.matrices_by_shape: dict[torch.Size, list[nn.Parameter]] = defaultdict(list)
        for name, parameter in trained.items():
            if muon and is_hidden_matrix(name, parameter):
                self.matrices_by_shape[parameter.shape].append(parameter)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for matrices in self.matrices_by_shape.values():
            if used := [matrix for matrix in matrices if matrix.grad is not None]:
                self.muon_step(used)
        super().step()

    def muon_step(self, matrices: list[Any]) -> None:
        group = self.param_groups[0]
        momentum = group["betas"][0]
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - momentum)
        nesterov = torch.stack([as_rows(each) for each in torch._foreach_lerp(gradients, momenta, momentum)])

        _, rows, columns = nesterov.shape
        update = orthogonalised(nesterov.mT if rows > columns else nesterov, self.matmul_dtype).float()
        update = update.mT if rows > columns else update
        update = update.reshape(-1, *matrices[0].movedim(1, -1).shape).movedim(-1, 2)
        if group["weight_decay"]:
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        # This factor gives the update AdamW's size, so that both share a learning rate (Liu et al. 2025).
        torch._foreach_add_(matrices, update.unbind(), alpha=-group["lr"] * 0.2 * max(rows, columns) ** 0.5)
        for matrix in matrices:
            matrix.grad = None  # which hides it from AdamW
