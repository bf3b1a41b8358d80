import json
import zipfile

import pytest
from PIL import Image

from tests.data.files import shade, write
from trainer.cli import main


def inspect(capsys, *arguments):
    main(["inspect", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def saved(folder):
    return {str(file.relative_to(folder)): Image.open(file).getpixel((0, 0))[0] for file in folder.rglob("*.png")}


def test_the_report_and_the_saved_images(tmp_path, capsys):
    files = {"cat/a.jpg": 1, "cat/a.png": 2, "dog/b.c.webp": 3, "dog/bad.png": "x", "stray.png": 3}
    report = inspect(capsys, write(tmp_path / "data", files), "--size", "48x80", "--save", tmp_path / "out")
    assert (report["used"], report["classes"], report["trainable"]) == (4, ["cat", "dog"], False)
    assert [entry["file"] for entry in report["skipped"]] == ["dog/bad.png"]
    assert report["unlabelled"] == report["duplicates"] == ["stray.png"] and len(report["upscaled"]) == 4
    assert saved(tmp_path / "out") == {"cat/a.jpg.png": 1, "cat/a.png.png": 2, "dog/b.c.png": 3, "stray.png": 3}
    assert Image.open(tmp_path / "out/stray.png").size == (80, 48)
    assert Image.open(report["contact_sheet"]).size == (322, 234)  # at twice the size, under captions


def test_nothing_readable_is_still_a_report(tmp_path, capsys):
    main(["inspect", str(write(tmp_path, {"a.jpg": ""}))])
    text = capsys.readouterr().out
    assert "a.jpg: empty file" in text and "Training would stop" in text


def test_files_are_replaced_only_on_request(tmp_path, capsys):
    data, out = write(tmp_path / "data", {"a.png": 1}), write(tmp_path / "out", {"a.png": 2})
    for option in (["--save", out], ["--sheet", out / "a.png"], ["--sheet", out / "new/../a.png"]):
        with pytest.raises(SystemExit, match="--overwrite"):
            inspect(capsys, data, *option)
    assert (out / "a.png").read_bytes() == shade(2)
    inspect(capsys, data, "--save", out, "--overwrite")
    assert saved(out) == {"a.png": 1}


def test_names_in_a_zip_stay_inside_the_folder(tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for level, name in enumerate(["../a.png", "..\\a.png", "/a.png"]):
            archive.writestr(name, shade(level))
    inspect(capsys, tmp_path / "set.zip", "--save", tmp_path / "out")
    assert saved(tmp_path) == {"out/a~3.png": 0, "out/a~2.png": 1, "out/a.png": 2}


def test_an_unknown_colour_is_refused():
    with pytest.raises(SystemExit, match=r"--dataset\.background 'whit'"):
        main(["inspect", "--dataset.background", "whit"])
