"""Finds samples that are near-copies of a training image, with no download.

A small distance alone proves nothing, since a blurry sample is near everything. A copy is much nearer to one training
image than to that image's rivals (Carlini et al. 2023, section 5.1), so the score is the distance to the nearest over
the mean distance to the next ten. Real images that the model has not seen show what score is normal.

Samples are compared twice: as they are, and once a shift, a zoom and a change of colours have been undone. For a
model of patches, they are also compared with the crops between the patches.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from trainer.data.batches import Examples
from trainer.data.classes import evenly_by_class, members
from trainer.data.neighbours import TWIN_SHARE, nearest, shrunk, twin_distance
from trainer.data.sheets import sheet
from trainer.evaluation.alignment import LEAST_SIDE, AlignedSearch, lattice
from trainer.evaluation.crop_search import CropSearch
from trainer.storage.copy_tally import Tally

SIDE, RIVALS, MOST_TWINS = 32, 10, 64
CALIBRATION_IMAGES, CALIBRATION_IMAGES_OF_A_CLASS = 512, 256
THRESHOLD = 0.5
"""A copy scores below this."""
MOST_IMAGES_IN_MEMORY = 50_000
FEWEST_FOR_ALLOWANCE, FEWEST_IN_CLASS, FEWEST_FOR_A_RATE, LEAST_ALLOWANCE = 1000, 100, 32, 0.01
SECOND_SAVE_SHARE = 0.15
SMALL_CLASS = 8, 500  # its fewest and most images
RESAMPLING_ERROR = 0.1  # aligned distances below this say little
# One simple shape is another, moved and recoloured. So an aligned copy must also lie well below nearly all real images.
LOW_QUANTILE, SHARE_OF_LOW_QUANTILE, FEWEST_FOR_A_QUANTILE = 0.05, 0.75, 8
DETAILED_QUANTILE, PAIRS_SHOWN = 0.98, 16


@dataclass(frozen=True)
class Copies:
    """What the search says of each sample."""

    samples: np.ndarray
    labels: np.ndarray
    """The class that it was drawn as, or -1."""
    scores: np.ndarray
    """About 1 for a new image, and NaN for a blank one."""
    unaligned_scores: np.ndarray
    codes: np.ndarray
    """For its nearest training image, 2·index + mirrored."""

    @property
    def is_copy(self) -> np.ndarray:
        return self.scores < THRESHOLD

    @property
    def rate(self) -> float:
        return float(np.mean(self.is_copy))

    @property
    def novelty(self) -> float:
        """The median score. It sinks from 1 as samples drift towards single training images, before any is a copy."""
        scores = self.unaligned_scores[np.isfinite(self.unaligned_scores)]
        return float(np.median(scores)) if len(scores) else 1.0

    def likeliest(self) -> "Copies":
        chosen = np.argsort(self.scores, kind="stable")[:PAIRS_SHOWN]
        return Copies(*(column[chosen] for column in vars(self).values()))

    def without_pixels(self) -> "Copies":
        return replace(self, samples=np.empty((len(self.scores), 0)))

    @classmethod
    def joined(cls, parts: Sequence["Copies"]) -> "Copies":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def scores_of(distances: Tensor, skipped: Tensor | int = 0) -> Tensor:
    """`skipped` is how many of each row's nearest images to pass over."""
    rank = torch.arange(distances.shape[1]) - skipped
    rivals = (rank >= 1) & (rank <= RIVALS)
    return (distances * (rank == 0)).sum(1) / ((distances * rivals).sum(1) / rivals.sum(-1))


def detail_of(pixels: np.ndarray) -> np.ndarray:
    """Each thumbnail's distance from an evenly shaded one."""
    images = shrunk(unlabelled(pixels), SIDE).gather() / 255
    x, y = lattice(images.shape[1], images.shape[2], 1, images.device).flatten(0, 1).unbind(1)
    terms = [x**0, x, y, x * y, x**2, y**2] if min(images.shape[1:3]) >= LEAST_SIDE else [x**0]
    shading, values = torch.linalg.qr(torch.stack(terms, dim=1)).Q, images.flatten(1, 2)
    return (values - shading @ (shading.T @ values)).flatten(1).norm(dim=1).numpy()


class PixelSearch:
    """Scores thumbnails as they are, against some images."""

    def __init__(self, images: Examples, device: torch.device | str, interrupt: Callable[[], None]) -> None:
        self.images, self.device, self.interrupt, self.twin = images, device, interrupt, twin_distance(images, SIDE)
        self.normal = 1.0

    def distances(self, queries: Examples, count: int) -> tuple[Tensor, Tensor]:
        return nearest(queries, self.images, count, SIDE, self.device, self.interrupt)

    def as_unseen(self, real: Examples, is_own: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Raw scores of real images, which have a twin, and of those which by mere crowding.

        One of the searched images is as unseen to all the others, but for its twins, as a held-out one is.
        """
        distances, _ = self.distances(real, MOST_TWINS + RIVALS)
        twins, last = (distances <= self.twin).sum(1, keepdim=True), distances.shape[1] - 1
        itself = torch.from_numpy(is_own).long()[:, None]
        other, beyond = (distances.gather(1, rank.clamp(max=last))[:, 0].numpy() for rank in (itself, twins))
        # Simple images, such as drawn shapes, can lie so densely that any new one has a twin. A second save differs:
        # it is far nearer than the first image that is no twin.
        has_twin = other <= self.twin
        return scores_of(distances, twins).numpy(), has_twin, has_twin & (other > SECOND_SAVE_SHARE * beyond)

    def calibrate(self, raw_scores: np.ndarray) -> None:
        finite = raw_scores[np.isfinite(raw_scores)]
        self.normal = float(np.median(finite)) if len(finite) else math.nan

    def scores(self, queries: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Each query's score, and the code of its nearest image."""
        distances, codes = self.distances(queries, RIVALS + 1)
        # A picture that the data holds many times has only its twins for rivals, so a twin of it is a copy outright.
        scores = torch.where(distances[:, 0] <= self.twin, 0, scores_of(distances))
        return scores.numpy() / self.normal, codes[:, 0].numpy()


def calibration_images(training: Examples, held_out: Examples) -> tuple[np.ndarray, Examples, bool]:
    """The training indices and held-out images that stand for new ones, and whether their alarms give a fair rate."""
    own = evenly_by_class(training.labels, CALIBRATION_IMAGES, CALIBRATION_IMAGES_OF_A_CLASS)
    if not training.neighbours:
        return own, held_out, True
    # A patch that overlaps another is nearly its copy. Held-out ones were chosen to have no twin, and so are busier.
    apart = np.flatnonzero(~training.neighbours.overlaps(training.array.shape[1:3]))
    if len(apart) >= FEWEST_FOR_A_RATE:
        own = apart[evenly_by_class(training.labels[apart], CALIBRATION_IMAGES, CALIBRATION_IMAGES)]
        return own, held_out.spread(0), True
    return (own[:0], held_out, True) if len(held_out) else (own, held_out, False)


class CopySearch:
    def __init__(
        self,
        training: Examples,
        held_out: Examples,
        device: torch.device | str = "cpu",
        interrupt: Callable[[], None] = lambda: None,
    ) -> None:
        """`interrupt` is called often, and may raise."""
        self.training = training.subset(np.argsort(training.rows))  # as they lie on disk
        self.searched = shrunk(self.training, SIDE) if len(training) <= MOST_IMAGES_IN_MEMORY else self.training
        self.device, self.interrupt, self.classes = device, interrupt, members(self.training.labels)
        self.whole = PixelSearch(self.searched, device, interrupt)
        self.by_class: dict[int, PixelSearch | None] = {}
        self.crops = CropSearch(self.training, device, interrupt) if training.neighbours else None
        own, held_out, self.is_fair = calibration_images(self.training, held_out)
        self.real = parts = self.training.subset(own), held_out.spread(CALIBRATION_IMAGES_OF_A_CLASS)
        pixels = np.concatenate([shrunk(part, SIDE).array for part in parts if len(part)])
        self.unseen = Examples(pixels, np.arange(len(pixels)), np.concatenate([part.labels for part in parts]))
        self.unseen_by_label = members(self.unseen.labels)
        self.own_indices = np.concatenate([own, np.full(len(parts[1]), -1)])
        # Where most images are blank, so is the typical pair that twins are judged by.
        self.least_detail = max(self.whole.twin, TWIN_SHARE * np.quantile(detail_of(pixels), DETAILED_QUANTILE))
        self.has_content = ~self.is_blank(pixels)
        scores, self.has_twin, is_crowded = self.whole.as_unseen(self.unseen, self.own_indices >= 0)
        self.whole.calibrate(scores[self.has_content])
        self.whole_alarms = is_crowded | (scores < THRESHOLD * self.whole.normal)

    @property
    def can_judge(self) -> bool:
        """Not with too few different images for a nearest one to stand out."""
        return len(self.training) >= 3 and math.isfinite(self.whole.normal)

    def within(self, label: int) -> PixelSearch | None:
        """A small class is also searched as a set of its own. Among many other images, some rival is always near."""
        if label not in self.by_class:
            group, self.by_class[label] = self.classes.get(label, np.empty(0)), None
            if label >= 0 and SMALL_CLASS[0] <= len(group) <= min(SMALL_CLASS[1], len(self.training) / 4):
                search = PixelSearch(shrunk(self.searched.subset(group), SIDE), self.device, self.interrupt)
                real = search.images.spread(CALIBRATION_IMAGES_OF_A_CLASS)
                scores, _, _ = search.as_unseen(real, np.ones(len(real), bool))
                search.calibrate(scores[~self.is_blank(real.gather().numpy())])
                self.by_class[label] = search if math.isfinite(search.normal) else None
        return self.by_class[label]

    @cached_property
    def plain_alarms(self) -> np.ndarray:
        """Which of the unseen real images count as copies as they are."""
        alarms = self.whole_alarms.copy()
        for label, group in self.unseen_by_label.items():
            if search := self.within(label):
                scores, _, is_crowded = search.as_unseen(self.unseen.subset(group), self.own_indices[group] >= 0)
                alarms[group] |= is_crowded | (scores < THRESHOLD * search.normal)
        return alarms & self.has_content

    @property
    def can_align(self) -> bool:
        return min(self.unseen.array.shape[1:3]) >= LEAST_SIDE

    @cached_property
    def aligned(self) -> AlignedSearch:
        return AlignedSearch(self.searched, SIDE, self.device, self.interrupt)

    def aligned_ratios(self, images: Examples, itself: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each image's raw score once it is aligned, and the code of its nearest training image."""
        distances, codes = self.aligned.nearest(images, RIVALS + 1, itself)
        return scores_of(distances + RESAMPLING_ERROR).numpy(), codes[:, 0].numpy()

    @cached_property
    def unseen_ratios(self) -> np.ndarray:
        """NaN for a blank image, and for one with a twin."""
        return np.where(
            self.has_content & ~self.has_twin, self.aligned_ratios(self.unseen, self.own_indices)[0], np.nan
        )

    def crop_ratios(self, pixels: np.ndarray, itself: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The distance to the nearest training crop over that to the rival patches, and the codes of its patch."""
        assert self.crops
        crops, codes = self.crops.nearest(pixels, itself)
        small, found = (shrunk(unlabelled(each), SIDE) for each in (pixels, crops))
        distances = (small.gather() / 255 - found.gather() / 255).flatten(1).norm(dim=1)
        return (distances / self.whole.distances(small, RIVALS + 1)[0][:, 1:].mean(1)).numpy(), codes

    @cached_property
    def unseen_crop_ratios(self) -> np.ndarray:
        pixels = np.concatenate([part.gather().numpy() for part in self.real if len(part)])
        return np.where(self.has_content & ~self.has_twin, self.crop_ratios(pixels, self.own_indices)[0], np.nan)

    def limits(self, unseen_ratios: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The ratio below which an aligned image or a crop is a copy of one of each of these classes."""

        def limit(ratios: np.ndarray, otherwise: float) -> float:
            if np.isfinite(ratios).sum() < FEWEST_FOR_A_QUANTILE:
                return otherwise
            return min(THRESHOLD, SHARE_OF_LOW_QUANTILE * float(np.nanquantile(ratios, LOW_QUANTILE)))

        overall = limit(unseen_ratios, SHARE_OF_LOW_QUANTILE * THRESHOLD)
        own = {label: limit(unseen_ratios[group], overall) for label, group in self.unseen_by_label.items()}
        return np.array([own.get(label, overall) for label in labels.tolist()])

    @cached_property
    def alarms(self) -> np.ndarray:
        """Which of the unseen real images count as copies. The blank ones are among them, as they are among samples."""
        alarms = self.plain_alarms.copy()
        if self.can_align:
            alarms |= self.unseen_ratios < self.limits(self.unseen_ratios, self.unseen.labels)
        if self.crops:
            alarms |= self.unseen_crop_ratios < self.limits(self.unseen_crop_ratios, self.unseen.labels)
        return alarms

    def false_alarms(self, label: int | None = None) -> tuple[int, int]:
        """So many of so many real images count as copies: of one class, or of all."""
        alarms = self.alarms if label is None else self.alarms[self.unseen_by_label.get(label, [])]
        return int(alarms.sum()), len(alarms)

    def allowance(self, label: int) -> float:
        """The share of copies that a perfect model of a class would have. A few images say nothing of it."""
        usual_size = len(self.training) / len(self.classes)
        size = len(self.classes.get(label, self.training.rows))
        group = self.unseen_by_label.get(label, np.empty(0, int))
        if len(self.training) < FEWEST_FOR_ALLOWANCE or size < min(FEWEST_IN_CLASS, usual_size / 2):
            return 0.0
        rate = float(np.mean(self.plain_alarms[group] if len(group) >= FEWEST_FOR_A_RATE else self.plain_alarms))
        return rate if self.is_fair and rate >= LEAST_ALLOWANCE else 0.0

    def is_blank(self, pixels: np.ndarray) -> np.ndarray:
        """A twin of a flat or evenly shaded background has nothing in it to copy."""
        return detail_of(pixels) <= self.least_detail

    def find(self, samples: np.ndarray, labels: np.ndarray | None = None) -> Copies:
        """`labels` are the classes that the samples were drawn as."""
        small = shrunk(unlabelled(samples), SIDE)
        labels = small.labels if labels is None else labels
        plain, codes = self.whole.scores(small)
        for label, group in members(labels).items():
            if search := self.within(label):
                own, own_codes = search.scores(small.subset(group))
                # Both scores are about 1 for a new image, so the lower of the two would overstate its memorising.
                is_taken = (own < plain[group]) | (plain[group] >= THRESHOLD)
                plain[group[is_taken]] = own[is_taken]
                codes[group[is_taken]] = (2 * self.classes[label][own_codes // 2] + own_codes % 2)[is_taken]
        plain = np.where(self.is_blank(samples), np.nan, plain)
        scores = plain.astype(np.float64)

        def take_closer(ratios: np.ndarray, found: np.ndarray, unseen_ratios: Callable[[], np.ndarray]) -> None:
            if (is_close := (ratios < THRESHOLD) & (scores >= THRESHOLD)).any():  # only then are the limits worked out
                limits = self.limits(unseen_ratios(), self.training.labels[found // 2])
                own = np.divide(THRESHOLD * ratios, limits, out=np.full(len(ratios), np.inf), where=limits > 0)
                is_closer = is_close & (own < scores)
                scores[is_closer], codes[is_closer] = own[is_closer], found[is_closer]

        if self.can_align:
            take_closer(*self.aligned_ratios(small), lambda: self.unseen_ratios)
        if self.crops:
            take_closer(*self.crop_ratios(samples), lambda: self.unseen_crop_ratios)
        return Copies(samples, labels, scores, plain, codes)

    def tallies(self, copies: Copies, with_real: bool = True) -> tuple[Tally, dict[int, Tally]]:
        """Of all the samples, and by label. `with_real` adds the false alarms, which take a moment the first time."""

        def tally(is_copy: np.ndarray, allowance: float, label: int | None) -> Tally:
            return Tally(
                int(is_copy.sum()), len(is_copy), allowance, 0, *(self.false_alarms(label) if with_real else ())
            )

        is_copy, groups = copies.is_copy, members(copies.labels)
        by_label = {label: tally(is_copy[group], self.allowance(label), label) for label, group in groups.items()}
        allowance = sum(each.allowance * each.samples for each in by_label.values()) / len(is_copy)
        return tally(is_copy, allowance, None), by_label

    def nearest_rows(self, copies: Copies) -> np.ndarray:
        """In the training images' array."""
        return self.training.rows[copies.codes // 2]

    def picture(self, copies: Copies, classes: Sequence[str] = ()) -> Image:
        """The likeliest copies, each to the left of its nearest training image."""
        shown, tiles, captions = copies.likeliest(), [], []
        neighbours = self.training.array[self.nearest_rows(shown)]
        neighbours = np.where((shown.codes % 2 == 1)[:, None, None, None], neighbours[:, :, ::-1], neighbours)
        if self.crops:
            neighbours = self.crops.nearest(shown.samples)[0]
        for index, label in enumerate(shown.labels):
            tiles += [shown.samples[index], neighbours[index]]
            score = "blank" if np.isnan(shown.scores[index]) else f"{shown.scores[index]:.2f}"
            caption = score + (" copy" if shown.is_copy[index] else "") + (f", {classes[label]}" if label >= 0 else "")
            captions += [caption, ""]
        return sheet(np.stack(tiles), 8, captions)


def unlabelled(pixels: np.ndarray) -> Examples:
    return Examples(pixels, np.arange(len(pixels)), np.full(len(pixels), -1))
