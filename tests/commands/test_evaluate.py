import csv
import json
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch_fidelity import FeatureExtractorInceptionV3

from tests.support.features import write_dinov2
from tests.support.images import write_shapes
from tests.support.runs import QUIET, imago, launch_command, refusal, tiles
from tests.support.warm import forked
from trainer.evaluation import features
from trainer.evaluation.report import class_rows
from trainer.sampling import steering
from trainer.storage.copy_tally import Tally
from trainer.storage.run_folder import RunFolder


@pytest.fixture(scope="module")
def tiny_dinov2(tmp_path_factory):
    return write_dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture
def evaluate(capsys):
    def evaluate(*arguments):
        capsys.readouterr()
        imago("evaluate", *arguments, "--json")
        return json.loads(capsys.readouterr().out)

    return evaluate


@pytest.mark.slow
def test_a_run_is_scored_beside_real_images_and_two_ranks_agree(run, tiny_dinov2, evaluate, tmp_path, monkeypatch):
    arguments = run, "--weights", tiny_dinov2, "--count", 40, "--per-class", 300  # which takes both ranks
    result = evaluate(*arguments)
    assert [part["count"] for part in (result, result["real"], result["at_real_count"])] == [40, 30, 30]
    assert result["real"]["fid"] < result["at_real_count"]["fid"]
    assert "facebook" not in result["features"] and result["copy_rate"] == 0
    assert tiles(result["neighbours"]).shape[:2] == (4, 8)

    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    launched = forked(launch_command(2, "evaluate", *arguments, "--json", target=("trainer/cli/__main__.py",)))
    assert json.loads(launched.stdout) == result


def test_reference_features_are_cached(run, tiny_dinov2, evaluate, monkeypatch):
    first, seen, as_rgb = evaluate(run, "--weights", tiny_dinov2), [], features.as_rgb
    monkeypatch.setattr(features, "as_rgb", lambda pixels: seen.append(len(pixels)) or as_rgb(pixels))
    assert evaluate(run, "--weights", tiny_dinov2) == first
    assert sum(seen) == sum(each["count"] for each in first["by_class"].values()) == 60


def test_features_cached_at_one_size_are_not_used_at_another(shapes, tiny_dinov2, evaluate, tmp_path, monkeypatch):
    arguments = shapes, "--data", shapes, "--weights", tiny_dinov2, "--count", 8
    evaluate(*arguments, "--size", 4)
    after_another_size = evaluate(*arguments, "--size", 16)
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path))
    assert after_another_size == evaluate(*arguments, "--size", 16)


@pytest.mark.slow
def test_real_images_score_better_than_blurred_noisy_and_one_sided_sets(tmp_path, evaluate):
    """With the real DINOv2, from the Hub."""
    random = np.random.default_rng(0)
    changes = {
        "real": lambda image: image,
        "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
        "noisy": lambda image: Image.fromarray(
            (image + random.normal(0, 40, (32, 32, 3))).clip(0, 255).astype("uint8")
        ),
    }
    reference = write_shapes(tmp_path / "reference", 24, side=32)
    write_shapes(tmp_path / "discs", 24, seed=1, classes=("disc",), side=32)
    for name, change in changes.items():
        for path in write_shapes(tmp_path / name, 24, seed=1, side=32).rglob("*.png"):
            change(Image.open(path)).save(path)
    scores = {
        name: evaluate(tmp_path / name, "--data", reference, "--size", 32, "--per-class", 0)
        for name in (*changes, "discs")
    }
    real = scores.pop("real")
    assert "facebook/dinov2-small" in real["features"]
    assert all(real["fid"] < other["fid"] and real["kid"] < other["kid"] for other in scores.values())
    assert (
        scores["discs"]["recall"] < 0.7 * real["recall"] and scores["discs"]["precision"] > scores["noisy"]["precision"]
    )


def test_inception_loads_from_a_file_and_is_not_passed_off_as_the_standard_one(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("torch_fidelity.feature_extractor_inceptionv3.load_state_dict_from_url", lambda *a, **k: {})
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *arguments: None)
        made = FeatureExtractorInceptionV3("made", ["2048"])
    torch.save(made.state_dict(), tmp_path / "weights.pth")
    network = features.inception(str(tmp_path / "weights.pth"), (8, 8), torch.device("cpu"))
    pixels = torch.randint(256, (1, 8, 8, 3), dtype=torch.uint8)
    torch.testing.assert_close(network.features(pixels.numpy()), made(pixels.permute(0, 3, 1, 2))[0])
    assert "non-standard" in network.name


def test_weights_that_hold_code_or_another_network_are_refused(run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Payload(), tmp_path / "weights.pth")
    assert "cannot load Inception" in refusal(
        "evaluate", run, "--features", "inception", "--weights", tmp_path / "weights.pth"
    )
    assert not (tmp_path / "ran").exists()
    assert "cannot load DINOv2" in refusal("evaluate", run, "--weights", tmp_path)


@pytest.mark.slow
def test_a_model_that_memorised_a_dozen_images_is_caught(tmp_path, evaluate, capsys):
    random, run = np.random.default_rng(0), tmp_path / "run"
    (tmp_path / "data").mkdir()
    for index in range(12):
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(tmp_path / f"data/{index}.png")
    more = "--size 4 --steps 400 --batch 32 --regularize off --dataset.flip off --model.widths 64"
    more += " --model.depth 2 --sampling.steps 20"
    imago("train", *QUIET.split(), *more.split(), "--eval.count", 16, "--data", tmp_path / "data", "--out", run)
    assert "copies its training images" in capsys.readouterr().err
    assert evaluate(run, "--copies-only", "--count", 50)["copy_rate"] > 0.9
    imago("export", run, "--out", tmp_path / "model")
    assert "copies its training images" in capsys.readouterr().err
    other = write_shapes(tmp_path / "other", 8)
    assert evaluate(run, "--copies-only", "--count", 50, "--data", other)["copy_rate"] > 0.9


def test_classes_are_drawn_as_often_as_the_real_images_have_them(run, tmp_path, evaluate, monkeypatch):
    drawn, condition_of = [], steering.condition_of
    monkeypatch.setattr(
        steering, "condition_of", lambda *given: drawn.extend(given[2]["label"].tolist()) or condition_of(*given)
    )
    real = write_shapes(tmp_path / "real", 20, classes=("square", "square", "square", "disc"))
    evaluate(run, "--copies-only", "--data", real, "--count", 20, "--per-class", 8)
    assert sorted(drawn[:20]) == [0] * 5 + [1] * 15 and drawn[20:] == [0] * 3


def test_an_export_needs_to_be_told_where_the_images_are(trained, shapes, tmp_path, tiny_dinov2, capsys):
    imago("export", trained, "--out", tmp_path / "model")
    assert "--data" in refusal("evaluate", tmp_path / "model")
    imago("evaluate", tmp_path / "model", "--data", shapes, "--weights", tiny_dinov2)
    output = capsys.readouterr().out
    assert "DINOv2" in output and output.count("30 : 30") == 4 and "Copy rate" in output
    assert " FD " in output and "FID" not in output


def test_one_classs_folder_is_scored_against_that_class_alone(run, shapes, tmp_path, tiny_dinov2, evaluate):
    common = run, "--weights", tiny_dinov2, "--count", 10
    unnamed = shutil.copytree(shapes / "square", tmp_path / "mine")
    assert "--class" in refusal("evaluate", *common, "--data", unnamed)
    results = [
        evaluate(*common, *more)
        for more in (("--data", shapes / "square"), ("--data", unnamed, "--class", "square"), ("--class", "square"))
    ]
    assert all(list(result["by_class"]) == ["square"] for result in results)
    assert results[0]["kid"] == results[1]["kid"] and results[2]["reference_count"] == 10
    assert list(evaluate(*common, "--data", unnamed, "--all-classes")["by_class"]) == ["disc", "square"]
    assert "did you mean 'square'" in refusal("evaluate", *common, "--class", "Sqare")


def test_real_images_of_classes_that_the_model_lacks_are_left_out(run, tmp_path, tiny_dinov2, evaluate):
    real = write_shapes(tmp_path / "real", 24, classes=("disc", "cat"))
    result = evaluate(run, "--weights", tiny_dinov2, "--data", real, "--reference", "all")
    assert (result["reference_count"], list(result["by_class"])) == (12, ["disc"])


def test_the_whole_reference_set_and_given_statistics_enter_the_distance(run, tmp_path, evaluate, monkeypatch):
    wide = features.FeatureNetwork(
        "", "wide", lambda images: images.flatten(1).repeat(1, 11)[:, :2048] / 255, 16, "FID"
    )
    monkeypatch.setitem(features.FEATURE_NETWORKS, "inception", lambda *_: wide)
    monkeypatch.setattr(
        "trainer.evaluation.scoring.fid_statistics_to_metric",
        lambda ours, real, _: {"frechet_inception_distance": real["mu"].mean()},
    )
    common = run, "--features", "inception", "--count", 4, "--per-class", 0
    few, whole = evaluate(*common), evaluate(*common, "--reference", "all")
    assert (few["reference_count"], whole["reference_count"], whole["distance"]) == (4, 60, "FID")
    assert whole["fd"] != few["fd"] == whole["at_real_count"]["fd"]
    np.savez(tmp_path / "batch.npz", mu=np.full(2048, 7.0), sigma=np.eye(2048, dtype=np.float16))
    np.savez(tmp_path / "samples.npz", np.zeros(3))
    assert evaluate(*common, "--statistics", tmp_path / "batch.npz")["fid"] == 7
    assert "mu and sigma" in refusal("evaluate", *common, "--statistics", tmp_path / "samples.npz")
    assert "--features inception" in refusal("evaluate", run, "--copies-only", "--statistics", tmp_path / "batch.npz")


def test_the_large_dinov2_always_looks_at_224_px(tiny_dinov2):
    names = [
        features.FEATURE_NETWORKS[kind](str(tiny_dinov2), (32, 32), torch.device("cpu")).name
        for kind in ("dinov2", "dinov2-large")
    ]
    assert [name[-6:] for name in names] == ["112 px", "224 px"]


def test_the_list_names_each_images_nearest_file(tmp_path, evaluate):
    pixels = np.random.default_rng(0).integers(0, 256, (14, 8, 8, 3), dtype=np.uint8)
    names = [*(f"real/={index}.png" for index in range(10)), *(f"ours/{index}.png" for index in range(4))]
    for name, image in zip(names, [*pixels[:13], pixels[6, :, ::-1]], strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / name)
    common = tmp_path / "ours", "--data", tmp_path / "real", "--size", 8, "--copies-only", "--list"
    result = evaluate(*common, tmp_path / "near.csv")
    first, *others = csv.DictReader((tmp_path / "near.csv").open())
    assert first == {"sample": "3.png", "label": "", "nearest_file": "\t=6.png", "score": "0.000", "is_copy": "true"}
    assert [row["is_copy"] for row in others] == ["false"] * 3
    assert (result["copies"], result["copy_interval"]) == (1, pytest.approx([0.046, 0.699], abs=1e-3))
    assert "the input" in refusal("evaluate", *common, tmp_path / "real/=0.png", "--overwrite")


def test_a_search_of_other_images_does_not_clear_a_model_of_copying(run, tmp_path, tiny_dinov2, capsys):
    imago("export", run, "--out", tmp_path / "export")
    common = "compare", run, tmp_path / "export", "--weights", tiny_dinov2, "--count", 8, "--per-class", 0
    imago(*common)
    assert f"The training images of {tmp_path / 'export'} are not at hand" in capsys.readouterr().out
    imago("sample", run, "--count", 8, "--out", tmp_path / "drawn")
    imago(*common, "--data", tmp_path / "drawn", "--json")
    own, exported = json.loads(capsys.readouterr().out)
    assert (own["copies_of"], own["copies"]) == ("the training images", 0)
    assert exported["copies_of"] == "the --data images" and exported["copies"] > 0

    folder = RunFolder(run)
    score = folder.scores()[-1] | {"copies_of": "the --data images"}
    score["by_class"] = {"disc": Tally(0, 500).figures()}
    assert all(row["tally"].samples < 500 for row in class_rows({}, folder.metrics(), [score])[1])


def test_compare_scores_on_equal_seeds_and_keeps_the_scores(run, tmp_path, tiny_dinov2, evaluate, capsys):
    common = "--weights", tiny_dinov2, "--count", 24, "--per-class", 0
    imago("export", run, "--out", tmp_path / "export")
    sources = run, tmp_path / "export", run / "checkpoints/step_00000004"
    imago("compare", *sources, *common, "--try", "steps=1", "--json")
    results = json.loads(capsys.readouterr().out)
    assert [(each["step"], each["sampling"]["steps"]) for each in results] == [(12, 2), (12, 1)] * 2 + [(4, 2), (4, 1)]
    assert results[0]["kid"] == results[2]["kid"] == evaluate(run, *common)["kid"] != results[4]["kid"]
    (best,) = (each for each in results if each["is_best"])
    assert all(
        each["kid_above_best"] == pytest.approx(each["kid"] - best["kid"]) and each["kid"] >= best["kid"]
        for each in results
    )
    rows = tiles(run / "samples/comparison.png")
    assert rows.shape[:2] == (6, 10) and np.array_equal(rows[0], rows[2]) and not np.array_equal(rows[0], rows[1])
    kept = [json.loads(line) for line in (run / "scores.jsonl").read_text().splitlines()]
    assert sorted(each["kid"] for each in kept) == sorted(results[index]["kid"] for index in (0, 1, 4, 5))
    assert str(tmp_path) not in json.dumps(kept) and f"{results[4]['fd']:.1f}" in (run / "report.html").read_text()

    imago("compare", *sources[:2], *common)
    table = capsys.readouterr().out
    assert "lowest" in table and "+0.00000 ± 0.00000, cannot tell" in table and "0 of 24 (0% to 14%)" in table
    imago("export", run, "--out", tmp_path / "scored")
    assert f"FD {results[0]['fd']:.1f}" in (card := (tmp_path / "scored/README.md").read_text())
    assert card.count("24 samples against 24") == 1
    assert "NAME=VALUE" in refusal("compare", run, "--try", "30") and "steps" in refusal(
        "compare", run, "--try", "step=3"
    )
