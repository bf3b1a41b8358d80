import shutil

import pytest
from PIL import Image, ImageOps

from tests.support.images import write_shapes
from trainer.config.dataset import DatasetConfig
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
