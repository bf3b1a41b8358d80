import os
import tarfile

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from tests.data.files import labels_by_shade, load, reasons, shade, tarred, write, zipped
from trainer.errors import UserError

pytestmark = pytest.mark.usefixtures("decoding_in_process")


def table(levels, labels):
    features = datasets.Features(photo=datasets.Image(), kind=datasets.ClassLabel(names=["dog", "cat"]))
    photos = [{"bytes": shade(level), "path": None} for level in levels]
    return datasets.Dataset.from_dict({"photo": photos, "kind": labels}, features)


def tar(path, files):
    path.write_bytes(tarred(files, "w:gz" if path.suffix == ".gz" else "w"))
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
    with pytest.raises(UserError, match=r"one of: mask\.png, png"):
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


def test_a_label_file_need_not_be_stored_next_to_its_image(tmp_path):
    """tar stores a folder in the order of its directory, which is any."""
    files = {"b.cls": "2", "a.png": 1, "c.json": '{"label": 3.0}', "b.png": 2, "a.cls": "1", "c.png": 3}
    assert labels_by_shade(load(tar(tmp_path / "set.tar", files))) == {1: "1", 2: "2", 3: "3"}


def test_an_image_without_a_label_file_does_not_take_its_folder_for_a_class(tmp_path):
    files = {"x/a.png": 1, "y/b.png": 2, "y/b.cls": "owl", "y/c.png": 3}
    assert labels_by_shade(load(tar(tmp_path / "set.tar", files))) == {1: None, 2: "owl", 3: None}


def test_any_field_of_a_sample_can_be_its_label(tmp_path):
    files = {"a.png": 1, "a.json": '{"kind": "owl"}', "a.txt": "one", "a.style": "ink", "a.cls": "7"}
    file = tar(tmp_path / "set.tar", files)
    for column, label in {None: "7", "kind": "owl", "txt": "one", "style": "ink"}.items():
        assert labels_by_shade(load(file, label_column=column)) == {1: label}
    with pytest.raises(UserError, match="'kin' is in no table or sample"):
        load(file, label_column="kin")


@pytest.mark.parametrize(
    "names", [("cat.tar", "dog.tar.gz"), ("n01440764.tar", "n01443537.tar"), ("cat.zip", "dog.zip")]
)
def test_one_archive_for_each_class(tmp_path, names):
    pack = {"tar": tarred, "gz": lambda files: tarred(files, "w:gz"), "zip": zipped}
    archives = {name: pack[name.rpartition(".")[2]]({"a.png": level}) for level, name in enumerate(names)}
    expected = {level: name.partition(".")[0] for level, name in enumerate(names)}
    assert labels_by_shade(load(write(tmp_path / "data", archives))) == expected
    assert labels_by_shade(load(tar(tmp_path / "all.tar", archives))) == expected


def test_numbered_archives_are_parts_unless_the_user_says_otherwise(tmp_path):
    write(tmp_path, {"0.tar": tarred({"a.png": 1}), "1.tar": tarred({"a.png": 2})})
    assert load(tmp_path).classes == () and "--dataset.layout folders makes them classes" in load(tmp_path).notes[0]
    assert labels_by_shade(load(tmp_path, layout="folders")) == {1: "0", 2: "1"}


def test_the_other_columns_of_parquet_are_kept(tmp_path):
    table([1, 2], [0, 1]).add_column("text", ["a dog", None]).to_parquet(tmp_path / "set.parquet")
    assert load(tmp_path).column("text") == ["a dog", None] and load(tmp_path).column("kind") == ["dog", "cat"]


def test_a_key_that_comes_twice_keeps_each_image_with_its_own_label(tmp_path):
    with tarfile.open(file := tmp_path / "joined.tar", "w") as joined:
        for files in ({"0.png": 1, "0.cls": "cat"}, {"0.cls": "dog", "0.png": 2}):
            with tarfile.open(tar(tmp_path / "part.tar", files)) as part:
                for member in part:
                    joined.addfile(member, part.extractfile(member))
    assert labels_by_shade(load(file)) == {1: "cat", 2: "dog"}


def test_a_label_file_outranks_json_whose_own_fields_are_not_guessed_among(tmp_path):
    files = {"a.png": 1, "a.json": '{"label": 0, "category": "pet"}'}
    assert labels_by_shade(load(tar(tmp_path / "both.tar", files | {"a.cls": "0\r\n"}))) == {1: "0"}
    with pytest.raises(UserError, match="label-column one of: label, category"):
        load(tar(tmp_path / "json.tar", files))
    assert labels_by_shade(load(tmp_path / "json.tar", label_column="label")) == {1: "0"}
