"""Annotations that lie in the same folder as their images."""

import json

import pytest

from tests.data.files import load, names, reasons, write
from trainer.config.dataset import DatasetConfig
from trainer.data.image_list import ImageList, write_list
from trainer.data.image_set import ImageSet
from trainer.data.recovery import Origin, search
from trainer.data.selection import select

pytestmark = pytest.mark.usefixtures("decoding_in_process")


def folder_of(tmp_path, files):
    return write(tmp_path / "data", {name: shade for shade, name in enumerate(files)})


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["0.png", "00.png", "1.jpg"], ["0_mask.png", "1-GT.png"]),
        (["000_img.png", "001_img.png"], ["000_masks.png", "001_masks.png"]),
        (["image_0.png", "image_1.png"], ["mask_0.png", "mask_1.png"]),
        (["a/cyst (1).png", "b/cyst (2).png"], ["a/cyst (1)_mask.png", "a/cyst (1)_mask_1.png"]),
        (["mask/0_mask.png", "none/0.png"], []),
        (["mask_0.png", "no_mask_0.png", "damask_1.png", "1.png"], []),
        (["mustang.png", "mustang_gt.png", *(f"car_{number}.png" for number in range(10))], []),
    ],
)
def test_masks_beside_their_images_are_left_out(tmp_path, images, masks):
    found = load(folder_of(tmp_path, images + masks))
    assert (sorted(names(found)), sorted(reasons(found, "ignored"))) == (sorted(images), masks)
    assert any("--dataset.layout folders reads them too" in note for note in found.notes) == bool(masks)


def test_masks_are_read_on_request(tmp_path):
    data = folder_of(tmp_path, ["0.png", "0_mask.png"])
    assert len(load(data)) == 1 and len(load(data, layout="folders")) == 2
    assert len(load(write(data, {"metadata.csv": "file_name,label\n0.png,bare\n0_mask.png,masked"}))) == 2


def test_a_run_that_began_with_the_masks_finds_them_again(tmp_path, monkeypatch):
    data, file = folder_of(tmp_path, ["0.png", "0_mask.png"]), tmp_path / "images.jsonl"
    images = load(data, layout="folders")
    write_list(file, select(images, images, 0), images, images)
    _, *rows = file.read_text().splitlines()
    file.write_text("\n".join([json.dumps({"classes": [], "rules": 2}), *rows]))
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "empty cache"))
    found = search(ImageList.read(file), Origin(str(data), (8, 8), DatasetConfig()))
    assert found.is_complete and names(ImageSet.open(found.folders[0])) == ["0.png", "0_mask.png"]
