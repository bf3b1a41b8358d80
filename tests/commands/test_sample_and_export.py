import json
import shutil

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.support.images import read_images, write_shapes
from tests.support.runs import QUIET, imago, metrics, refusal, saved_steps, status, tiles, train
from trainer.diffusion.samplers import SAMPLERS
from trainer.storage.opening import open_model


@pytest.mark.slow
def test_a_short_run_learns_its_images_and_their_classes(tmp_path):
    data, run = write_shapes(tmp_path / "data", 200), tmp_path / "run"
    more = "--steps 400 --eval.every 20 --eval.count 10 --sampling.steps 10 --preview.final 8 --optimizer.lr 6e-3"
    imago("train", *QUIET.split(), *more.split(), "--data", data, "--out", run)
    errors = [row["held_out_error"] for row in metrics(run) if "held_out_error" in row]
    assert errors[-1] < 0.75 * errors[0]
    for label, sign in (("disc", 1), ("square", -1)):
        images = np.stack(trainer.load(run).sample(8, label=label)).astype(int)
        redness = sign * (images[..., 0] - images[..., 2])
        assert np.median(redness.max(axis=(1, 2))) > 150 and np.median(redness.min(axis=(1, 2))) > -60
    top, bottom = tiles(run / "samples/final.png") @ [1, 0, -1]
    assert top.mean() > 0 > bottom.mean()  # a row for each class
    assert metrics(run)[-1]["copy_rate"] <= 0.2


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sample_is_the_same_at_any_count_and_batch(trained, tmp_path, sampler):
    def drawn(name, *more):
        imago("sample", trained, "--sampler", sampler, "--steps", 4, "--out", tmp_path / name, *more)
        return read_images(tmp_path / name)

    five = drawn("five", "--count", 5, "--seed", 3)
    assert five.shape == (5, 8, 8, 3)
    assert np.abs(drawn("three", "--count", 3, "--seed", 3, "--batch", 2) - five[:3]).max() <= 1
    assert np.abs(drawn("other", "--count", 3, "--seed", 4)[:, None] - five).mean(axis=(2, 3, 4)).min() > 3


def test_grid_and_trajectories(trained, tmp_path, capsys):
    common = "sample", trained, "--count", 3, "--steps", 20
    imago(*common, "--grid", tmp_path / "grid.png", "--trajectory", tmp_path / "steps.png")
    imago(*common, "--trajectory", tmp_path / "steps.gif")
    imago(*common, "--grid", tmp_path / "plain.png", "--plain")
    (grid,), steps = (tiles(tmp_path / name) for name in ("grid.png", "steps.png"))
    assert np.array_equal(steps[[0, 2, 1], -1], grid) and steps.shape == (3, 11, 8, 8, 3)  # the grid goes by class
    assert np.array_equal(np.asarray(Image.open(tmp_path / "plain.png"))[:, 10:18], steps[1, -1])
    assert Image.open(tmp_path / "steps.gif").n_frames > 10
    assert "step_00000012" in capsys.readouterr().err


def test_nothing_is_overwritten_unless_asked(trained, tmp_path):
    (tmp_path / "00001.png").write_text("mine")
    assert "--overwrite" in refusal("sample", trained, "--out", tmp_path)
    assert "--overwrite" in refusal("export", trained, "--out", tmp_path)
    assert "run folder" in refusal("export", trained, "--out", trained, "--overwrite")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    imago("sample", trained, "--out", tmp_path, "--count", 2, "--overwrite")
    assert len(read_images(tmp_path)) == 2


def test_bad_requests(trained, tmp_path):
    assert "'disc', 'square'" in refusal("sample", trained, "--class", "cat", "--out", tmp_path / "out")
    assert "not a run" in refusal("sample", tmp_path, "--out", tmp_path / "out")
    assert "--count" in refusal("sample", trained, "--count", 0)
    assert list(tmp_path.iterdir()) == []


def test_an_export_stands_alone_and_holds_the_ema_weights(shapes, trained, run, tmp_path):
    imago("export", run, "--out", tmp_path / "model")
    shutil.rmtree(run)
    sources = (
        tmp_path / "model",
        trained,
        trained / "checkpoints/step_00000012",
        trained / "checkpoints/step_00000004",
    )
    exported, newest, named, older = (np.stack(trainer.load(source).sample(2, seed=1)) for source in sources)
    assert np.array_equal(exported, newest) and np.array_equal(exported, named) and not np.array_equal(exported, older)
    assert {path.name for path in (tmp_path / "model").iterdir()} == {
        *("config.json", "model.safetensors", "README.md", "samples.png")
    }
    text = (tmp_path / "model/README.md").read_text() + (tmp_path / "model/config.json").read_text()
    assert "disc, square" in text and "denoising error" in text and str(shapes.parent) not in text

    weights = tmp_path / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    assert "corrupt" in refusal("sample", tmp_path / "model", "--out", tmp_path / "out")


def test_the_best_checkpoint_outlives_pruning_and_can_be_picked(shapes, run, tmp_path, capsys):
    rows = metrics(run)
    rows[-1]["held_out_error"] = 1e-9
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(shapes, run, "--steps", 28)
    assert saved_steps(run) == [12, 20, 24, 28]
    assert "held-out error has turned upward" in capsys.readouterr().err
    imago("export", run, "--best", "--out", tmp_path / "best")
    assert json.loads((tmp_path / "best/config.json").read_text())["step"] == 12


def test_names_stay_text_in_the_report_and_the_model_card(tmp_path):
    name = "<img src=x onerror=alert(1)>|[a](b)"
    run = train(write_shapes(tmp_path / name, 8, classes=(name, "plain")), tmp_path / "<b>run")
    imago("export", run, "--out", tmp_path / "model")
    report, card = (run / "report.html").read_text(), (tmp_path / "model/README.md").read_text()
    assert "&lt;img src=x" in report and "<img src=x" not in report and "<b>run" not in report
    assert "<img" not in card and "[a](b)" not in card and "img src" in card
    assert "http" not in report.replace("http-equiv", "").split("base64")[0] and report.count("data:image/png") >= 4


@pytest.mark.parametrize(("channels", "size", "mode"), [(1, "28", "L"), (4, "6x10", "RGBA")])
def test_other_channels_and_shapes(shapes, tmp_path, channels, size, mode):
    run = train(shapes, tmp_path / "run", "--dataset.channels", channels, "--size", size, "--steps", 2)
    (image,) = trainer.load(run).sample()
    assert (image.mode, image.size) == (mode, (28, 28) if size == "28" else (10, 6))


def test_one_image_trains_in_bf16_without_labels(tmp_path):
    run = train(write_shapes(tmp_path / "data", 1), tmp_path / "run", "--precision", "bf16", "--steps", 2)
    assert trainer.load(run).classes == () and metrics(run)[-1]["skipped_steps"] == 0


def test_without_data_it_says_so_and_names_the_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    imago("train", *QUIET.split(), "--steps", 2, "--dataset.labels", "off")
    assert "built-in butterflies" in capsys.readouterr().err
    imago("status", *QUIET.split())
    assert capsys.readouterr().out == "finished 2 runs/drawn-butterflies-default-8\n"


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.slow
def test_the_blog_recipe_saves_each_epoch_and_ends_with_its_pictures(shapes, tmp_path, schedule):
    run = tmp_path / "run"
    small = "--size 8 --epochs 3 --model.widths 8,8 --sampling.steps 20 --wandb.mode disabled"
    imago("train", "--recipe", "blog", *small.split(), "--diffusion.schedule", schedule, "--data", shapes, "--out", run)
    assert (saved_steps(run), status(run)["state"]) == ([2, 4, 6], "finished")
    assert tiles(run / "samples/final.png").shape[:2] == (2, 8)
    assert len(tiles(run / "samples/trajectory.png")) == 4


def test_an_npz_holds_the_samples_and_their_labels(trained, tmp_path):
    imago("sample", trained, "--count", 5, "--batch", 2, "--npz", tmp_path / "batch.npz", "--out", tmp_path / "files")
    with np.load(tmp_path / "batch.npz") as arrays:
        assert arrays["arr_0"].dtype == np.uint8 and np.array_equal(arrays["arr_0"], read_images(tmp_path / "files"))
        assert arrays["arr_1"].tolist() == [0, 1, 0, 1, 0]
    lines = (tmp_path / "files/metadata.csv").read_text().splitlines()
    assert lines[:3] == ["file_name,label,seed,index", "00000.png,disc,0,0", "00001.png,square,0,1"]


def test_settings_are_saved_into_a_run_and_an_export(run, trained, tmp_path, capsys):
    imago("export", run, "--out", tmp_path / "model")
    expected = trainer.load(trained).pixels(range(2), steps=5, guidance=3)
    for source in (run, tmp_path / "model"):
        imago("settings", source, "--steps", 5, "--guidance", 3)
        assert "--steps 5" in capsys.readouterr().out
        assert np.array_equal(trainer.load(source).pixels(range(2)), expected)
        assert open_model(str(source)).untuned.steps == 5
    assert "export it first" in refusal("settings", run / "checkpoints/step_00000004", "--steps", 3)
    imago("train", "--out", run)
    assert metrics(run)[-1]["sampling"] == "dpmpp-2m-half 5 0.1 3.0 2.4"


def test_the_cards_snippet_runs_as_it_stands(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imago("export", trained, "--out", name := 'my "model"')
    card = (tmp_path / name / "README.md").read_text()
    exec(card.partition("```python")[2].partition("```")[0], {})
    assert Image.open("sample.png").size == (8, 8)
    assert "No licence is stated" in card and "| 0 of 2 | 0% to 66% |" in card
    assert "cc-by-4.0" in refusal("export", trained, "--out", "other", "--license", "x\nother: y")


def test_a_callbacks_kid_in_a_stored_run_is_not_taken_for_ours(run, tmp_path):
    """Up to format 4, a callback could return a figure of that name."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    (run / "metrics.jsonl").write_text("".join(json.dumps(row | {"kid": 0.5}) + "\n" for row in rows))
    imago("export", run, "--out", tmp_path / "model")
    assert "KID" not in (tmp_path / "model/README.md").read_text()
