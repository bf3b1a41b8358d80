"""What a network can tell the trainer about itself, besides being called."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import nn

Options = Mapping[str, Any]
"""A network's options by the names in its constructor, as far as they are set."""
# Smaller matrices, such as those that touch pixels, train better under Adam.
SMALLEST_MUON_SIDE = 32
MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.MultiheadAttention)


class Size(NamedTuple):
    """A larger network learns more from each image, but only once it has seen enough, of enough different ones."""

    options: Options
    images_seen: float = 0
    distinct_images: int = 0


class Network(nn.Module):
    """Is built as `cls(inputs=, outputs=, conditions=, **options)` and called as `network(x, time, condition)`.

    x is (B, inputs, H, W), time is (B,), condition is (B, conditions), and the result is (B, outputs, H, W).
    For text, it is also built with `token_width=` and called with `tokens=`, (B, T, token_width).
    """

    WEIGHTS_PER_LEVEL: ClassVar[int] = 100
    """For each unit of `depth`, as a multiple of the level's width squared."""

    @classmethod
    def sizes(cls, height: int, width: int, options: Options) -> Sequence[Size]:
        """From small to large. A new run takes the last that its budget and data earn, for the options left open."""
        return [Size({})]

    @classmethod
    def side_multiple(cls, options: Options) -> int:
        """What the height and the width of its input must be multiples of."""
        return 1

    @classmethod
    def check(cls, options: Options) -> None:
        """Raises UserError for options that do not fit each other. Those that a size will settle may be missing."""

    @classmethod
    def flops(cls, height: int, width: int, options: Options) -> float:
        """Roughly, for one image, forward and backward: 6 for each weight and position that it is applied at."""
        patches = height * width / options.get("patch", 1) ** 2
        weights = sum(channels**2 / 4**level for level, channels in enumerate(options.get("widths", [64])))
        return 6 * cls.WEIGHTS_PER_LEVEL * options.get("depth", 2) * weights * patches

    def adam_layers(self) -> Iterable[nn.Module]:
        """The layers that Muon must leave to Adam: those at the ends, and those that carry the condition."""
        return outer_layers(self)


def outer_layers(network: nn.Module) -> list[nn.Module]:
    layers: list[nn.Module] = [layer for layer in network.modules() if isinstance(layer, MATRIX_LAYERS)]
    return layers[:1] + layers[-1:]


def hidden_matrices(network: nn.Module) -> list[nn.Parameter]:
    """What Muon trains. Tables and free parameters are no linear maps, so they never qualify."""
    excluded = network.adam_layers() if isinstance(network, Network) else outer_layers(network)
    for_adam = {parameter for layer in excluded for parameter in layer.parameters()}
    layers = (layer for layer in network.modules() if isinstance(layer, MATRIX_LAYERS))
    weights = {weight for layer in layers for weight in layer.parameters(recurse=False)} - for_adam
    return [each for each in network.parameters() if each in weights and is_large_matrix(each)]


def is_large_matrix(weight: nn.Parameter) -> bool:
    return weight.ndim > 1 and min(len(weight), weight[0].numel()) >= SMALLEST_MUON_SIDE


def level_widths(widths: Sequence[int], levels: int) -> list[int]:
    """The last width repeats as often as needed."""
    return [widths[min(level, len(widths) - 1)] for level in range(levels)]


def levels_for(patches: int) -> int:
    """Halving down to between 4 and 7 a side."""
    return max(1, (patches // 4).bit_length())
