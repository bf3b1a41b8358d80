import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.support.images import write_shapes
from trainer.config.dataset import DatasetConfig
from trainer.data import twins
from trainer.data.batches import Examples
from trainer.data.neighbours import nearest
from trainer.data.prepare import prepare
from trainer.data.selection import select
from trainer.errors import UserError


def prepared(folder):
    return prepare(str(folder), (16, 16), DatasetConfig())


def test_an_image_with_a_copy_a_resaved_twin_or_a_mirror_image_is_never_held_out(tmp_path):
    paths = sorted(write_shapes(tmp_path, 12, classes=("",)).glob("*.png"))
    for path in paths[:2]:
        Image.open(path).save(tmp_path / f"{path.stem}.jpg", quality=98, subsampling=0)
    for path in paths[2:4]:
        shutil.copy(path, tmp_path / f"copy-{path.name}")
    for path in paths[4:8]:
        ImageOps.mirror(Image.open(path)).save(tmp_path / f"mirror-{path.name}")
    images = prepared(tmp_path)
    selection = select(images, images, 4)
    assert {images.name(row) for row in selection.held_out.rows} == {path.name for path in paths[8:]}
    assert sorted([*selection.train.rows, *selection.held_out.rows]) == list(range(20))
    with pytest.raises(UserError, match="too many"):
        select(images, images, 5)


@pytest.mark.parametrize(("count", "held"), [(1, 0), (12, 0), (60, 4), (200, 10)])
def test_the_default_share(tmp_path, count, held):
    images = prepared(write_shapes(tmp_path, count))
    assert len(select(images, images, None).held_out.rows) == held


def test_holding_out_empties_no_class(tmp_path):
    images = prepared(write_shapes(tmp_path, 10, classes=tuple("abcde")))
    assert sorted(select(images, images, 5).train.labels) == [0, 1, 2, 3, 4]


def test_a_held_out_source_loses_its_training_images_and_takes_the_runs_classes(shapes, tmp_path):
    write_shapes(tmp_path, 4, seed=1, classes=("another", "disc"))
    shutil.copy(shapes / "disc" / "0-0.png", tmp_path / "disc")
    assert select(prepared(shapes), prepared(tmp_path), None).held_out.labels.tolist() == [-1, -1, 0, 0]


def test_a_classs_only_image_is_never_held_out(tmp_path):
    write_shapes(tmp_path, 100, classes=[f"single {index}" for index in range(100)])
    images = prepared(write_shapes(tmp_path, 10, seed=1, classes=("common",)))
    for count, held in ((None, 4), (9, 9)):
        selection = select(images, images, count)
        assert len(selection.held_out.rows) == held and len(set(selection.train.labels)) == 101
    with pytest.raises(UserError, match="only 9"):
        select(images, images, 10)


def waves(count):
    """Smooth pictures that differ in a few ways, as photographs mostly do."""
    random, (y, x) = np.random.default_rng(0), np.mgrid[0:3:8j, 0:3:8j]
    patterns = np.stack([np.cos(across * x + down * y) for across in range(3) for down in range(4)])
    weights = random.normal(size=(count, 12)) * 30 / np.arange(1, 13) ** 0.5
    pixels = (128 + np.tensordot(weights, patterns, 1)).clip(0, 255).astype(np.uint8)[..., None]
    return Examples(pixels, np.arange(count), np.full(count, -1))


def test_the_twin_search_agrees_with_comparing_all_pairs(monkeypatch):
    monkeypatch.setattr(twins, "LEAF_IMAGES", 16)
    images, random = waves(600), np.random.default_rng(1)
    noise = random.normal(size=(200, 8, 8, 1)) * np.linspace(0, 12, 200)[:, None, None, None]
    images.array[:200] = (images.array[200:400, :, ::-1] + noise).clip(0, 255)
    search = twins.TwinSearch(images)
    expected = nearest(images, images, 2, twins.SIDE)[0][:, 1].numpy() <= search.radius
    assert 100 < expected.sum() < 350 and (search.has_twin(images) == expected).all()


def test_four_times_the_images_take_far_fewer_than_sixteen_times_the_comparisons(monkeypatch):
    monkeypatch.setattr(twins, "LEAF_IMAGES", 64)
    pairs, cdist = [], torch.cdist
    monkeypatch.setattr(torch, "cdist", lambda a, b: pairs.append(a.shape[-2] * b.shape[-2]) or cdist(a, b))
    totals = []
    for images in (waves(2000), waves(8000)):
        pairs.clear()
        twins.TwinSearch(images).has_twin(images.spread(len(images) // 5))
        totals.append(sum(pairs))
    assert totals[1] < 9 * totals[0]
