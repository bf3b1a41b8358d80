"""Data sets that have a list of captions for each image."""

from tests.support.images import write_shapes
from tests.support.runs import options, refusal


def test_lists_that_are_all_empty_are_refused(encoder, tmp_path):
    data = write_shapes(tmp_path / "data", 4, classes=("",))
    (data / "metadata.csv").write_text("file_name,text\n" + "".join(f"0-{index}.png,[]\n" for index in range(4)))
    told = "--condition.text", "text", "--condition.encoder", encoder
    assert "is empty for every training image" in refusal("train", *options(data, tmp_path / "run", *told))
