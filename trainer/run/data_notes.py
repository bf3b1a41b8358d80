"""What a run's classes and held-out images mean for its results."""

import numpy as np

from trainer.data.classes import class_sizes
from trainer.run.run_data import RunData
from trainer.text import counted, listed, printable

STRONG_IMBALANCE = 10


def data_notes(data: RunData) -> list[str]:
    """Warnings about the data. They name no file, so a shared report may hold them."""
    return [note for note in (imbalance(data), repetition(data), unlabelled_held_out(data), *empty_cells(data)) if note]


def empty_cells(data: RunData) -> list[str]:
    total = counted(len(data.listed_train), "training image")
    counts = {name: sum(not cell for cell in cells) for name, cells in data.train_conditions.cells.items()}
    untold = [name for name, cells in data.held_conditions.cells.items() if len(cells) and not any(cells)]
    notes = [
        f"{count:,} of {total} have no {printable(name)}, and train without one."
        for name, count in counts.items()
        if count
    ]
    if untold:
        notes.append(f"No held-out image has a {listed(untold, between=' or ')}, which raises their error.")
    return notes


def imbalance(data: RunData) -> str | None:
    classes = data.selection.classes
    shown = {label: count for label, count in enumerate(class_sizes(data.train.labels, len(classes))) if count}
    if not shown:
        return None
    rare, common = min(shown, key=shown.__getitem__), max(shown, key=shown.__getitem__)
    if shown[common] < STRONG_IMBALANCE * shown[rare]:
        return None
    text = f"The classes are far from equal: '{classes[common]}' is shown {shown[common] / shown[rare]:,.0f} times as "
    text += f"often as '{classes[rare]}', which has {counted(data.class_counts[classes[rare]], 'image')}."
    return text if data.is_balanced else f"{text} Rare classes are learned poorly; --dataset.balance evens them out."


def repetition(data: RunData) -> str | None:
    repeats = data.risk.repeats
    label = max(repeats, key=repeats.__getitem__)
    if repeats[label] < STRONG_IMBALANCE * min(repeats.values()):
        return None
    return (
        f"The class '{data.selection.classes[label]}' has {counted(data.risk.sizes[label], 'different image')}, which "
        f"an epoch shows up to {repeats[label]:,} times each. The model is likely to copy them before it has learned "
        "the larger classes, so each class is checked by itself."
    )


def unlabelled_held_out(data: RunData) -> str | None:
    count = int(np.sum(data.held_out.labels < 0))
    if not (count and data.selection.classes and data.held_images is not data.images):
        return None
    return (
        f"{count:,} of {counted(len(data.held_out), 'held-out image')} have none of the model's classes. So that the "
        "two errors compare, as large a share of the training images is measured without its class."
    )
