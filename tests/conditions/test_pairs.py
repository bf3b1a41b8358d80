"""Models that are given an image."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import trainer
from tests.support.described import write_described
from tests.support.runs import assert_same_end, imago, metrics, refusal, rewind, tiles, train
from tests.support.runs import options as arguments
from trainer.config.precedence import new_config
from trainer.data.degradation import MASK_DRAWS, random_masks, shrunk
from trainer.data.pairing import matched, matched_patches
from trainer.diffusion.linear_estimate import LinearEstimate
from trainer.errors import UserError
from trainer.evaluation.fidelity import psnr, ssim
from trainer.ranks import Ranks
from trainer.run.reference import Request, named_data
from trainer.run.run_data import RunData
from trainer.storage.run_folder import RunFolder
from trainer.tracking.wandb_content import pictures_of

QUICK = {"size": 8, "steps": 3, "batch": 16, "precision": "fp32", "model": {"widths": [32]}, "sampling": {"steps": 2}}
QUICK |= {"wandb": {"mode": "disabled"}, "preview": {"final": 2}, "eval": {"count": 4}}


class Seeing(trainer.Denoising):
    def __init__(self):
        super().__init__()
        self.batches = []

    def forward(self, denoiser, batch):
        self.batches.append(batch)
        return super().forward(denoiser, batch)


def seen(data, out, **options):
    """The clean images and the given ones, as the objective gets them."""
    trainer.fit(data, out=out, objective=(seeing := Seeing()), **QUICK | options)
    return (torch.cat(each) for each in zip(*((b.clean, b.condition.image) for b in seeing.batches), strict=True))


@pytest.mark.parametrize("fit", ["crop", "patches"])
def test_both_halves_get_the_same_crop_flip_and_augmentation(described, tmp_path, fit):
    options = {"condition": {"image": described / "negatives"}, "dataset": {"fit": fit}, "diffusion": {"augment": 0.5}}
    clean, given = seen(described / "photos", tmp_path, **options)
    assert clean.std() > 0.2
    torch.testing.assert_close(given, -clean, atol=0.03, rtol=0)


@pytest.mark.slow
def test_pairs_come_from_a_column_a_cell_a_subfolder_or_an_array(described, tmp_path):
    import datasets

    photos = sorted(described.glob("photos/*/*.png"))
    negatives = [described / "negatives" / f"{file.stem}_negative.png" for file in photos]
    table = datasets.Dataset.from_dict({"sketch": [*map(str, negatives)], "photo": [*map(str, photos)]})
    table = table.cast(datasets.Features(dict.fromkeys(table.features, datasets.Image())))
    table.to_parquet(tmp_path / "pairs.parquet")
    plain = shutil.copytree(described, tmp_path / "plain", ignore=shutil.ignore_patterns("*.csv"))
    listed = shutil.copytree(plain, tmp_path / "listed")
    with (listed / "metadata.csv").open("w", newline="") as file:
        rows = ([each.relative_to(described) for each in pair] for pair in zip(photos, negatives, strict=True))
        csv.writer(file).writerows([["file_name", "sketch"], *rows])
    arrays = [np.stack([*map(Image.open, files)]) for files in (photos, negatives)]
    (fields := tmp_path / "fields").mkdir()
    for photo, negative in zip(photos, negatives, strict=True):
        shutil.copy(photo, fields / f"{photo.stem}.target.png")
        shutil.copy(negative, fields / f"{photo.stem}.input.png")
    cases = [(tmp_path / "pairs.parquet", "sketch"), (listed, "sketch"), (plain, plain / "negatives"), arrays]
    cases.append((fields, "input.png"))
    for number, (data, pairs) in enumerate(cases):
        for steps in (2, 3):  # begun, and then resumed
            clean, given = seen(data, tmp_path / f"run{number}", condition={"image": pairs}, steps=steps)
            assert clean.mean() > 0.3  # no negative is trained on
            torch.testing.assert_close(given, -clean, atol=0.03, rtol=0)
    request = Request(str(tmp_path / "pairs.parquet"), {})
    named = named_data(Ranks(), RunFolder(tmp_path / "run0").read_config(), request).train  # as `evaluate --data` does
    assert named.gather().float().mean() > 170 > named.paired.gather().float().mean()


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (["a/1.jpg", "b/1.jpg"], ["x/b/1.png", "x/a/1.png"], [1, 0]),
        (["img_01.tif", "img_10.tif", "img_2.tif"], ["10_mask.png", "01_mask.png"], [1, 0, -1]),
        (["a/1.jpg", "b/1.jpg", "b/2.jpg"], ["1.png", "2.png"], [-1, -1, 1]),
        (["caf\u00e9.png", "x.png"], ["cafe\u0301.JPG", "y.png"], [0, -1]),
        (["1.png", "4.png"], ["0004x4.png", "0001x4.png"], [1, 0]),
        (["cat.png"], ["dog.png", "cow.png"], [-1]),
        (["photo_7.png"], ["8_mask.png", "7_mask.png"], [1]),
        (["12.png"], ["3.png"], [-1]),
        (["val_1.png", "val_2.png"], ["train_1_mask.png", "val_2_mask.png", "val_1_mask.png"], [2, 1]),
        (["1.png", "2.png"], ["1.jpg", "1.png", "2.jpg", "2.png"], [1, 3]),
        (["a/1.jpg", "b/1.png"], ["b/1.jpg", "a/1.png"], [1, 0]),
    ],
)
def test_names_pair_only_where_they_leave_no_doubt(ours, theirs, expected):
    assert matched(ours, theirs).tolist() == expected


def write_numbered(photos, negatives, count, seed):
    """Every split counts from 0, as those of pix2pix do."""
    for number, pixels in enumerate(np.random.default_rng(seed).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)):
        for folder, image in ((photos, pixels), (negatives, 255 - pixels)):
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.png")


def true_pairs(data, pairs, held_out):
    """How many there are to train on and to hold out."""
    options = {"data": str(data), "condition.image": str(pairs), "held_out": str(held_out), "dataset.labels": False}
    chosen = RunData.chosen(Ranks(), new_config(options | {"size": 8}))
    for examples in (chosen.train, chosen.held_out):
        assert torch.equal(examples.paired.gather(), 255 - examples.gather())
    return len(chosen.train), len(chosen.held_out)


def test_splits_whose_files_have_the_same_names_keep_their_own_pairs(tmp_path, caplog):
    photos, edges = tmp_path / "photos", tmp_path / "edges"
    for split, count in (("train", 12), ("val", 5)):
        write_numbered(photos / split, edges / split, count, seed=count)
    assert true_pairs(photos, edges, "split:val") == (12, 5) and "Not used" not in caplog.text
    (edges / "train/3.png").unlink()
    assert true_pairs(photos / "train", edges, photos / "val") == (11, 5)
    (photos / "train/2.png").unlink()
    with pytest.raises(UserError, match="--held-out N"):
        true_pairs(photos / "train", edges / "train", photos / "val")


def test_a_cell_names_a_file_from_the_folder_of_its_table(tmp_path):
    for split, count in (("train", 12), ("test", 5)):
        write_numbered(tmp_path / split / "images", tmp_path / split / "masks", count, seed=count)
        rows = "".join(f"images/{number}.png,masks/{number}.png\n" for number in range(count))
        (tmp_path / split / "metadata.csv").write_text(f"file_name,mask\n{rows}")
    assert true_pairs(tmp_path, "mask", "split:test") == (12, 5)
    for file in tmp_path.glob("*/masks/*"):
        Image.fromarray(np.arange(64, dtype=np.uint16).reshape(8, 8)).save(file)
    with pytest.raises(UserError, match="give their folder"):
        true_pairs(tmp_path, "mask", "split:test")


def test_halves_of_different_shapes_are_remarked_on(tmp_path, caplog):
    write_numbered(photos := tmp_path / "photos", edges := tmp_path / "edges", 12, seed=0)
    (turned := Image.Exif())[0x0112] = 6
    sizes = {"1": ((16, 8), (32, 16)), "2": ((16, 8), (8, 8)), "3": ((16, 8), (16, 8)), "4": ((16, 8), (8, 16))}
    for name, (ours, theirs) in sizes.items():
        Image.new("RGB", ours, "red").save(photos / f"{name}.png", exif=turned if name in "34" else None)
        Image.new("RGB", theirs).save(edges / f"{name}.png")
    RunData.chosen(Ranks(), new_config({"data": str(photos), "condition.image": str(edges), "size": 8}))
    assert "2 of the 12 pairs" in caplog.text and "(2.png, 3.png)" in caplog.text


def test_rows_that_may_be_shifted_are_refused(tmp_path):
    write_numbered(photos := tmp_path / "photos", tmp_path / "negatives", 12, seed=0)
    images = np.stack([*map(Image.open, sorted(photos.iterdir()))])  # 0, 1, 10, 11, 2
    pairs = [(photos, 255 - images, "in the same way"), (images[1:], 255 - images, "there are 11 and 12")]
    for data, given, cause in (*pairs, (images, "sketch", "sketch is no folder")):
        with pytest.raises(UserError, match=cause):
            trainer.fit(data, out=tmp_path / "run", condition={"image": given}, **QUICK)


def test_patches_of_images_of_different_sizes_are_no_pairs():
    ours = ["a.png/0_0", "a.png/0_8", "b.png/0_0"]
    assert matched_patches(ours, ["b.png/0_0", "a.png/0_0"]).tolist() == [-1, -1, 0]


def test_unmatched_files_are_reported_and_a_run_keeps_its_pairs_when_they_are_gone(tmp_path, capsys):
    data = write_described(tmp_path / "data")
    (data / "negatives/0-1_negative.png").rename(data / "negatives/0-99_negative.png")
    whole = train(data / "photos", tmp_path / "whole", "--condition.image", data / "negatives")
    said = capsys.readouterr().err
    assert "1 image (square/0-1.png)" in said and "(0-99_negative.png)" in said and "55 images at 8 px, 4 held" in said
    resumed = rewind(shutil.copytree(whole, tmp_path / "resumed"), 4)
    shutil.rmtree(data / "negatives")
    assert_same_end(train(data / "photos", resumed, "--condition.image", data / "negatives"), whole)


def test_bad_pairs_get_one_line(described, shapes, tmp_path):
    def refused(*more):
        return refusal("train", *arguments(described / "photos", tmp_path / "run", *more))

    (tmp_path / "other").mkdir()
    for name in "pq":
        Image.new("RGB", (8, 8)).save(tmp_path / f"other/{name}.png")
    assert "of the same name" in refused("--condition.image", tmp_path / "other")
    assert "the data's own images" in refused("--condition.image", described / "photos")
    assert "no folder, and no column of images" in refused("--condition.image", "negativs")
    assert "multiples of 3" in refused("--condition.upscale", 3)
    assert "only one of" in refused("--condition.upscale", 2, "--condition.inpaint")
    # Its files have the names of training images, whose pairs are not theirs.
    held = write_described(tmp_path / "held", 6, side=24) / "photos"
    assert "--held-out N" in refused("--condition.image", described / "negatives", "--held-out", held)


def test_an_upscaler_is_given_what_pillow_would_make_of_its_image(shapes, tmp_path):
    clean, given = seen(shapes, tmp_path, size=16, condition={"upscale": 4}, diffusion={"augment": 0})
    small = Image.fromarray(clean[0, 0].numpy()).resize((4, 4), Image.Resampling.BICUBIC)
    assert shrunk(clean, 4)[0, 0].numpy() == pytest.approx(np.clip(small, -1, 1), abs=1e-4)
    torch.testing.assert_close(given, F.interpolate(shrunk(clean, 4), scale_factor=4, mode="bicubic").clamp(-1, 1))


def test_an_upscaler_samples_in_a_few_ancestral_steps_unless_told_otherwise(shapes, tmp_path):
    for name, sampling, expected in (("own", {}, ("ddpm", 8)), ("told", {"steps": 2}, ("dpmpp-2m-half", 2))):
        model = trainer.fit(shapes, out=tmp_path / name, condition={"upscale": 2}, **QUICK | {"sampling": sampling})
        assert (model.config.sampling.sampler, model.config.sampling.steps) == expected


def test_holes_hide_what_is_in_them_and_vary_widely(shapes, tmp_path):
    clean, given = seen(shapes, tmp_path, condition={"inpaint": True})
    assert torch.equal(given[:, :3], clean * (1 - given[:, 3:])) and len(given[:, 3].unique(dim=0)) > 40
    draws = torch.rand(500, MASK_DRAWS, generator=torch.Generator().manual_seed(0))
    low, high = random_masks(draws, 32, 48).mean(dim=(1, 2, 3)).quantile(torch.tensor([0.1, 0.9]))
    assert 0.01 < low < 0.15 and 0.6 < high < 0.95


def test_the_linear_estimate_undoes_a_recolouring_and_ignores_what_says_nothing():
    random = torch.Generator().manual_seed(0)
    inputs, new, unrelated = torch.randn(3, 64, 3, 12, 20, generator=random)
    mixing = torch.randn(2, 3, generator=random)
    (linear := LinearEstimate(3, (2, 12, 20))).fit(inputs, torch.einsum("oc,bchw->bohw", mixing, inputs) + 0.5)
    torch.testing.assert_close(linear(new), torch.einsum("oc,bchw->bohw", mixing, new) + 0.5, atol=0.01, rtol=0)
    linear.fit(inputs, unrelated[:, :2])
    assert linear(new).std() < 0.1


def test_psnr_and_ssim_have_their_closed_forms():
    dark, light = torch.full((1, 3, 16, 16), 0.4), torch.full((1, 3, 16, 16), 0.5)
    assert psnr(dark, light).item() == pytest.approx(20, abs=1e-3)
    assert ssim(dark, light).item() == pytest.approx((0.4 + 1e-4) / (0.41 + 1e-4), abs=1e-4)
    board = 0.5 + 0.2 * (-1) ** (torch.arange(16)[:, None] + torch.arange(16)).expand(1, 1, 16, 16)
    assert ssim(board, 1 - board).item() == pytest.approx((9e-4 - 0.08) / (9e-4 + 0.08), abs=1e-3)


@pytest.fixture(scope="module")
def paired(described, tmp_path_factory):
    more = "--condition.image", described / "negatives", "--preview.final", 8, "--sampling.steps", 6
    return train(described / "photos", tmp_path_factory.mktemp("runs") / "paired", *more)


def test_previews_show_held_out_inputs_samples_and_truths_and_stay_here(paired, tmp_path):
    given, *samples, truth = tiles(paired / "samples/final.png")
    assert len(samples) == 2 and abs(given + truth - 255).max() <= 3
    assert all(abs(row - truth).mean() < 6 for row in samples)  # as it starts from the linear estimate
    folder, rows = RunFolder(paired), metrics(paired)
    assert not pictures_of(rows[-1], rows, folder, config := folder.read_config())
    assert "final" in pictures_of(rows[-1], rows, folder, config.updated({"wandb.upload_data": True}))
    imago("export", paired, "--out", tmp_path / "model")
    assert not list((tmp_path / "model").glob("*.png"))
    imago("report", paired, "--out", tmp_path / "shared.html")
    assert "data:image" not in (tmp_path / "shared.html").read_text()


@pytest.mark.slow
def test_evaluate_scores_held_out_pairs_or_named_ones(paired, tmp_path, capsys):
    def evaluated(*more):
        capsys.readouterr()
        imago("evaluate", *more, "--json")
        return json.loads(capsys.readouterr().out)

    own = evaluated(paired)
    assert (own["pairs"], own["is_held_out"], own["copy_rate"]) == (4, True, None)
    assert own["psnr"] > 28 and own["ssim"] > 0.9
    other = write_described(tmp_path / "other", 10, side=24)
    assert "--condition.image" in refusal("evaluate", paired, "--data", other / "photos")
    named = evaluated(paired, "--data", other / "photos", "--condition.image", other / "negatives")
    assert named["pairs"] == 10 and named["psnr"] > 26


@pytest.mark.slow
def test_overfitting_raises_the_regularisation_and_a_resume_repeats_that(shapes, tmp_path):
    few = tmp_path / "few"
    shutil.copytree(shapes / "disc", few, ignore=lambda _, names: sorted(names)[6:])
    options = QUICK | {"steps": 100, "condition": {"inpaint": True}, "checkpoint": {"keep": 5}}
    trainer.fit(few, out=tmp_path / "whole", **options)
    assert metrics(tmp_path / "whole")[-1]["regularization"] == 1 / 8
    rewind(shutil.copytree(tmp_path / "whole", tmp_path / "resumed"), 91)
    trainer.fit(few, out=tmp_path / "resumed", **options)
    assert_same_end(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize("overfits", [False, True])
@pytest.mark.slow
def test_harder_held_out_images_are_no_sign_of_overfitting(shapes, tmp_path, overfits):
    few, held = tmp_path / "few", tmp_path / "held"
    shutil.copytree(shapes / "disc", few, ignore=lambda _, names: sorted(names)[6:])
    if overfits:
        held = shapes / "square"
    else:
        write_numbered(held, tmp_path / "unused", 4, seed=0)
    options = QUICK | {"steps": 100, "condition": {"inpaint": True}, "optimizer": {} if overfits else {"lr": 1e-12}}
    trainer.fit(few, out=tmp_path / "run", held_out=held, **options)
    last = metrics(tmp_path / "run")[-1]
    assert last["held_out_error"] > 1.2 * last["train_error"] and bool(last["regularization"]) == overfits


def test_models_of_different_inputs_are_not_compared(paired, shapes, tmp_path, capsys):
    upscaler = train(shapes, tmp_path / "upscaler", "--condition.upscale", 2, "--steps", 1)
    assert "different kinds of input" in refusal("compare", paired, upscaler)
    capsys.readouterr()
    imago("settings", upscaler, "--steps", 3)
    assert "Copying" not in capsys.readouterr().err
