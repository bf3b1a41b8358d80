"""Which folders are classes, and which are splits, storage, annotations or Imago's own output."""

import json

import numpy as np
import pytest

from tests.data.files import labels_by_shade, load, reasons, tarred, write, zipped
from trainer.data.headers import as_npy
from trainer.errors import UserError

pytestmark = pytest.mark.usefixtures("decoding_in_process")
PETS = {1: "cat", 2: "dog"}


def in_folders(*folders):
    return {f"{folder}/{level}.png": level for level, folder in enumerate(folders, 1)}


@pytest.mark.parametrize(
    "files, expected",
    [
        (in_folders("seg_train/seg_train/cat", "seg_train/seg_train/dog", "seg_test/seg_test/cat"), PETS),
        (in_folders("train/cat", "train/dog", "test/cat") | {"banner.png": 9}, PETS),
        (in_folders("train/cat/images", "train/dog/images", "val/images"), PETS),
        (in_folders("cat", "dog") | dict.fromkeys(["cat/1.png.json", "dog/2.png.json"], '{"category": "web"}'), PETS),
        (in_folders("part1/cat", "part2/dog"), PETS),
        (in_folders("train", "test1"), {1: None}),
        (in_folders("train2017", "val2017"), {1: None}),
        (in_folders("images_001", "images_002"), {1: None, 2: None}),
        (in_folders("images", "masks"), {1: None}),
        (in_folders("JPEGImages", "SegmentationClass"), {1: None}),
        (in_folders("train/images", "train/labels", "val/images"), {1: None}),
        (in_folders("cat/images", "dog/images", "cat/masks", "dog/masks"), PETS),
        (in_folders("hat", "mask"), {1: "hat", 2: "mask"}),
        (in_folders("with_mask", "without_mask"), {1: "with_mask", 2: "without_mask"}),
        (in_folders("steam train", "test tube", "bus"), {1: "steam train", 2: "test tube", 3: "bus"}),
        (in_folders("0", "1"), {1: "0", 2: "1"}),
    ],
    ids=lambda value: " ".join(map(str, value))[:40],
)
def test_well_known_layouts(tmp_path, files, expected):
    assert labels_by_shade(load(write(tmp_path, files))) == expected


@pytest.mark.parametrize(
    "files, option",
    [
        (in_folders("train", "test", "bus"), "--dataset.split train"),
        (in_folders("trainA", "trainB", "testA"), "--dataset.folder"),
        (in_folders("images", "thumbnails"), "--dataset.folder"),
        (in_folders("frames", "masks"), "--dataset.folder"),
        (in_folders("Original", "Ground Truth"), "--dataset.folder"),
        (in_folders("00000", "00001"), "--dataset.labels off"),
        ({"input/a.png": 1, "target/a.png": 2}, "--dataset.folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_an_ambiguous_layout_stops_and_names_the_options_that_settle_it(tmp_path, files, option):
    with pytest.raises(UserError, match=option) as raised:
        load(write(tmp_path, files))
    assert "--dataset.layout folders" in str(raised.value)
    folders = {level: name.partition("/")[0] for name, level in files.items()}
    assert labels_by_shade(load(tmp_path, layout="folders")) == folders
    assert labels_by_shade(load(tmp_path, folder=folders[2])) == {2: None}


def test_a_split_that_is_named_in_full_is_read_alone(tmp_path):
    write(tmp_path, in_folders("train/cat", "train/dog", "train_aug/cat", "test/cat"))
    assert labels_by_shade(load(tmp_path, split="train")) == PETS


def test_annotations_are_announced_and_can_be_read_instead(tmp_path):
    images = load(write(tmp_path, in_folders("images", "masks")))
    assert "look like pairs" in images.notes[0] and list(reasons(images, "ignored")) == ["masks/2.png"]
    assert labels_by_shade(load(tmp_path, folder="masks")) == {2: None}
    with pytest.raises(UserError, match=r"no images lie in --dataset.folder 'mask'. They are in: images/, masks/"):
        load(tmp_path, folder="mask")


DRAWN = {"drawn/00000.png": 9, "drawn/metadata.csv": "file_name,label,seed,index\n00000.png,owl,0,0\n"}
EXPORT = {"model/samples.png": 8, "model/model.safetensors": ""}


@pytest.mark.parametrize(
    "files, expected",
    [
        (in_folders("cat", "dog") | DRAWN | EXPORT | {"samples/00000.png": 7}, PETS),
        ({"texture.png": 1} | DRAWN, {1: None}),
        ({"set.zip": zipped(in_folders("cat", "dog"))} | DRAWN, PETS),
        ({"x.npy": as_npy(np.ones((2, 8, 8), "u1")), "samples/00000.npy": as_npy(np.zeros((8, 8), "u1"))}, {1: None}),
        (DRAWN | EXPORT, {9: "owl"}),
        ({"cat/00000.png": 1, "cat/metadata.csv": "file_name,age\n00000.png,3", "dog/a.png": 2}, PETS),
    ],
    ids=["classes", "one image", "archive", "array", "nothing else", "someone's own table"],
)
def test_imagos_own_output_is_left_out_unless_it_is_all_there_is(tmp_path, files, expected):
    assert labels_by_shade(load(write(tmp_path, files))) == expected


@pytest.mark.parametrize(("photos", "samples"), [(3, 2), (4, 1), (4, 6)])
def test_samples_that_are_copied_in_with_their_table_cost_no_photo_its_place_or_label(tmp_path, photos, samples):
    real = in_folders(*["cat"] * photos, "dog")
    drawn = {f"cat/{index:05d}.png": 20 + index for index in range(samples)}
    table = "file_name,label,seed,index\n" + "".join(f"{name[4:]},cat,0,0\n" for name in drawn)
    images = load(write(tmp_path, real | drawn | {"cat/metadata.csv": table}))
    assert labels_by_shade(images) == {level: name[:3] for name, level in real.items()}
    assert any("remove their metadata.csv" in note for note in images.notes)


@pytest.mark.parametrize("labels, expected", [([2, 0], {1: "2", 2: "0"}), (None, {1: None, 2: None})])
def test_a_stylegan_zip_is_labelled_by_its_json(tmp_path, labels, expected):
    files = {"00000/img00000000.png": 1, "00001/img00001000.png": 2}
    table = json.dumps({"labels": labels and list(zip(files, labels, strict=True))})
    assert (
        labels_by_shade(load(write(tmp_path, {"a.zip": zipped(files | {"dataset.json": table})}) / "a.zip")) == expected
    )


@pytest.mark.parametrize("encoding, name", [("cp437", "Käfer"), ("utf-8", "Käfer"), ("utf-8", "机")])
def test_zip_names_without_the_flag_for_utf_8(tmp_path, encoding, name):
    stored = name.encode(encoding)
    content = zipped({"Q" * len(stored) + "/a.png": 1, "owl/b.png": 2}).replace(
        b"Q" * len(stored) + b"/", stored + b"/"
    )
    images = load(write(tmp_path, {"a.zip": content}) / "a.zip")
    assert labels_by_shade(images) == {1: name, 2: "owl"}
    assert any("code page" in note for note in images.notes) == (encoding == "cp437")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_tars_that_were_joined_are_read_to_the_last(tmp_path, mode):
    joined = tarred({"cat/a.png": 1}, mode) + tarred({"dog/a.png": 2}, mode)
    assert labels_by_shade(load(write(tmp_path, {"a.tar": joined}))) == PETS


def deflate64(content):
    return content.replace(b"\x14\0\0\0\x08\0", b"\x14\0\0\0\x09\0")  # the version, the flags and the method


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.zip", deflate64(zipped({"a.png": 1, "b.png": 2})), "Deflate64.*Unpack it"),
        ("a.dcm", bytes(128) + b"DICM", "DICOM.*convert it"),
        ("IM0001", b"II*\0".ljust(128, b"\0") + b"DICM", "DICOM.*convert it"),
        ("data_batch_1", b"\x80\x02}q\x01", r"pickle.*numpy\.save"),
        ("train-images-idx3-ubyte.gz", b"\x1f\x8b", r"IDX.*numpy\.save"),
        ("a.7z", b"7z", "unpack it first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_with_the_way_forward(tmp_path, name, content, message):
    for source in (write(tmp_path, {name: content}), tmp_path / name):
        with pytest.raises(UserError, match=message) as raised:
            load(source)
        assert "damaged" not in str(raised.value)
