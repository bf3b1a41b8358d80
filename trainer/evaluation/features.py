"""The networks in whose features images are compared. Each says exactly what it is."""

import hashlib
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import UserError
from trainer.storage.hub_models import fetch
from trainer.text import cause

DINOV2 = "facebook/dinov2-small"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# torch-fidelity's release of the FID Inception is named after the start of its SHA-256.
STANDARD_INCEPTION_HASH = "6726825d"
BATCH = 16


@dataclass(frozen=True)
class FeatureNetwork:
    name: str
    fingerprint: str
    """Differs whenever the features would."""
    embed: Callable[[Tensor], Tensor]
    """From (B, 3, H, W) bytes."""

    @torch.no_grad()
    def features(self, pixels: np.ndarray) -> Tensor:
        return torch.cat([self.embed(as_rgb(part)).float().cpu() for part in torch.from_numpy(pixels).split(BATCH)])


def as_rgb(pixels: Tensor) -> Tensor:
    """Grey is repeated, and transparency is laid on white."""
    images = pixels.permute(0, 3, 1, 2)
    if images.shape[1] == 4:
        return torch.lerp(torch.tensor(255.0), images[:, :3].float(), images[:, 3:] / 255).round().byte()
    return images.expand(-1, 3, -1, -1)


def imagenet_input(images: Tensor, side: int) -> Tensor:
    """From bytes to what networks trained on ImageNet's statistics take."""
    mean, std = (torch.tensor(values, device=images.device).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
    return (F.interpolate(images / 255, (side, side), mode="bicubic", antialias=True).clamp(0, 1) - mean) / std


def weights_hash(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def dinov2_side(image_size: tuple[int, int]) -> int:
    """Small images are enlarged to 112 px only, at a quarter of the cost."""
    return 112 if max(image_size) <= 112 else 224


def dinov2(
    weights: str | None,
    image_size: tuple[int, int],
    device: torch.device,
    advice: str = "Offline, pass --weights with a folder that holds it",
) -> FeatureNetwork:
    """The class token, as in Stein et al. 2023."""
    from transformers import Dinov2Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        folder, _ = fetch(weights or DINOV2)
        model, report = Dinov2Model.from_pretrained(folder, use_safetensors=True, output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(f"it lacks {len(report['missing_keys'])} of DINOv2's weights")
    except (UserError, OSError, ValueError, RuntimeError) as error:
        raise UserError(f"cannot load DINOv2: {error}. {advice}") from None
    model = model.float().to(device).eval()
    side = dinov2_side(image_size)

    def embed(images: Tensor) -> Tensor:
        return model(pixel_values=imagenet_input(images.to(device), side)).pooler_output

    digest = weights_hash(model)
    source = f"weights {digest[:8]} from {Path(weights).name}" if weights else DINOV2
    return FeatureNetwork(f"DINOv2 ({source}) at {side} px", f"{digest}-{side}", embed)


def inception(weights: str | None, image_size: tuple[int, int], device: torch.device) -> FeatureNetwork:
    from torch_fidelity import FeatureExtractorInceptionV3

    try:
        checked, digest = None, STANDARD_INCEPTION_HASH
        if weights:
            # torch-fidelity would unpickle the file unchecked, so it gets a copy that holds only tensors.
            content, checked = Path(weights).read_bytes(), io.BytesIO()
            torch.save(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True), checked)
            checked.seek(0)
            digest = hashlib.sha256(content).hexdigest()[:8]
        model = FeatureExtractorInceptionV3(
            "inception", ["2048"], feature_extractor_weights_path=checked, verbose=False
        )
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        advice = "Offline, pass --weights with torch-fidelity's file"
        raise UserError(f"cannot load Inception: {cause(error)}. {advice}") from None
    model.to(device)
    kind = "standard FID weights" if digest == STANDARD_INCEPTION_HASH else f"non-standard weights {digest}"
    return FeatureNetwork(f"Inception-v3 ({kind})", weights_hash(model), lambda images: model(images.to(device))[0])


FEATURE_NETWORKS = {"dinov2": dinov2, "inception": inception}
