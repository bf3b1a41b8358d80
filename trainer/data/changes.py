"""How a source differs from a run's list of its images, and whether the run can go on."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainer.data.classes import relabelled
from trainer.data.image_list import ImageList
from trainer.data.image_set import ImageSet
from trainer.errors import UserError
from trainer.text import counted

FEW, SHARE_THAT_MAY_BE_LOST = 10, 0.1
RESAVED_LEVELS = 5  # the mean change in an 8-bit value up to which a file has only been compressed or scaled again


@dataclass(frozen=True)
class Changes:
    wanted: ImageList
    current: ImageSet | None
    """What the source holds now, if it was read."""
    problem: str | None
    """Why it could not be."""
    is_lost: np.ndarray
    """For each image on the list: its own pixels are neither in the source nor in any cache."""
    is_edited: np.ndarray
    """It is lost, and a new file has its name and class."""

    def check_losses(self) -> None:
        """Large losses are more often a half-mounted disk than a wish. Held-out images never stop a run."""
        is_training = ~self.wanted.entries["is_held_out"]
        count = int(is_training.sum())
        allowed = min(max(FEW, int(SHARE_THAT_MAY_BE_LOST * count)), count // 2)
        if (self.is_lost & is_training).sum() > allowed:
            reason = f"The cache lacks them too, and this run can do without {allowed:,} training images at most"
            raise self.refusal(self.is_lost, reason)

    def check_source(self, images: ImageSet | None, rows: np.ndarray, is_newly_named: bool) -> None:
        """Whoever puts other images in the source expects those to be trained on. `rows` are of the listed images."""
        if not (current := self.current):
            return
        is_there = np.isin(self.wanted.entries["id"], current.ids)
        if images and (is_kept := ~is_there & ~self.is_lost).any():
            is_there |= is_kept & np.isin(images.looks[rows], current.looks)
            by_name = {name: row for row, name in enumerate(current.names())}
            pixels = current.within(images.range).pixels
            for place, name in zip(np.flatnonzero(is_kept), self.wanted[is_kept].names(), strict=True):
                if not is_there[place] and name in by_name:
                    change = images.pixels[rows[place]].astype(np.float32) - pixels[by_name[name]]
                    is_there[place] = np.abs(change).mean() <= RESAVED_LEVELS
        shared, most = is_there.sum(), min(len(current), len(self.wanted))
        if not shared or most - shared > max(FEW, shared):
            reason = f"{current.source} holds other images"
            if not (is_newly_named or self.is_lost.any()):
                reason += "; if you move it aside, the run takes its own from the cache"
            raise self.refusal(~is_there, reason)

    def refusal(self, is_missing: np.ndarray, reason: str) -> UserError:
        run = self.wanted.file.parent
        return UserError(
            f"{self.problem or f'this is not the data of the run in {run}'}: {is_missing.sum():,} of its "
            f"{len(self.wanted):,} images are missing or changed ({self.wanted[is_missing].some_names()}). {reason}. "
            f"Restore them, or name their place. To keep what was learned and train on other images, pass "
            f"--init {shlex.quote(str(run))} and another --out"
        )

    def report(self) -> Iterator[str]:
        entries, current = self.wanted.entries, self.current
        if self.problem:
            yield f"{self.problem}. The run takes its images from the cache, so do not clear that."
        if current is not None and (kept := ~np.isin(entries["id"], current.ids) & ~self.is_lost).any():
            yield (
                f"Removed or changed since the run began: {counted(int(kept.sum()), 'image')} "
                f"({self.wanted[kept].some_names()}). The same pixels are in the cache or in another file, "
                "so the run is not affected."
            )
        outcomes = (
            (self.is_edited, "Changed, with no earlier copy in the cache", "The run takes the new content"),
            (self.is_lost & ~self.is_edited, "Gone, with no copy in the cache", "The run goes on without"),
        )
        for is_affected, cause, remedy in outcomes:
            for is_held_out, noun, effect in (
                (False, "training image", "so it may differ from an undisturbed run"),
                (True, "held-out image", "so held-out errors may not compare with earlier ones"),
            ):
                if len(affected := self.wanted[is_affected & (entries["is_held_out"] == is_held_out)]):
                    yield f"{cause}: {counted(len(affected), noun)} ({affected.some_names()}). {remedy}, {effect}."

    def ignored(self, used: ImageList) -> Iterator[str]:
        """The changes to a training source that the run does not follow. `used` has the edited files on it."""
        if not (current := self.current):
            return
        is_added = ~np.isin(current.ids, used.entries["id"])
        rows = used.rows_in(current)
        is_added[rows[rows >= 0]] = False
        if is_added.any() and (rows < 0).any():  # an edited file has been reported as changed
            edited = set(used[rows < 0].names())
            is_added[is_added] = [current.name(row) not in edited for row in np.flatnonzero(is_added).tolist()]
        if len(added := np.flatnonzero(is_added)):
            names = current.some_names(added)
            yield f"{len(added)} images were added since the run began ({names}). It keeps to its own images."
        # Copies of one file can carry different labels, so pairs are compared, not rows.
        labels = relabelled(current.labels, current.classes, used.classes)
        now = set(zip(current.ids.tolist(), labels.tolist(), strict=True))
        then = zip(current.ids[rows[rows >= 0]].tolist(), used.entries["label"][rows >= 0].tolist(), strict=True)
        if moved := sum(pair not in now for pair in then):
            yield f"{moved} images have another class than when the run began. It keeps to its own labels."
