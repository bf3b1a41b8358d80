"""One image to a file: a picture to look at, or its values in the data's own units."""

from pathlib import Path

import numpy as np

from trainer.data.pictures import to_pil
from trainer.data.ranges import Range, in_own_units


def save_image(levels: np.ndarray, path: Path, pairs: Range | None, dtype: str | None) -> None:
    """From (H, W, C), in the format that the path ends in. One channel is stored as (H, W)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        to_pil(levels).save(path)
        return
    channels, values = levels.shape[2], in_own_units(levels, pairs, dtype)
    values = values[..., 0] if channels == 1 else values
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        import tifffile

        is_colour = channels == 3 or (channels == 4 and not pairs)
        layout = "contig" if channels > 1 else None
        tifffile.imwrite(path, values, photometric="rgb" if is_colour else "minisblack", planarconfig=layout)
