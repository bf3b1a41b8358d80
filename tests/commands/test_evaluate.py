import json
import os

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch_fidelity import FeatureExtractorInceptionV3
from transformers import Dinov2Config, Dinov2Model

from tests.support.images import write_shapes
from tests.support.runs import QUIET, completed, imago, launch_command, refusal
from trainer.evaluation import features
from trainer.sampling import pipeline


@pytest.fixture(scope="module")
def tiny_dinov2(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dinov2")
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3)
    Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture
def evaluate(capsys):
    def evaluate(*arguments):
        capsys.readouterr()
        imago("evaluate", *arguments, "--json")
        return json.loads(capsys.readouterr().out)

    return evaluate


def test_a_run_is_scored_beside_real_images_and_two_ranks_agree(run, tiny_dinov2, evaluate, tmp_path, monkeypatch):
    arguments = run, "--weights", tiny_dinov2, "--count", 40
    result = evaluate(*arguments)
    assert [part["count"] for part in (result, result["real"], result["at_real_count"])] == [40, 30, 30]
    assert result["real"]["fid"] < result["at_real_count"]["fid"]
    assert "facebook" not in result["features"] and result["copy_rate"] == 0
    assert Image.open(result["neighbours"]).size == (78, 38)

    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    launched = completed(launch_command(2, "evaluate", *arguments, "--json", target=("-m", "trainer.cli")))
    assert json.loads(launched.stdout) == result


def test_reference_features_are_cached(run, tiny_dinov2, evaluate, monkeypatch):
    first, seen, as_rgb = evaluate(run, "--weights", tiny_dinov2), [], features.as_rgb
    monkeypatch.setattr(features, "as_rgb", lambda pixels: seen.append(len(pixels)) or as_rgb(pixels))
    assert evaluate(run, "--weights", tiny_dinov2) == first
    assert sum(seen) == first["count"] == 30


def test_features_cached_at_one_size_are_not_used_at_another(shapes, tiny_dinov2, evaluate, tmp_path, monkeypatch):
    arguments = shapes, "--data", shapes, "--weights", tiny_dinov2, "--count", 8
    evaluate(*arguments, "--size", 4)
    after_another_size = evaluate(*arguments, "--size", 16)
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path))
    assert after_another_size == evaluate(*arguments, "--size", 16)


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
    scores = {name: evaluate(tmp_path / name, "--data", reference, "--size", 32) for name in (*changes, "discs")}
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
    drawn, condition_of = [], pipeline.condition_of
    monkeypatch.setattr(
        pipeline, "condition_of", lambda *given: drawn.extend(given[2].tolist()) or condition_of(*given)
    )
    real = write_shapes(tmp_path / "real", 20, classes=("square", "square", "square", "disc"))
    evaluate(run, "--copies-only", "--data", real, "--count", 20)
    assert sorted(drawn) == [0] * 5 + [1] * 15


def test_an_export_needs_to_be_told_where_the_images_are(trained, shapes, tmp_path, tiny_dinov2, capsys):
    imago("export", trained, "--out", tmp_path / "model")
    assert "--data" in refusal("evaluate", tmp_path / "model")
    imago("evaluate", tmp_path / "model", "--data", shapes, "--weights", tiny_dinov2)
    output = capsys.readouterr().out
    assert "DINOv2" in output and output.count("30 : 30") == 2 and "Copy rate" in output
