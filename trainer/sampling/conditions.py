"""From classes, attributes, captions and images to the condition that a denoiser takes."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.config.run import Config
from trainer.data import attributes
from trainer.data.augmentation import AUGMENTATIONS
from trainer.data.batches import Examples
from trainer.data.degradation import MASK_DRAWS, enlarged, random_masks, shrunk, with_holes
from trainer.data.entries import content_id
from trainer.data.order import Purpose, generator
from trainer.diffusion.attribute_tokens import AttributeTokens
from trainer.diffusion.condition import Condition, joined
from trainer.models.codecs import Codec

Columns = Mapping[str, Tensor]
"""Of a batch, as `Examples.columns` has them."""


def condition_names(config: Config, classes: Sequence[str]) -> list[Hashable]:
    """What each entry of the vector stands for: a class, a column's value, or an augmentation."""
    augmentations = range(AUGMENTATIONS if config.diffusion.augment else 0)
    return [*classes, *attributes.entry_names(config.condition.attributes), *augmentations]


def takes_guidance(config: Config, class_count: int) -> bool:
    """Classifier-free guidance needs classes, attributes or text, which training must sometimes have hidden."""
    return bool(class_count or config.condition.cell_columns) and config.diffusion.label_dropout > 0


def attribute_tokens(config: Config, classes: Sequence[str], width: int) -> AttributeTokens:
    """A value's code follows from its name, so a fine-tune knows those that its source did."""
    names = condition_names(config, classes)
    randoms = (np.random.default_rng(content_id(repr(name).encode())) for name in names)
    codes = np.stack([random.standard_normal(width, np.float32) for random in randoms])
    owners = [name[0] if isinstance(name, tuple) else None for name in names]
    columns = [[owner == column for owner in owners] for column in config.condition.attributes]
    return AttributeTokens(torch.from_numpy(codes), torch.tensor(columns).float())


def image_channels(config: Config, diffused: int) -> int:
    """Of the image that the denoiser is given, where what is diffused has so many."""
    options = config.condition
    if options.image and not config.model.autoencoder:
        return options.channels or 3
    if options.inpaint:
        return diffused + 1  # for the mask
    return diffused if options.takes_image else 0


def condition_of(
    config: Config,
    classes: Sequence[str],
    columns: Columns,
    image: Tensor | None = None,
    augmentation: Tensor | None = None,
) -> Condition:
    labels = columns["label"]
    entries = [(labels[:, None] == torch.arange(len(classes), device=labels.device)).float()]
    if config.condition.columns:
        entries += attributes.weights(config.condition.attributes, columns["attributes"])
    if config.diffusion.augment:
        entries.append(entries[0].new_zeros(len(labels), AUGMENTATIONS) if augmentation is None else augmentation)
    vector = torch.cat(entries, dim=1) if len(entries) > 1 else entries[0]
    return joined(vector, image, columns["tokens"].float() if config.condition.text else None)


def random_condition(config: Config, classes: Sequence[str], shape: tuple[int, ...], count: int) -> Condition:
    """Of the right shapes, for checks and traces."""
    options, random = config.condition, torch.Generator().manual_seed(0)
    image = torch.randn(count, image_channels(config, shape[0]), *shape[1:], generator=random) / 2
    return joined(
        torch.rand(count, len(condition_names(config, classes)), generator=random),
        image if options.takes_image else None,
        torch.randn(count, 3, options.token_width, generator=random) if options.token_width else None,
    )


def training_image(config: Config, clean: Tensor, paired: Tensor | None, columns: Columns) -> Tensor | None:
    """The image that goes with each example. `clean` and `paired` are as they are diffused, and changed alike."""
    options = config.condition
    if paired is None and options.upscale:
        return enlarged(shrunk(clean, options.upscale), options.upscale)
    if options.inpaint:
        return with_holes(clean, random_masks(columns["mask_draws"], *clean.shape[2:]))
    return paired


def sampling_image(config: Config, codec: Codec, pixels: Tensor, masks: Tensor | None) -> Tensor:
    """The same from a user's pixels in [-1, 1]. A latent that a hole touches is unknown as a whole."""
    options = config.condition
    image = codec.encode(enlarged(pixels, options.upscale) if options.upscale else pixels)
    return image if masks is None else with_holes(image, F.max_pool2d(masks, codec.stride))


def fixed_columns(config: Config, examples: Examples, indices: np.ndarray, device: torch.device) -> dict[str, Tensor]:
    """For measuring: an example has the same holes in every run and at every step."""
    columns = examples.columns(indices)
    if config.condition.inpaint:
        randoms = (generator(0, Purpose.EVALUATION, 0, index) for index in indices.tolist())
        columns["mask_draws"] = np.stack([random.random(MASK_DRAWS, np.float32) for random in randoms])
    return {name: torch.from_numpy(column).to(device) for name, column in columns.items()}


def unchanged(config: Config, examples: Examples, columns: Columns) -> tuple[Tensor, Tensor | None]:
    """The clean images, neither mirrored nor augmented, and the images that go with them."""
    clean = examples.clean(columns["image"])
    return clean, training_image(config, clean, examples.clean_pair(columns), columns)


def inputs_of(config: Config, stride: int, examples: Examples, columns: Columns) -> tuple[Tensor, Tensor | None]:
    """What a user would give for these examples of pixels: the images, and for inpainting their masks."""
    options, clean = config.condition, examples.clean(columns["image"])
    if options.inpaint:
        masks = random_masks(columns["mask_draws"], *(side // stride for side in clean.shape[2:]))
        return clean, F.interpolate(masks, scale_factor=stride)
    paired = examples.clean_pair(columns)
    return shrunk(clean, options.upscale or 1) if paired is None else paired, None
