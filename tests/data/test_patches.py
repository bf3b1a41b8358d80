"""Each pixel of these images holds its own place, so a crop shows where it was taken."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.data.files import encoded, load, names, reasons, tiff, write
from trainer.data.batches import Examples
from trainer.data.cutting import cut, starts
from trainer.data.framing import Depth, Framing
from trainer.data.patches import Neighbours, patch_name, with_overlaps
from trainer.data.stream import Stream


def map_of(height, width, number=0):
    return np.dstack([*np.indices((height, width)), np.full((height, width), number)]).astype(np.uint8)


def patches(shapes, size):
    """Their names and their pixels."""
    found = {
        patch_name(str(number), top, left): map_of(*shape, number)[top : top + size[0], left : left + size[1]]
        for number, shape in enumerate(shapes)
        for top in starts(shape[0], size[0])
        for left in starts(shape[1], size[1])
    }
    return list(found), np.stack(list(found.values()))


def places(crops):
    return set(map(tuple, crops.reshape(-1, 3).tolist()))


def many_crops(near, array, each):
    indices = np.arange(len(near.rows)).repeat(each)
    return near[indices].crops(array, np.random.default_rng(0).uniform(-1, 1, (len(indices), 2)))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(4, 17), st.integers(5, 19)), min_size=1, max_size=3), st.integers(0, 99))
def test_a_crop_is_a_true_window_and_touches_no_held_out_pixel(shapes, seed):
    titles, array = patches(shapes, size := (4, 5))
    chosen = np.flatnonzero(np.random.default_rng(seed).random(len(array)) < 0.2)
    held = list(with_overlaps(chosen, len(array), titles, np.zeros(len(array), int), size))
    rows = np.setdiff1d(np.arange(len(array)), held)
    crops = many_crops(Neighbours.of([titles[row] for row in rows], rows, size), array, 20)
    assert (crops - crops[:, :1, :1] == map_of(*size)).all()
    assert len(rows) and not places(crops) & places(array[held])
    assert len(rows) <= 4 or set(chosen) <= set(held)


def test_every_position_is_drawn_and_the_inner_ones_equally_often():
    titles, array = patches([(21, 24)], size := (4, 4))
    corners = many_crops(Neighbours.of(titles, np.arange(len(array)), size), array, 3200)[:, 0, 0, :2]
    counts = np.zeros((18, 21))
    np.add.at(counts, tuple(corners.T), 1)
    assert counts.min() > 0 and np.allclose(counts[3:14, 3:18], 200, rtol=0.25)


def test_crops_follow_from_the_seed_and_the_step_at_any_rank_count():
    titles, array = patches([(20, 20)], size := (4, 4))
    rows = np.arange(len(array))
    examples = Examples(array, rows, rows * 0, neighbours=Neighbours.of(titles, rows, size))

    def drawn(first, share):
        stream = Stream(examples, 6, torch.device("cpu"), share).from_step(first)
        return torch.stack([draws.columns["image"] for draws in islice(stream, 20 - first)])

    whole = drawn(0, slice(0, 6))
    assert torch.equal(whole[7:, 3:], drawn(7, slice(3, 6))) and (whole[:, :, 0, 0, :2] % 4).any()


PICTURE = map_of(37, 50)
DEEP = PICTURE.astype(np.uint16) * 50
TURNED = Image.Exif()
TURNED[274] = 6


@pytest.mark.parametrize(
    "content, expected",
    [
        (encoded(Image.fromarray(PICTURE)), PICTURE),
        (encoded(Image.fromarray(np.rot90(PICTURE)), exif=TURNED), PICTURE),
        (tiff(PICTURE, tile=(16, 16), compression="zlib"), PICTURE),
        (tiff(DEEP, rowsperstrip=5), DEEP),
        (tiff(np.moveaxis(DEEP, 2, 0), tile=(16, 32), photometric="rgb", planarconfig="separate"), DEEP),
        (tiff(np.moveaxis(DEEP, 2, 0), imagej=True, metadata={"axes": "CYX"}), DEEP),
    ],
    ids=["png", "turned", "tiles", "strips", "planes", "pages"],
)
def test_patches_hold_the_images_own_pixels(content, expected):
    framing = Framing(8, 12, fit="patches", depth=Depth("uint16", 3) if expected is DEEP else None)
    image = np.full(expected.shape, -1.0)
    for top, left, patch in (each for row in cut(content, framing) for each in row):
        image[top : top + 8, left : left + 12] = np.frombuffer(patch.pixels, framing.dtype).reshape(framing.shape)
    assert np.array_equal(image, expected)


def test_a_slide_is_cut_without_being_in_memory_whole():
    slide = np.full((4096, 256, 3), (200, 100, 50), np.uint8)
    content = tiff(slide, tile=(64, 64), compression="jpeg")
    list(cut(tiff(slide[:64], tile=(64, 64), compression="jpeg"), Framing(64, 64, fit="patches")))  # for the imports
    tracemalloc.start()
    try:
        colours = [list(row[0][2].pixels[:3]) for row in cut(content, Framing(64, 64, fit="patches"))]
        assert tracemalloc.get_traced_memory()[1] < slide.nbytes / 4
    finally:
        tracemalloc.stop()
    assert len(colours) == 64 and np.allclose(colours, (200, 100, 50), atol=3)


def test_images_that_are_too_small_count_against_the_images_and_not_their_patches(tmp_path):
    files = {"cat/a.png": encoded(Image.fromarray(PICTURE)), "cat/b.png": encoded(Image.new("L", (7, 30)))}
    images = load(write(tmp_path, files | {"dog/c.png": 9, "notes.md": ""}), fit="patches")
    assert images.class_counts() == {"cat": 35, "dog": 4} and names(images)[-1] == "dog/c.png/4_4"
    assert "smaller than a patch" in reasons(images, "unreadable")["cat/b.png"]
    assert images.objection().startswith("1 of 3 images")
