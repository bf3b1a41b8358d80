"""Which images have a twin in a set: a copy, a mirror image, or the same picture saved again.

Images are projected onto the set's main directions, which can only bring them closer. A k-d tree over those leaves few
pairs to compare in full, so the answer is exact without comparing all with all.
"""

import numpy as np
import torch
from torch import Tensor

from trainer.data.batches import Examples
from trainer.data.neighbours import chunks, nearest, thumbnails, twin_distance

SIDE, ROUNDING = 16, 0.02
DIRECTIONS, IMAGES_TO_FIND_THEM, LEAF_IMAGES, QUERIES_AT_ONCE = 32, 256, 512, 4096


def symmetric(pixels: Tensor) -> Tensor:
    """The part of each thumbnail that it shares with its mirror image."""
    small = thumbnails(pixels, SIDE) / 255 - 0.5
    return (small + small.flip(2)).flatten(1) / 2


class TwinSearch:
    def __init__(self, images: Examples) -> None:
        self.images, self.radius = images, twin_distance(images, SIDE) + ROUNDING
        some = symmetric(images.spread(IMAGES_TO_FIND_THEM).gather())
        self.directions = torch.linalg.svd(some - some.mean(0), full_matrices=False).Vh[:DIRECTIONS].T
        self.points = self.projected(images)

    def projected(self, examples: Examples) -> Tensor:
        return torch.cat([symmetric(examples.gather(chunk)) @ self.directions for chunk in chunks(examples)])

    def has_twin(self, queries: Examples) -> np.ndarray:
        """An image of the set itself is not its own twin."""
        points, found = self.projected(queries), np.zeros(len(queries), bool)
        own = queries.rows if queries.array is self.images.array else np.full(len(queries), -1)
        reach = self.radius + ROUNDING

        def compare(asking: np.ndarray, among: np.ndarray) -> None:
            is_itself = own[asking, None] == self.images.rows[among]
            is_near = (torch.cdist(points[asking], self.points[among]) <= reach).numpy() & ~is_itself
            if is_near.any():
                asking, among = asking[is_near.any(axis=1)], among[is_near.any(axis=0)]
                distances, codes = nearest(queries.subset(asking), self.images.subset(among), 2, SIDE)
                is_other = self.images.rows[among[codes.numpy() // 2]] != own[asking, None]
                found[asking] = ((distances.numpy() <= self.radius) & is_other).any(axis=1)

        def search(asking: np.ndarray, among: np.ndarray) -> None:
            if not len(asking := asking[~found[asking]]):
                return
            if len(among) <= LEAF_IMAGES:
                for start in range(0, len(asking), QUERIES_AT_ONCE):
                    compare(asking[start : start + QUERIES_AT_ONCE], among)
                return
            axis, half = int(self.points[among[:: len(among) // LEAF_IMAGES]].var(0).argmax()), len(among) // 2
            values = self.points[:, axis].numpy()
            among = among[np.argpartition(values[among], half)]
            beyond = points[:, axis].numpy()[asking] - values[among[half]]
            search(asking[beyond <= reach], among[:half])
            search(asking[beyond >= -reach], among[half:])

        search(np.arange(len(queries)), np.arange(len(self.images)))
        return found
