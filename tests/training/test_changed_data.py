"""A run goes on when its data changes, exactly if its pixels are anywhere to be found, and says what it did."""

import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from tests.support.images import write_shapes
from tests.support.runs import (
    assert_same_end,
    completed,
    imago,
    launch_command,
    options,
    refusal,
    rewind,
    status,
    train,
)
from tests.support.warm import forked
from trainer.data.entries import RULES
from trainer.ranks import Ranks
from trainer.run.run_data import RunData
from trainer.storage.run_folder import RunFolder

pytestmark = pytest.mark.slow


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture
def run(trained, shapes, data, cache, tmp_path):
    """At step 4, with data and a cache of its own. Undisturbed, it ends as `trained` did."""
    run = rewind(shutil.copytree(trained, tmp_path / "run"), 4)
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(str(shapes), str(data)))
    imago("inspect", data, "--size", 8)
    return run


def entries(run):
    return [json.loads(line) for line in (run / "images.jsonl").read_text().splitlines()]


def files(run, use="train"):
    return [entry["file"] for entry in entries(run)[1:] if entry["use"] == use]


def as_format_1(run):
    kept = ({key: entry[key] for key in entry.keys() - {"look", "pixels"}} for entry in entries(run))
    (run / "images.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in kept))


def add_comment(path):
    (info := PngInfo()).add_text("Comment", "edited")
    Image.open(path).copy().save(path, pnginfo=info)


def in_use(run):
    folder = RunFolder(run)
    return RunData.recalled(Ranks(), folder.read_config(), folder.images_file, {})


def sets_in(cache):
    return len(list(cache.glob("image-sets/*/*/pixels.bin")))


@pytest.mark.parametrize("format", [1, 2])
def test_deleted_edited_and_empty_files_change_nothing(trained, run, data, cache, format, capsys):
    if format == 1:
        as_format_1(run)
    before, (deleted, mirrored, *others) = in_use(run).held_out_fingerprint, files(run)
    for name in (deleted, files(run, "held_out")[0]):
        (data / name).unlink()
    ImageOps.mirror(Image.open(data / mirrored)).save(data / mirrored)
    for name in others:
        add_comment(data / name)
    for index in range(8):
        (data / f"disc/empty-{index}.jpg").touch()
    assert_same_end(train(data, run), trained)
    assert f"changed since the run began: 57 images ({deleted}, {mirrored}" in capsys.readouterr().err
    assert in_use(run).held_out_fingerprint == before
    assert sets_in(cache) == 2  # the source's, then and now


@pytest.mark.parametrize("format", [1, 2])
def test_the_whole_folder_can_go(trained, run, data, cache, format, monkeypatch, capsys):
    if format == 1:
        as_format_1(run)
    imago("inspect", data, "--size", 8, "--dataset.resample", "bilinear", "--dataset.labels", "on")
    shutil.rmtree(data)
    monkeypatch.chdir(data.parent)
    assert "dta: no such folder" in refusal("train", *options("dta", run))
    train("data", run, "--dry-run")
    assert_same_end(train("data", run), trained)
    assert "takes its images from the cache" in capsys.readouterr().err
    assert RunFolder(run).read_config().data == str(data) and sets_in(cache) == 2
    imago("evaluate", run, "--copies-only", "--json")
    assert json.loads(capsys.readouterr().out)["copies_of"] == "the training images"


def test_files_that_were_all_compressed_again_are_not_other_images(trained, run, data, capsys):
    for path in data.glob("*/*"):
        Image.open(path).copy().save(path, "JPEG", quality=90, subsampling=0)
    assert_same_end(train(data, run), trained)
    said = capsys.readouterr().err
    assert "changed since the run began: 60 images" in said and "added" not in said


def test_the_same_files_in_another_framing_are_no_substitute(run, data, cache):
    shutil.rmtree(cache)
    imago("inspect", data, "--size", 8, "--dataset.resample", "bilinear")
    shutil.rmtree(data)
    assert "60 of its 60 images are missing" in refusal("train", "--out", run)


@pytest.mark.parametrize(("format", "count"), [(1, 3), (2, 56)])
def test_files_with_the_same_pixels_need_no_cache(trained, run, data, cache, format, count):
    if format == 1:
        as_format_1(run)
    shutil.rmtree(cache)
    for name in files(run)[:count]:
        add_comment(data / name)
    if format == 2:
        (data / files(run)[0]).rename(data / "disc/renamed.png")
    assert_same_end(train(data, run), trained)


def test_images_are_gathered_from_several_sets(trained, run, data, cache, shapes):
    first, second = files(run)[:2]
    shutil.rmtree(cache)
    (data / first).unlink()
    imago("inspect", data, "--size", 8)
    shutil.copy(shapes / first, data / first)
    (data / second).unlink()
    assert_same_end(train(data, run), trained)
    assert_same_end(train(data, rewind(run, 8)), trained)
    assert sets_in(cache) == 3


def test_a_run_goes_on_without_a_few_that_are_gone_for_good(run, data, cache, shapes, tmp_path, capsys):
    whole = in_use(run)
    pixels, held, before = whole.train.gather().numpy(), whole.held_out.gather().numpy(), whole.held_out_fingerprint
    (gone, mirrored), held_gone = files(run)[:2], files(run, "held_out")[0]
    shutil.rmtree(cache)
    (data / gone).unlink()
    ImageOps.mirror(Image.open(data / mirrored)).save(data / mirrored)
    assert in_use(run).held_out_fingerprint == before
    shutil.rmtree(cache)
    (data / held_gone).unlink()
    capsys.readouterr()
    train(data, run)
    said = capsys.readouterr().err
    assert f"Gone, with no copy in the cache: 1 training image ({gone})" in said
    assert f"Gone, with no copy in the cache: 1 held-out image ({held_gone})" in said
    assert f"1 training image ({mirrored}). The run takes the new content" in said and "added" not in said
    now = in_use(run)
    assert np.array_equal(now.train.gather(), [pixels[1, :, ::-1], *pixels[2:]])
    assert np.array_equal(now.train.labels, whole.train.labels[1:])
    assert np.array_equal(now.held_out.gather(), held[1:]) and now.held_out_fingerprint != before

    assert_same_end(train(data, rewind(shutil.copytree(run, tmp_path / "again"), 8)), run)
    imago("evaluate", run, "--copies-only", "--json")
    assert json.loads(capsys.readouterr().out)["copies_of"] == "the training images"
    shutil.copy(shapes / held_gone, data / held_gone)
    assert in_use(run).held_out_fingerprint == before


def test_large_losses_are_refused(run, data, cache):
    shutil.rmtree(cache)
    for name in files(run)[:11]:
        (data / name).unlink()
    assert "11 of its 60 images are missing" in refusal("train", "--out", run)


@pytest.mark.parametrize("is_cached", [True, False])
def test_other_images_under_the_same_names_are_refused_with_a_way_forward(run, data, cache, tmp_path, is_cached):
    for path in write_shapes(tmp_path / "other", 60, seed=1).glob("*/*"):
        path.replace(data / path.parent.name / path.name.replace("1-", "0-", 1))
    if not is_cached:
        shutil.rmtree(cache)
    message = refusal("train", "--out", run)
    assert "60 of its 60 images are missing or changed" in message and f"--init {run} and another --out" in message
    assert ("move it aside" in message) == is_cached


@pytest.mark.parametrize("folders", [("images", "masks"), ("seg_train", "seg_test"), ("00000", "00001")])
def test_a_run_keeps_the_classes_that_older_rules_made_of_its_folders(trained, run, data, cache, folders):
    """Without the cache, and although a new run would leave one folder out or stop to ask."""
    listed = (run / "images.jsonl").read_text().replace(f', "rules": {RULES}', "")
    for old, new in zip(("disc", "square"), folders, strict=True):
        (data / old).rename(data / new)
        listed = listed.replace(f'"{old}/', f'"{new}/')
    (run / "images.jsonl").write_text(listed)
    shutil.rmtree(cache)
    assert_same_end(train(data, run), trained)


def test_a_held_out_source_can_go_but_not_be_swapped(data, cache, tmp_path):
    held = write_shapes(tmp_path / "held", 6, seed=1)
    whole = train(data, tmp_path / "whole", "--held-out", held)
    run = rewind(shutil.copytree(whole, tmp_path / "run"), 8)
    assert "6 of its 6" in refusal("train", "--out", run, "--held-out", write_shapes(tmp_path / "other", 6, seed=2))
    shutil.rmtree(held)
    imago("train", "--out", run)
    assert_same_end(run, whole)
    shutil.rmtree(cache)
    imago("train", "--out", rewind(run, 8))
    assert status(run)["state"] == "finished" and len(in_use(run).held_out) == 0


def test_nodes_with_caches_of_their_own_supply_each_other(run, data, cache, shapes, tmp_path):
    """Each node's cache lacks one image that the other's has, and the source is gone."""
    whole = shutil.copytree(run, tmp_path / "whole")
    forked(launch_command(2, "--out", whole))
    for rank, name in enumerate(files(run)[:2]):
        shutil.rmtree(cache)
        (data / name).unlink()
        imago("inspect", data, "--size", 8)
        shutil.copytree(cache, f"{cache}{rank}")
        shutil.copy(shapes / name, data / name)
    shutil.rmtree(data)
    on_own_node = (
        "--no_python",
        "sh",
        "-c",
        f'IMAGO_CACHE={cache}$RANK exec {sys.executable} -m trainer.cli "$@"',
        "sh",
    )
    completed(launch_command(2, "train", "--out", run, target=on_own_node))
    assert_same_end(run, whole)
