"""Classes of very different sizes, from training to a labelled set of samples."""

import base64
import csv
import json
import shutil
import unicodedata
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.support.images import read_images, write_shapes
from tests.support.runs import assert_same_end, imago, metrics, options, refusal, rewind, train
from trainer.config.dataset import DatasetConfig
from trainer.data.classes import balancing_repeats
from trainer.data.prepare import prepare
from trainer.data.sheets import lettered, sheet
from trainer.evaluation.class_risk import MOST_FIRST_SAMPLES, ClassRisk, first_round, next_round
from trainer.evaluation.copies import unlabelled
from trainer.evaluation.held_out import denoising_error
from trainer.sampling.pipeline import class_indices
from trainer.storage.copy_history import records_of
from trainer.storage.copy_tally import Tally
from trainer.storage.run_folder import RunFolder
from trainer.training.trainer import Trainer

RARE = "=rosé"
SMALL = "--size 4 --batch 16 --model.widths 64 --precision fp32 --sampling.steps 6 --wandb.mode disabled"
EAGER = "--optimizer.lr 0.02 --dataset.flip off --dataset.balance --model.dropout 0 --diffusion.augment 0"


@pytest.fixture(scope="module")
def imbalanced(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("imbalanced"), np.random.default_rng(0)
    for name, count in (("common", 400), (RARE, 4)):
        (folder / name).mkdir()
        for index, pixels in enumerate(random.integers(0, 256, (count, 4, 4, 3), dtype=np.uint8)):
            Image.fromarray(pixels).save(folder / name / f"secret-{index}.png")
    shutil.copy(folder / "common/secret-0.png", folder / "common/secret-again.png")
    return folder


@pytest.fixture(scope="module")
def copier(imbalanced, tmp_path_factory):
    run = tmp_path_factory.mktemp("rare") / "run"
    imago("train", *SMALL.split(), *EAGER.split(), "--data", imbalanced, "--out", run, "--steps", 250)
    return run


def evaluated(capsys, *arguments):
    capsys.readouterr()
    imago("evaluate", *arguments, "--copies-only", "--json")
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_the_copying_class_is_named_and_the_default_checkpoint_is_clear_of_it(copier, tmp_path, capsys):
    run = shutil.copytree(copier, tmp_path / "run")
    newest, default = (evaluated(capsys, run, "--seed", 3, *more) for more in (["--newest"], []))
    assert newest["copy_rate"] < 0.02 and newest["copying_classes"] == [RARE]
    assert newest["by_class"][RARE]["copy_interval"][0] > 0.1 and newest["by_class"]["common"]["copy_rate"] == 0
    assert default["step"] < 250 and default["by_class"][RARE]["copy_rate"] < 0.02
    assert list(records_of(metrics(run))[250].copying_classes) == [RARE]
    imago("export", run, "--newest", "--license", "CC-BY-4.0", "--out", tmp_path / "model")
    assert f"found in class '{RARE}'" in capsys.readouterr().err
    card, report = (tmp_path / "model/README.md").read_text(), (run / "report.html").read_text()
    assert "in the class &#61;rosé.**" in card and "| &#61;rosé | 4 | " in card and "license: cc-by-4.0\n" in card
    assert "unconditional" not in card and "class-conditional" in card
    assert f'<td class="text">{RARE}<td>4' in report and "likely to copy them" in report and "exact duplicate" in report


def test_samples_come_labelled_and_without_the_copies(copier, imbalanced, tmp_path, capsys):
    for name, more in (("all", []), ("new", ["--no-copies"])):
        imago("sample", copier, "--newest", "--count", 40, "--out", tmp_path / name, *more)
    said = capsys.readouterr().err
    assert f"of class '{RARE}'" in said and f"Most samples of '{RARE}' were left out" in said
    found = [evaluated(capsys, tmp_path / name, "--data", imbalanced, "--size", 4) for name in ("all", "new")]
    assert found[0]["copying_classes"] == [RARE] and found[1]["copies"] == 0
    written = prepare(str(tmp_path / "new"), (4, 4), DatasetConfig())
    assert written.class_counts()["common"] == 20 and set(written.classes) == {"common", RARE}
    evaluated(capsys, tmp_path / "new", "--data", imbalanced, "--size", 4, "--list", tmp_path / "near.csv")
    assert float(next(csv.DictReader((tmp_path / "near.csv").open()))["score"]) > 0.7
    rows, model = list(csv.DictReader((tmp_path / "new/metadata.csv").open())), trainer.load(copier, newest=True)
    assert {row["label"] for row in rows} == {"common", f"\t{RARE}"} and max(int(row["index"]) for row in rows) > 40
    redrawn = model.pixels([int(row["index"]) for row in rows])
    assert np.abs(read_images(tmp_path / "new") - redrawn).max() <= 2


def test_a_shared_report_shows_no_training_image_copy_or_file_name(copier, tmp_path):
    imago("report", copier, "--out", tmp_path / "shared.html")
    own, shared = (copier / "report.html").read_text(), (tmp_path / "shared.html").read_text()
    for name in ("real", "neighbours", "final"):
        picture = base64.b64encode((copier / f"samples/{name}.png").read_bytes()).decode()
        assert picture in own and picture not in shared
    assert "secret" in own and "secret" not in shared and RARE in shared


def test_a_shared_report_keeps_samples_that_are_no_copies(trained, tmp_path):
    imago("report", trained, "--out", tmp_path / "shared.html")
    assert (
        base64.b64encode((trained / "samples/final.png").read_bytes()).decode()
        in (tmp_path / "shared.html").read_text()
    )
    assert "the input" in refusal("report", trained, "--out", trained / "report.html", "--overwrite")


@pytest.mark.parametrize("kept", ["none", "pooled"])
def test_a_shared_report_leaves_out_samples_whose_classes_were_not_checked(copier, tmp_path, kept):
    """As with --regularize off --eval.count 0, and as in a run of format 4."""
    run = RunFolder(shutil.copytree(copier, tmp_path / "run"))
    rows = [{name: value for name, value in row.items() if not name.startswith("copy_")} for row in run.metrics()]
    rows[-1] |= {"copy_rate": 0.0, "copy_samples": 192} if kept == "pooled" else {}
    run.write_metrics(rows)
    imago("report", run.path, "--out", tmp_path / "shared.html")
    assert base64.b64encode(run.picture("final").read_bytes()).decode() not in (tmp_path / "shared.html").read_text()


def test_no_copies_searches_the_images_that_are_named(trained, tmp_path, capsys):
    imago("sample", trained, "--count", 8, "--out", tmp_path / "drawn")
    imago("sample", trained, "--count", 8, "--out", tmp_path / "new", "--no-copies", "--data", tmp_path / "drawn")
    assert min(int(row["index"]) for row in csv.DictReader((tmp_path / "new/metadata.csv").open())) > 8


@pytest.mark.slow
def test_a_rare_class_that_is_copied_raises_the_protection_but_ends_no_run(imbalanced, tmp_path, clock, capsys):
    common = "train", *SMALL.split(), *EAGER.split(), "--data", imbalanced
    imago(*common, "--out", tmp_path / "timed", "--minutes", 1.8)
    rows = metrics(tmp_path / "timed")
    assert any(record.copying_classes for record in list(records_of(rows).values())[:-2])
    assert not any("winds_down_to" in row for row in rows)
    imago(*common, "--out", tmp_path / "steered", "--steps", 130, "--model.dropout", "auto")
    assert metrics(tmp_path / "steered")[-1]["regularization"] > 0


def test_balance_evens_the_classes_out_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    data = write_shapes(tmp_path / "data", 66, classes=("rare", *["common"] * 21))
    seen, advance = Counter(), Trainer.advance

    def counting(trainer, draws):
        seen.update(draws.columns["label"].tolist())
        advance(trainer, draws)

    monkeypatch.setattr(Trainer, "advance", counting)
    train(data, tmp_path / "plain", "--held-out", 0)
    assert seen[1] < 12 and "21 times as often as 'rare', which has 3 images" in capsys.readouterr().err
    seen.clear()
    run = train(data, tmp_path / "balanced", "--dataset.balance")
    assert seen[1] == pytest.approx(72, abs=8) and "--dataset.balance" not in capsys.readouterr().err
    assert_same_end(train(data, rewind(shutil.copytree(run, tmp_path / "resumed"), 4), "--dataset.balance"), run)


def test_balancing_a_long_tail_keeps_the_epoch_bounded():
    labels = np.concatenate([np.zeros(10**6, int), np.arange(1, 10_000), [-1]])
    repeats = balancing_repeats(labels, 10_000)
    assert repeats.sum() < 10 * len(labels) and (repeats[0], repeats[-2], repeats[-1]) == (1, 808, 1)


def test_a_checks_samples_go_to_the_classes_at_risk():
    risk = ClassRisk(sizes={0: 2000, 1: 200, 2: 20}, repeats={0: 1, 1: 10, 2: 100})
    assert [risk.at_risk(step, 120.4) for step in (100, 120, 1300, 13000)] == [[], [2], [2, 1], [2, 1, 0]]
    assert risk.required([2, 1, 0]) == {2: 192, 1: 96, 0: 64}
    tallies = {2: Tally(0, 192), 1: Tally(0, 96), 0: Tally(0, 64)}
    assert [next_round(tallies, [2, 1, 0], room) for room in (50, 100, 999)] == [{}, {1: 96}, {1: 96, 0: 128}]
    assert next_round(tallies | {0: Tally(1, 64)}, [2, 1, 0], 999) == {0: 128}
    many = ClassRisk(dict.fromkeys(range(3000), 50) | {7: 1}, dict.fromkeys(range(3000), 1))
    first, second = (first_round(many.required(many.at_risk(10, 10)), turn) for turn in (10, 1000))
    assert first[7] == 192 and sum(first.values()) <= MOST_FIRST_SAMPLES and first.keys() != second.keys()


def test_a_mistyped_class_gets_a_short_error_and_unicode_forms_are_equal(copier):
    classes = [f"species_{index:04d}" for index in range(3000)]
    for name, hint in (("species_12", "did you mean 'species_0012'"), ("cat", "and 2,990 more")):
        with pytest.raises(trainer.UserError, match=hint) as raised:
            class_indices([name], classes)
        assert len(str(raised.value)) < 250
    assert trainer.load(copier).sample(label=unicodedata.normalize("NFD", RARE)).labels == [RARE]


def test_a_split_can_be_held_out_and_unlabelled_images_are_compared_with_their_like(tmp_path, capsys):
    data = write_shapes(tmp_path / "data/train", 20).parent
    write_shapes(data / "test", 6, seed=1, classes=("",))
    flat = train(data, tmp_path / "flat", "--held-out", "split:test", "--eval.count", 20)
    said = capsys.readouterr().err
    assert "20 images at 8 px, 6 held out" in said and "6 of 6 held-out images have none of the model's classes" in said
    images, model = prepare(str(data), (8, 8), DatasetConfig()), trainer.load(flat, precision="fp32")
    without = denoising_error(model, unlabelled(np.array(images.pixels)), 2.0)
    labelled = train(data, tmp_path / "labelled", "--held-out", 0, "--eval.count", 20)
    assert (
        metrics(flat)[-1]["train_error_at_2.0"] == pytest.approx(without) != metrics(labelled)[-1]["train_error_at_2.0"]
    )
    assert_same_end(train(data, rewind(shutil.copytree(flat, tmp_path / "resumed"), 4), "--eval.count", 20), flat)
    assert "no split 'val'" in refusal("train", *options(data, tmp_path / "none", "--held-out", "split:val"))


def test_captions_stay_above_their_tiles_and_never_become_boxes():
    black = np.zeros((2, 8, 8, 3), np.uint8)
    pixels = np.asarray(sheet(black + 200, 2, ["a very long name " * 9, ""]))
    assert pixels.shape == (116, 194, 3) and pixels[:20, 98:].min() < 100 and pixels[20:].min() == 200
    assert lettered("\U000f0041", 200)[0] == "\\U000f0041"
