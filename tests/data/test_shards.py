import io
import os
import tarfile

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from tests.data.files import labels_by_shade, load, reasons, shade, write
from trainer.errors import UserError


def table(levels, labels):
    features = datasets.Features(photo=datasets.Image(), kind=datasets.ClassLabel(names=["dog", "cat"]))
    photos = [{"bytes": shade(level), "path": None} for level in levels]
    return datasets.Dataset.from_dict({"photo": photos, "kind": labels}, features)


def tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def test_parquet_in_the_layout_of_the_hub(tmp_path):
    write(tmp_path, {"README.md": "x", "data/.keep": "", "preview.png": 9})
    table([1, 2, 3], [0, 1, -1]).to_parquet(tmp_path / "data/train-00000-of-00001.parquet")
    table([4], [0]).to_parquet(tmp_path / "data/test-00000-of-00001.parquet")
    images = load(tmp_path)
    assert labels_by_shade(images) == {1: "dog", 2: "cat", 3: None} and images.classes == ("cat", "dog")
    assert {"preview.png", "data/test-00000-of-00001.parquet"} < set(reasons(images, "ignored"))
    assert labels_by_shade(load(tmp_path, split="test")) == {4: "dog"}


def test_plain_parquet_with_ambiguous_columns_and_bad_rows(tmp_path):
    columns = {"left": [shade(1), None, b"junk"], "right": [shade(2)] * 3, "label": ["a", "b", "c"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), file := tmp_path / "set.parquet")
    with pytest.raises(UserError, match="image-column one of: left, right"):
        load(file)
    images = load(file, image_column="left")
    assert labels_by_shade(images) == {1: "a"} and list(reasons(images, "unreadable")) == ["000001", "000002"]
    os.truncate(file, 50)
    with pytest.raises(UserError, match=r"cannot read set\.parquet"):
        load(file)


def test_a_column_of_paths(tmp_path):
    paths = ["a.png", "gone.png", "https://127.0.0.1/a.png?token=secret"]
    pyarrow.parquet.write_table(pyarrow.table({"path": paths}), file := write(tmp_path, {"a.png": 1}) / "set.parquet")
    images = load(file, image_column="path")
    assert labels_by_shade(images) == {1: None} and len(reasons(images, "unreadable")) == 2
    assert not any(b"secret" in stored.read_bytes() for stored in images.folder.iterdir())


def test_saved_to_disk(tmp_path):
    datasets.DatasetDict(train=table([1, 2], [0, 1]), extra=table([3], [1])).save_to_disk(tmp_path)
    assert labels_by_shade(load(tmp_path)) == {1: "dog", 2: "cat"}
    assert labels_by_shade(load(tmp_path, split="extra")) == labels_by_shade(load(tmp_path / "extra")) == {3: "cat"}


def test_webdataset_with_mixed_formats(tmp_path):
    tar(tmp_path / "0.tar", {"a.cls": b"3\n", "a.png": shade(1), "b.bmp": shade(2, "BMP"), "c.cls": b"4"})
    tar(tmp_path / "1.tar.gz", {"a.png": shade(3), "a.json": b'{"label": "owl"}', "a.pkl": b"x"})
    images = load(tmp_path)
    assert labels_by_shade(images) == {1: "3", 2: None, 3: "owl"}
    assert list(reasons(images, "missing")) == ["0.tar/c.cls"] and list(reasons(images, "ignored")) == [
        "1.tar.gz/a.pkl"
    ]


def test_masks_are_not_taken_for_photos(tmp_path):
    tar(tmp_path / "0.tar", {"a.png": shade(1), "a.mask.png": shade(2)})
    with pytest.raises(UserError, match=r"one of: png, mask\.png"):
        load(tmp_path)
    assert labels_by_shade(load(tmp_path, image_column="png")) == {1: None}


def test_a_tar_of_class_folders_and_one_cut_between_files(tmp_path):
    file = tar(tmp_path / "set.tar", {"./cat/cat.1.png": shade(1), "./dog/a.png": shade(2)})
    assert labels_by_shade(load(file)) == {1: "cat", 2: "dog"}
    os.truncate(file, 1024)
    with pytest.raises(UserError, match="cut short"):
        load(file)


def test_a_shard_that_names_no_split_does_not_bring_the_test_shards_in(tmp_path):
    for level, name in enumerate(("train", "test", "unlabeled"), 1):
        table([level], [0]).to_parquet(tmp_path / f"{name}-00000-of-00001.parquet")
    assert labels_by_shade(load(tmp_path)) == {1: "dog"}


def test_a_preview_picture_does_not_hide_the_shards(tmp_path):
    write(tmp_path, {"preview.png": 9})
    tar(tmp_path / "shard-000.tar", {"a.png": shade(1), "b.png": shade(2)})
    assert set(labels_by_shade(load(tmp_path))) == {1, 2}
