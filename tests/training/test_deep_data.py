"""Data that keeps its depth, and large images in patches, from training to what is handed out."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter

import trainer
from tests.data.files import load, tiff, write
from tests.support.replayed import Graph, replaying
from tests.support.runs import assert_same_end, imago, losses, metrics, refusal, rewind, train
from tests.training.test_changed_data import files, in_use
from trainer.config.precedence import new_config
from trainer.data.headers import as_npy
from trainer.evaluation.copies import CopySearch
from trainer.ranks import Ranks
from trainer.run.run_data import RunData

MEANS, SPREADS = np.array([-500, 0, 3e-3, 40, 9000]), np.array([50, 1, 1e-4, 8, 700])


def texture(*shape, seed=0):
    """Smooth along the first two axes, with mean 0 and spread 1."""
    values = gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 1.5, axes=(0, 1), mode="wrap")
    return (values - values.mean()) / values.std()


def fields(count, seed=0):
    return (MEANS + SPREADS * np.moveaxis(texture(8, 8, count, 5, seed=seed), 2, 0)).astype(np.float32)


def scene(side, seed=0):
    return (2000 + 400 * texture(side, side + 3, seed=seed)).astype(np.uint16)


@pytest.fixture(scope="module")
def bands(tmp_path_factory):
    """A run on five float channels, each in units of its own."""
    folder = write(tmp_path_factory.mktemp("bands"), {"fields.npy": as_npy(fields(80))})
    return train(folder / "fields.npy", folder / "run")


def test_samples_come_back_in_the_datas_units_from_a_run_and_its_export(bands, tmp_path, capsys):
    imago("export", bands, "--out", tmp_path / "model")
    values = trainer.load(tmp_path / "model", precision="fp32").pixels(range(128), steps=16)
    assert values.dtype == np.float32 and np.abs((values.mean(axis=(0, 1, 2)) - MEANS) / SPREADS).max() < 0.3
    assert np.allclose(values.std(axis=(0, 1, 2)), SPREADS, rtol=0.3)
    assert "5 channels of float32, from -6" in (tmp_path / "model/README.md").read_text()
    for suffix, read in {"tiff": tifffile.imread, "npy": np.load}.items():
        out = tmp_path / suffix
        imago("sample", bands, "--count", 3, "--steps", 16, "--precision", "fp32", "--format", suffix, "--out", out)
        assert np.allclose((read(out / f"00002.{suffix}") - values[2]) / SPREADS, 0, atol=1e-3)
        assert np.array_equal(load(out).values[2], read(out / f"00002.{suffix}"))
    assert "previews" not in capsys.readouterr().err
    imago("sample", bands, "--count", 3, "--out", tmp_path / "png", "--grid", tmp_path / "grid.png")
    assert "8-bit previews" in capsys.readouterr().err and Image.open(tmp_path / "png/00000.png").mode == "RGB"


def test_a_deep_run_is_measured_and_resumes_exactly_without_its_cache(bands, tmp_path, monkeypatch):
    assert {"held_out_error", "copy_rate"} <= metrics(bands)[-1].keys()
    assert trainer.load(bands).config.sampling.autoguidance == 1
    assert "5 channels of float32" in (bands / "report.html").read_text()
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    imago("train", "--out", run := rewind(shutil.copytree(bands, tmp_path / "run"), 8))
    assert_same_end(run, bands)


def test_other_images_are_read_in_the_range_of_the_real_ones(tmp_path, capsys):
    real = fields(80)
    write(tmp_path, {"real.npy": as_npy(real), "few.npy": as_npy(np.concatenate([real[:4], fields(12, seed=1)]))})
    score = "--data", tmp_path / "real.npy", "--size", 8, "--copies-only", "--json"
    imago("evaluate", tmp_path / "few.npy", *score)
    assert json.loads(capsys.readouterr().out)["copy_rate"] == 0.25
    options = {"data": str(tmp_path / "real.npy"), "held_out": str(tmp_path / "few.npy"), "size": 8}
    data = RunData.chosen(Ranks(), new_config(options))
    assert data.held_images.range == data.images.range and len(data.held_out) == 12


def test_previews_are_not_scored_as_values(tmp_path):
    write(tmp_path, {"real/a.tif": tiff(scene(8)), "drawn/a.png": 100})
    assert "--format tiff" in refusal("evaluate", tmp_path / "drawn", "--data", tmp_path / "real", "--copies-only")


def test_a_run_that_took_deep_images_for_pictures_goes_on_so(tmp_path, monkeypatch):
    """As every run did before depth was kept, when the config had no `dtype`."""
    data = write(tmp_path / "data", {f"{seed}.tif": tiff(scene(8, seed) * 8) for seed in range(6)})
    whole = train(data, tmp_path / "whole", "--dataset.dtype", "uint8", "--steps", 8)
    run = rewind(shutil.copytree(whole, tmp_path / "run"), 4)
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("dtype: uint8", "dtype:"))
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    imago("train", "--out", run)
    assert_same_end(run, whole)


def test_patches_resume_exactly_and_no_crop_touches_a_held_out_pixel(tmp_path, monkeypatch, capsys):
    data = write(tmp_path / "data", {"a.tif": tiff(scene(44)), "b.tif": tiff(scene(30, seed=1))})
    whole = train(data, tmp_path / "whole", "--dataset.fit", "patches", "--held-out", 6)
    assert "at random places, from 2 images" in capsys.readouterr().err

    def covered(use):
        corners = [(name[0], *map(int, name.partition("/")[2].split("_"))) for name in files(whole, use)]
        return {(image, top + y, left + x) for image, top, left in corners for y, x in np.ndindex(8, 8)}

    assert len(files(whole, "held_out")) >= 6 and not covered("train") & covered("held_out")
    assert set(in_use(whole).train.neighbours.rows.flat) == {-1, *in_use(whole).train.rows}
    write(data, {"a.tif": tiff(scene(44), compression="zlib")})  # so its patches are found by their pixels
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    with replaying():
        imago("train", "--out", run := rewind(shutil.copytree(whole, tmp_path / "run"), 4))
    assert_same_end(run, whole)
    assert Graph.replays and trainer.load(run).pixels([0]).dtype == np.uint16


def test_the_process_is_fitted_to_crops_and_not_to_the_grid_of_patches(tmp_path):
    """Each patch is flat, but a crop has edges. The loss starts near 1 if the process expects those."""
    data = write(tmp_path / "data", {"a.tif": tiff(scene(8).repeat(8, 0).repeat(8, 1))})
    assert losses(train(data, tmp_path / "run", "--dataset.fit", "patches", "--steps", 3))[0] < 2


def test_a_copy_of_a_crop_between_the_patches_is_found(tmp_path):
    image, other = scene(160), scene(160, seed=1)
    options = {"data": str(write(tmp_path, {"a.tif": tiff(image)})), "size": 16, "dataset.fit": "patches"}
    data = RunData.chosen(Ranks(), new_config(options | {"held_out": 0}))
    search, (low, high) = CopySearch(data.distinct_train, data.held_out), data.images.range
    random = np.random.default_rng(0)

    def rate(source):
        crops = np.stack([source[y : y + 16, x : x + 16, None] for y, x in random.integers(144, size=(40, 2))])
        crops[::2] = crops[::2, :, ::-1]
        levels = (crops + random.normal(0, 40, crops.shape) - low) * 255 / (high - low)
        return search.find(levels.astype(np.float32)).rate

    assert rate(image) == 1 and rate(other) == 0


@pytest.mark.parametrize("side", [17, 65])
def test_patches_that_overlap_are_not_taken_for_a_natural_rate_of_copies(tmp_path, side):
    stack = (2000 + 400 * np.moveaxis(texture(side, side, 6400 // side**2 + 3), 2, 0)).astype(np.uint16)
    options = {"data": str(write(tmp_path, {"a.npy": as_npy(stack[..., None])})), "size": 16, "dataset.fit": "patches"}
    data = RunData.chosen(Ranks(), new_config(options | {"held_out": 8}))
    assert not CopySearch(data.distinct_train, data.held_out).plain_alarms.any()


def test_the_summary_names_the_classes_and_the_mirroring(shapes, tmp_path, capsys):
    rows = "".join(f"{file.stem},{file.parent.name}s\n" for file in shapes.glob("*/*"))
    write(tmp_path, {"labels.csv": f"id,kind\n{rows}", "held/a.png": 9})
    table = "--dataset.table", tmp_path / "labels.csv", "--dataset.label-column", "kind"
    train(shapes, tmp_path / "run", *table, "--held-out", tmp_path / "held", "--dataset.flip", "off", "--steps", 1)
    said = capsys.readouterr().err
    assert "Classes    discs, squares" in said and "Mirroring  off" in said
    assert "held-out images are read without the table" in said and "1 held out" in said
