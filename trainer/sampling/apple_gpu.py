"""The start-up check of Apple's GPU. Its backend lacks operators, and has given wrong gradients without an error."""

import math
from copy import deepcopy

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.diffusion.condition import Condition
from trainer.diffusion.denoiser import Denoiser, per_image
from trainer.errors import UserError
from trainer.sampling.conditions import random_condition
from trainer.sampling.pipeline import Pipeline
from trainer.text import cause

TOLERANCES = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}
"""Of a tensor's norm: several times what rounding does to our networks."""
SIGMAS = (0.3, 2.0)


@torch.inference_mode(False)  # which the caller of `trainer.load` may be in
@torch.enable_grad()
def check_against_cpu(model: Pipeline, device: torch.device) -> None:
    """Refuses `mps` unless the denoiser's output and gradients there are those of the CPU in fp32."""
    if device.type != "mps":
        return
    random, dtype = torch.Generator().manual_seed(0), model.denoiser.dtype
    denoiser = deepcopy(model.denoiser).cpu().eval()
    for parameter in denoiser.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
        if parameter.requires_grad and not parameter.any():  # a layer at zero would hide all that comes before it
            parameter.data.normal_(std=0.5 / math.sqrt(math.prod(parameter.shape[1:])), generator=random)
    clean, noise = torch.randn(2, len(SIGMAS), *model.shape, generator=random)
    inputs = clean / 2, noise, torch.tensor(SIGMAS), random_condition(model.config, model.classes, model.shape, 2)

    reference = deepcopy(denoiser)
    reference.dtype = torch.float32
    expected = output_and_gradients(reference, *inputs)
    try:
        found = output_and_gradients(denoiser.to(device), *tree_map_only(Tensor, lambda each: each.to(device), inputs))
    except (RuntimeError, TypeError) as error:  # a missing operator, or float64
        raise UserError(
            f"Apple's GPU cannot run this model, so pass --device cpu. torch said: {cause(error)}"
        ) from None
    floor = 1e-3 * max(each.norm() for each in expected.values())  # some gradients are nothing but rounding
    for name, wanted in expected.items():
        difference = (found.get(name, 0) - wanted).norm() / (wanted.norm() + floor)
        if wanted.isfinite().all() and not difference <= TOLERANCES[dtype]:
            raise UserError(
                f"on Apple's GPU, {name} differs from the CPU's by {difference:.0%}; "
                "pass --device cpu, or try another --precision or version of torch"
            )


def output_and_gradients(
    denoiser: Denoiser, clean: Tensor, noise: Tensor, sigma: Tensor, condition: Condition
) -> dict[str, Tensor]:
    error = denoiser.process.error(denoiser(clean + per_image(sigma) * noise, sigma, condition), clean, sigma)
    error.norm().backward()  # the gradients of a mean would underflow in fp16
    gradients = {name: each.grad for name, each in denoiser.named_parameters() if each.grad is not None}
    return {"the denoiser's output": error.detach().cpu()} | {
        f"the gradient of {name}": gradient.cpu() for name, gradient in gradients.items()
    }
