"""Muon for hidden matrices, and fused AdamW for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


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


class MuonAdamW(torch.optim.AdamW):
    """Muon for `matrices`, and fused AdamW for the rest. torch's Muon takes no convolutions and does not batch."""

    def __init__(
        self, trained: Mapping[str, nn.Parameter], matrices: Iterable[Tensor], matmul_dtype: torch.dtype, **adam: Any
    ) -> None:
        super().__init__(trained.values(), fused=True, **adam)
        self.trained, self.matmul_dtype = trained, matmul_dtype
        self.assign(matrices)

    def assign(self, matrices: Iterable[Tensor]) -> None:
        self.matrices_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in matrices:
            self.matrices_by_shape[matrix.shape].append(matrix)

    def moments(self) -> dict[str, Tensor]:
        states = {name: self.state.get(parameter, {}) for name, parameter in self.trained.items()}
        return {f"{name}.{key}": moment for name, state in states.items() for key, moment in state.items()}

    def load_moments(self, moments: Mapping[str, Tensor]) -> None:
        for name, moment in moments.items():
            owner, _, key = name.rpartition(".")
            parameter = self.trained[owner]
            # Fused Adam walks memory, so a moment must have its parameter's layout, which a file does not keep.
            like = parameter if moment.shape == parameter.shape else moment
            self.state[parameter][key] = torch.empty_like(like, device=parameter.device).copy_(moment)
        # A weight stays with the method that has trained it so far, even if the network's rule has changed since.
        matrices = {matrix for group in self.matrices_by_shape.values() for matrix in group}
        states = {each: self.state.get(each) for each in self.trained.values()}
        self.assign(each for each, state in states.items() if ("momentum" in state if state else each in matrices))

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
