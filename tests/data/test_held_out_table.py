"""What --dataset.table says of the images of --held-out."""

import pytest

from tests.data.files import labels_by_shade, load, write, zipped
from trainer.config.dataset import DatasetConfig
from trainer.data.held_out import held_out_options
from trainer.data.recovery import Origin

pytestmark = pytest.mark.usefixtures("decoding_in_process")
TABLE = "id,kind,caption\n0,cat,a cat\n1,dog,a dog\n2,dog,another dog\n"


def held_out(data, source, split=None, **options):
    origin = Origin(str(source), (8, 8), DatasetConfig(label_column="kind", split=split, **options))
    options = held_out_options(origin, load(data, label_column="kind", **options))
    return Origin(origin.source, origin.size, options).read()


@pytest.mark.parametrize(
    ("files", "labels", "captions"),
    [
        ({"0.png": 30, "01.jpg": 40}, {30: None, 40: None}, [None, None]),
        ({"0.png": 30, "metadata.csv": "id,kind\n0,dog"}, {30: "dog"}, [None]),
        ({"2.png": 30}, {30: "dog"}, ["another dog"]),
        ({"0.png": 10, "2.png": 30}, {10: "cat", 30: "dog"}, ["a cat", "another dog"]),
    ],
    ids=["the same names", "its own table", "its own row", "a copy of a training image"],
)
def test_a_training_images_row_describes_no_other_image(tmp_path, files, labels, captions):
    write(tmp_path, {"train/0.png": 10, "train/1.png": 20, "labels.csv": TABLE})
    held = held_out(tmp_path / "train", write(tmp_path / "val", files), table=str(tmp_path / "labels.csv"))
    assert (labels_by_shade(held), held.column("caption")) == (labels, captions)


def test_nor_one_in_the_archive_of_another_split(tmp_path):
    archives = {"train.zip": zipped({"0.png": 10, "1.png": 20}), "test.zip": zipped({"0.png": 30})}
    data = write(tmp_path, archives | {"train.csv": TABLE})
    assert labels_by_shade(held_out(data, data, split="test", table="train.csv")) == {30: None}
