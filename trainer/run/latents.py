"""Latents of a run's images and of their mirror images, encoded once, by all ranks together."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from trainer.data.batches import Examples, LatentExamples
from trainer.data.cache import cache_file, caching, require_space
from trainer.data.degradation import enlarged, shrunk
from trainer.data.image_set import ImageSet
from trainer.evaluation.features import weights_hash
from trainer.models.codecs import Autoencoder, Codec
from trainer.ranks import Ranks

IMAGES_PER_CHUNK = 8


def cached_array(
    ranks: Ranks, path: Path, shape: tuple[int, ...], parts: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """A float16 array in the cache. Unless every node has it already, all ranks go through its `parts`."""
    if not all(ranks.gathered(path.exists())):
        ranks.each(lambda: require_space(path.parent, 2 * math.prod(shape)))
        with ExitStack() as stack:
            # One writer on each node, since nodes need not share a cache.
            is_writer = os.environ.get("LOCAL_RANK", "0") == "0"
            file = stack.enter_context(stack.enter_context(caching(path)).open("wb")) if is_writer else None
            for part in parts():
                if file:
                    file.write(part.tobytes())
        ranks.gathered(None)
    return np.memmap(path, np.float16, "r", shape=shape)


def encoded(
    ranks: Ranks,
    codec: Codec,
    examples: Examples,
    images: ImageSet,
    device: torch.device,
    pairs: ImageSet | None = None,
    upscale: int | None = None,
) -> Examples:
    """What the model diffuses. An upscaler's inputs become pairs here, since a latent cannot be shrunk."""
    if not isinstance(codec, Autoencoder) or not len(examples):
        return examples
    paired = latents_of(ranks, codec, examples, images, device, upscale) if upscale else None
    if examples.paired is not None and pairs is not None:
        paired = latents_of(ranks, codec, examples.paired, pairs, device)
    latents = latents_of(ranks, codec, examples, images, device)
    return replace(latents, others=examples.others, paired=paired, captions=examples.captions)


def latents_of(
    ranks: Ranks, codec: Autoencoder, examples: Examples, images: ImageSet, device: torch.device, blur: int = 1
) -> Examples:
    """Cached by the run's own images, so photos added to the folder change nothing."""
    height, width, channels = images.pixels.shape[1:]
    shape = (len(examples), 2, *codec.shape(channels, (height, width)))
    hashes = images.ids[examples.rows].tobytes() + images.looks[examples.rows].tobytes()
    hashes += np.array(images.range or ()).tobytes() + (f"blurred {blur}".encode() if blur > 1 else b"")
    path = cache_file("latents", weights_hash(codec).encode(), hashes, f"{shape} {codec.scale} {codec.shift}".encode())

    @torch.no_grad()
    def encode(chunk: Sequence[int]) -> np.ndarray:
        views = examples.views(examples.gather(np.asarray(chunk)).to(device))
        latents = [codec.encode(enlarged(shrunk(view, blur), blur) if blur > 1 else view) for view in views]
        return torch.stack(latents, dim=1).half().cpu().numpy()

    array = cached_array(ranks, path, shape, lambda: ranks.mapped(encode, len(examples), IMAGES_PER_CHUNK, "Encoding"))
    return LatentExamples(array, np.arange(len(examples)), examples.labels)
