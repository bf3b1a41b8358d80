"""The networks in whose features images are compared. Each says exactly what it is."""

import hashlib
import io
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.data.ranges import as_bytes
from trainer.errors import UserError
from trainer.storage.hub_models import at_hand, fetch
from trainer.text import HUB_ID, cause

DINOV2, LARGE_DINOV2 = "facebook/dinov2-small", "facebook/dinov2-large"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# torch-fidelity's release of the FID Inception is named after the start of its SHA-256.
STANDARD_INCEPTION_HASH = "6726825d"
BATCH, GPU_BATCH, PUBLISHED_SIDE = 16, 128, 224


@dataclass(frozen=True)
class FeatureNetwork:
    name: str
    fingerprint: str
    """Differs whenever the features would."""
    embed: Callable[[Tensor], Tensor]
    """From (B, 3, H, W) bytes."""
    batch: int = BATCH
    distance: str = "FD"
    """What the Fréchet distance is called in its features. Only Inception's is the FID."""

    @torch.no_grad()
    def features(self, pixels: np.ndarray, interrupt: Callable[[], None] = lambda: None) -> Tensor:
        """`interrupt` is called before each batch, and may raise."""
        parts = []
        for part in torch.from_numpy(pixels).split(self.batch):
            interrupt()
            parts.append(self.embed(as_rgb(part)).float().cpu())
        return torch.cat(parts)


def batch_on(device: torch.device) -> int:
    return GPU_BATCH if device.type == "cuda" else BATCH


def as_rgb(pixels: Tensor | np.ndarray) -> Tensor:
    """Grey is repeated, and transparency is laid on white. Deep images become their previews."""
    images = torch.as_tensor(as_bytes(np.asarray(pixels))).permute(0, 3, 1, 2)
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
    is_large: bool = False,
) -> FeatureNetwork:
    """The class token, as in Stein et al. 2023."""
    name = weights or (LARGE_DINOV2 if is_large else DINOV2)
    try:
        is_on_hub = not weights and re.fullmatch(HUB_ID, name)
        folder = (is_on_hub and at_hand(name)) or fetch(name)[0]

        from transformers import Dinov2Model  # which takes seconds, so only once there are weights
        from transformers.utils import logging

        logging.disable_progress_bar()
        logging.set_verbosity_error()
        model, report = Dinov2Model.from_pretrained(folder, use_safetensors=True, output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(f"it lacks {len(report['missing_keys'])} of DINOv2's weights")
    except (UserError, OSError, ValueError, RuntimeError) as error:
        raise UserError(f"cannot load DINOv2: {error}. {advice}") from None
    model = model.float().to(device).eval()
    side = PUBLISHED_SIDE if is_large else dinov2_side(image_size)

    def embed(images: Tensor) -> Tensor:
        return model(pixel_values=imagenet_input(images.to(device), side)).pooler_output

    digest = weights_hash(model)
    source = f"weights {digest[:8]} from {Path(weights).name}" if weights else name
    return FeatureNetwork(f"DINOv2 ({source}) at {side} px", f"{digest}-{side}", embed, batch_on(device))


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

    def embed(images: Tensor) -> Tensor:
        return model(images.to(device))[0]

    return FeatureNetwork(f"Inception-v3 ({kind})", weights_hash(model), embed, batch_on(device), "FID")


FEATURE_NETWORKS: dict[str, Callable[[str | None, tuple[int, int], torch.device], FeatureNetwork]] = {
    "dinov2": dinov2,
    "dinov2-large": partial(dinov2, is_large=True),
    "inception": inception,
}
