"""The training crop that is nearest to an image, at any offset. A model of patches can copy a crop that no patch is.

Small grey sketches of the crops, a sixteenth of a patch apart, give a few places. Each is then searched pixel by pixel.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.data.batches import Examples
from trainer.data.patches import windows_at

STEPS, PLACES = 16, 3
VALUES_AT_ONCE, MOST_PATCHES_IN_MEMORY = 2**22, 250_000


def grey(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).float().mean(3) / 255 - 0.5


def offset_errors(canvases: Tensor, images: Tensor) -> Tensor:
    """(N, H + 1, W + 1): each image's squared distance to every window of its canvas, by the correlation theorem."""
    (height, width), size = images.shape[1:], canvases.shape[1:]
    centre = images.mean(dim=(1, 2), keepdim=True)  # so that little cancels
    canvases, images = canvases - centre, images - centre

    def correlated(first: Tensor, second: Tensor) -> Tensor:
        return torch.fft.rfft2(first) * torch.fft.rfft2(second, size).conj()

    spectrum = correlated(canvases**2, torch.ones_like(images[:1])) - 2 * correlated(canvases, images)
    return torch.fft.irfft2(spectrum, size)[:, : height + 1, : width + 1] + images.square().sum((1, 2), keepdim=True)


def beyond(errors: Tensor, reach: np.ndarray) -> Tensor:
    """Which offsets of (N, rows, columns) lie further than (N, 2) allows."""
    down, across = (
        torch.arange(length) > torch.from_numpy(reach[:, [axis]]) for axis, length in enumerate(errors.shape[1:])
    )
    return down[:, :, None] | across[:, None]


class CropSearch:
    def __init__(self, patches: Examples, device: torch.device | str, interrupt: Callable[[], None]) -> None:
        assert patches.neighbours
        self.patches, self.neighbours, self.interrupt = patches, patches.neighbours, interrupt
        self.device = device if torch.device(device).type == "cuda" else "cpu"
        self.size = np.array(patches.array.shape[1:3])
        self.steps = np.minimum(STEPS, self.size)

    def canvases(self, indices: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Together, these hold every crop."""
        near = self.neighbours[indices]
        return near.joined(self.patches.array, near.possible(np.ones((len(near.rows), 2), np.int64)))

    def blurred(self, images: Tensor, patches: int) -> Tensor:
        """Of images that are so many patches across."""
        return F.avg_pool2d(F.adaptive_avg_pool2d(images[:, None], (patches * self.steps).tolist()), 2, 1)

    def small_canvases(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        at_once = int(np.clip(VALUES_AT_ONCE // (4 * self.patches.array[0].size), 1, 64))
        for start in range(0, len(self.patches), at_once):
            canvases, reach = self.canvases(slice(start, start + at_once))
            yield self.blurred(grey(canvases), 2).half(), reach * self.steps // self.size

    @cached_property
    def kept(self) -> list[tuple[Tensor, np.ndarray]]:
        return list(self.small_canvases()) if len(self.patches) <= MOST_PATCHES_IN_MEMORY else []

    def places(self, images: Tensor, own: np.ndarray) -> np.ndarray:
        """(N, PLACES), each 2·index + mirrored."""
        sketches = torch.stack([self.blurred(view, 1)[:, 0, ::2, ::2] for view in (images, images.flip(2))], dim=1)
        sketches, kernel = sketches.to(self.device), sketches.shape[2:]
        best, start = sketches.new_empty(len(images), 0), 0
        codes, around = best.long(), np.where(own[:, None] < 0, -1, self.neighbours.rows[own].reshape(-1, 9))
        for small, reach in self.kept or self.small_canvases():
            self.interrupt()
            windows = F.unfold(small.to(self.device).float(), kernel, dilation=2)
            lengths = windows.square().sum(1).view(len(small), *(2 * self.steps - 1 - 2 * (np.array(kernel) - 1)))
            lengths = lengths.masked_fill(beyond(lengths, reach).to(self.device), torch.inf).flatten()
            windows = windows.mT.flatten(0, 1)
            parts = sketches.flatten(0, 1).flatten(1).split(max(1, VALUES_AT_ONCE // len(windows)))
            errors = [
                torch.addmm(lengths, part, windows.T, alpha=-2).view(len(part), len(small), -1).amin(2)
                for part in parts
            ]
            is_own = (around[:, :, None] == self.patches.rows[start : start + len(small)]).any(axis=1)
            found = torch.cat(errors).view(len(images), 2, -1).mT
            found = found.masked_fill(torch.from_numpy(is_own[..., None]).to(self.device), torch.inf).flatten(1)
            new = torch.arange(2 * start, 2 * (start := start + len(small)), device=self.device)
            best, chosen = torch.cat([best, found], dim=1).topk(min(PLACES, 2 * start), largest=False)
            codes = torch.cat([codes, new.expand(len(images), -1)], dim=1).gather(1, chosen)
        return codes.cpu().numpy()

    def nearest(self, pixels: np.ndarray, own: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The crops, mirrored where that is nearer, and their codes. `own` is each image's index as a patch, or -1."""
        images = grey(pixels)
        places = self.places(images, np.full(len(pixels), -1) if own is None else own)
        crops, codes = [], []
        for image, found in zip(images, places, strict=True):
            self.interrupt()
            canvases, reach = self.canvases(found // 2)
            errors = offset_errors(
                grey(canvases), torch.stack([image.flip(1) if code % 2 else image for code in found])
            )
            errors = errors.masked_fill(beyond(errors, reach), torch.inf)
            place, *corner = np.unravel_index(int(errors.argmin()), errors.shape)
            (crop,) = windows_at(canvases[[place]], np.array([corner]))
            crops.append(crop[:, ::-1] if found[place] % 2 else crop)
            codes.append(found[place])
        return np.stack(crops), np.array(codes)
