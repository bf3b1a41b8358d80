"""Latents of a run's images and of their mirror images, encoded once, by all ranks together."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch

from trainer.data.batches import Examples, LatentExamples
from trainer.data.cache import cache_file, caching, require_space
from trainer.data.image_set import ImageSet
from trainer.evaluation.features import weights_hash
from trainer.models.codecs import Autoencoder, Codec
from trainer.ranks import Ranks

IMAGES_PER_CHUNK = 8


def encoded(ranks: Ranks, codec: Codec, examples: Examples, images: ImageSet, device: torch.device) -> Examples:
    """What the model diffuses. The key is the run's own images, so photos added to the folder change nothing."""
    if not isinstance(codec, Autoencoder) or not len(examples):
        return examples
    height, width, channels = images.pixels.shape[1:]
    shape = (len(examples), 2, *codec.shape(channels, (height, width)))
    hashes = images.ids[examples.rows].tobytes() + images.looks[examples.rows].tobytes()
    hashes += np.array(images.range or ()).tobytes()
    path = cache_file("latents", weights_hash(codec).encode(), hashes, f"{shape} {codec.scale} {codec.shift}".encode())

    @torch.no_grad()
    def encode(chunk: Sequence[int]) -> np.ndarray:
        views = examples.views(examples.gather(np.asarray(chunk)).to(device))
        return torch.stack([codec.encode(view) for view in views], dim=1).half().cpu().numpy()

    if not all(ranks.gathered(path.exists())):
        ranks.each(lambda: require_space(path.parent, 2 * int(np.prod(shape))))
        with ExitStack() as stack:
            # One writer on each node, since nodes need not share a cache.
            is_writer = os.environ.get("LOCAL_RANK", "0") == "0"
            file = stack.enter_context(stack.enter_context(caching(path)).open("wb")) if is_writer else None
            for latents in ranks.mapped(encode, len(examples), IMAGES_PER_CHUNK, "Encoding"):
                if file:
                    file.write(latents.tobytes())
        ranks.gathered(None)
    return LatentExamples(np.memmap(path, np.float16, "r", shape=shape), np.arange(len(examples)), examples.labels)
