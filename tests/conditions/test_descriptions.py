"""Attributes and text."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import trainer
from tests.support.described import write_described, write_encoder
from tests.support.features import write_dinov2
from tests.support.images import write_shapes
from tests.support.runs import assert_same_end, imago, refusal, rewind, train
from tests.support.runs import options as arguments
from trainer.data.attributes import MISSING, as_cells, asked_positions, positions, values_of, weights
from trainer.diffusion.condition import Parts
from trainer.sampling.conditions import condition_of
from trainer.sampling.steering import attributes_of

LEARNING = {"size": 8, "steps": 120, "batch": 16, "precision": "fp32", "model": {"widths": [32]}, "regularize": False}
LEARNING |= {"wandb": {"mode": "disabled"}, "preview": {"final": 4}, "eval": {"count": 0}, "sampling": {"steps": 6}}


def share_red(pixels):
    return np.mean(pixels[..., 0].mean(axis=(1, 2)) > pixels[..., 2].mean(axis=(1, 2)))


@pytest.fixture(scope="module")
def by_columns(described, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "columns"
    return trainer.fit(described / "photos", out=out, condition={"columns": "colour,weight"}, **LEARNING)


@pytest.fixture(scope="module")
def by_text(described, encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "text"
    trainer.fit(described / "photos", out=out, condition={"text": "caption", "encoder": encoder}, **LEARNING)
    return out


@pytest.mark.parametrize(
    ("cells", "values", "places"),
    [
        (["b", "NA", None, "a"], ["NA", "a", "b"], [2, 0, MISSING, 1]),
        (["1,5", "NA", "-2", "1.5"], [-2, 1.5], [1, MISSING, 0, 1]),
        (["caf\u00e9", "cafe\u0301"], ["caf\u00e9"], [0, 0]),
    ],
)
def test_cells_are_categories_or_numbers(cells, values, places):
    assert values_of("x", cells) == values and positions(values, cells).tolist() == places


def test_a_skewed_column_is_spread_evenly_and_a_missing_value_says_nothing():
    cells = [str(1.1**power) for power in range(81)]
    places = positions(values := values_of("x", cells), cells)
    assert places[::10].tolist() == list(range(9))
    assert float(as_cells({"x": values}, places[25:26])["x"]) == pytest.approx(1.1**25, rel=1e-4)
    (found,) = weights({"x": values}, torch.tensor([[1.25], [MISSING]]))
    assert found[0, :4].tolist() == [0, 0.75, 0.25, 0] and not found[1].any()


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["1,200", "950"], "decimal"),
        ([*map(str, range(50)), "12 kg"], "12 kg"),
        ([f"image {number}" for number in range(1001)], "--condition.text"),
        ([None, None], "empty"),
    ],
)
def test_a_doubtful_column_is_refused(cells, cause):
    with pytest.raises(trainer.UserError, match=cause):
        values_of("x", cells)


@pytest.mark.slow
def test_samples_have_the_attribute_that_is_set_and_the_rest_as_the_data_does(by_columns):
    assert not by_columns.classes  # the colour says the same
    for colour, share in (("red", 1), ("blue", 0)):
        assert share_red(by_columns.pixels(range(16), attributes={"colour": colour})) == pytest.approx(share, abs=0.2)
    assert 0.3 < share_red(by_columns.pixels(range(48))) < 0.7
    drawn = attributes_of(by_columns, range(64), 0, [-1] * 64, {"weight": 105})
    assert {as_cells(by_columns.config.condition.attributes, row)["colour"] for row in drawn} == {"red"}
    assert np.array_equal(by_columns.pixels([5]), by_columns.pixels(range(8), batch=1)[5:6])
    assert not (by_columns.denoiser.attribute_rows % 0.5).any()  # nobody's own weight is stored


def test_each_attribute_is_a_token_of_its_own_and_a_missing_one_is_padding(by_columns):
    rows = {"label": torch.full((3,), -1), "attributes": torch.tensor([[0, 2], [0, 5], [1, MISSING]])}
    vector, tokens = by_columns.denoiser.attributes(condition_of(by_columns.config, (), rows), None)
    assert not vector.any() and not tokens[2, 1].any()
    assert torch.equal(tokens[0, 0], tokens[1, 0]) and not torch.equal(tokens[0, 1], tokens[1, 1])


def test_what_a_model_does_not_take_gets_one_line(by_columns):
    for asked, cause in [
        ({"attributes": {"color": "red"}}, "its attributes are colour, weight"),
        ({"attributes": {"colour": "redd"}}, "try 'red'"),
        ({"attributes": {"weight": 500}}, "a number from"),
        ({"attributes": {"weight": "heavy"}}, "a number from"),
        ({"prompt": "a disc"}, "takes no prompt"),
    ]:
        with pytest.raises(trainer.UserError, match=cause):
            by_columns.sample(**asked)


@pytest.mark.slow
def test_samples_follow_their_prompts_and_an_export_carries_a_local_encoder(by_text, encoder, tmp_path):
    model, prompts = trainer.load(by_text, precision="fp32"), ["a red disc", "a small blue square"]
    pixels = model.pixels(range(32), prompt=prompts)
    assert (share_red(pixels[::2]), share_red(pixels[1::2])) == pytest.approx((1, 0), abs=0.2)
    assert np.abs(model.pixels(range(2), prompt=["", "a disc"])[0].astype(int) - model.pixels([0])[0]).max() <= 1
    imago("export", by_text, "--out", tmp_path / "model")
    assert np.array_equal(trainer.load(tmp_path / "model", precision="fp32").pixels(range(32), prompt=prompts), pixels)
    for file in (tmp_path / "model").rglob("*.json"):
        assert str(encoder.parent) not in file.read_text()
    write_encoder(tmp_path / "model/text_encoder", seed=1)
    with pytest.raises(trainer.UserError, match="not the text encoder"):
        trainer.load(tmp_path / "model").sample(prompt="a disc")


def test_padding_changes_nothing(by_text):
    model = trainer.load(by_text, precision="fp32")
    tokens = model.steering.encoder.encoded(["a disc", "a small red disc"])[:1].float()
    noisy, vector = torch.randn(1, 3, 8, 8), torch.zeros(1, 0)
    padded, bare = (model.denoiser(noisy, torch.ones(1), Parts(vector, None, each)) for each in (tokens, tokens[:, :2]))
    torch.testing.assert_close(padded, bare)


def test_copies_are_sought_with_the_training_captions(by_text, monkeypatch, capsys):
    from trainer.sampling import steering

    told, condition_of = [], steering.condition_of
    monkeypatch.setattr(steering, "condition_of", lambda *given: told.append(given[2]) or condition_of(*given))
    imago("evaluate", by_text, "--copies-only", "--count", 16, "--json")
    assert json.loads(capsys.readouterr().out)["has_prompts"]
    assert len(told[0]["tokens"].unique(dim=0)) >= 4


def test_a_run_keeps_to_its_own_cells(encoder, tmp_path, capsys):
    data = write_described(tmp_path / "data") / "photos"
    more = "--condition.columns", "weight", "--condition.text", "caption", "--condition.encoder", encoder
    whole = train(data, tmp_path / "whole", *more)
    (data / "metadata.csv").write_text((data / "metadata.csv").read_text().replace("a red", "a blue"))
    assert_same_end(train(data, rewind(shutil.copytree(whole, tmp_path / "resumed"), 4), *more), whole)
    assert "The column 'caption' has changed" in capsys.readouterr().err
    (whole / "images.cells.jsonl").write_text("{}\n")
    assert "missing or damaged" in refusal("train", *arguments(data, whole, *more))


def test_caption_files_are_a_column_and_bad_text_is_refused(shapes, encoder, tmp_path):
    def refused(data, *more):
        return refusal("train", *arguments(data, tmp_path / "run", "--condition.encoder", encoder, *more))

    assert "no column 'caption' for --condition.text" in refused(shapes, "--condition.text", "caption")
    data = shutil.copytree(shapes, tmp_path / "data")
    for file in data.glob("*/*.png"):
        file.with_suffix(".txt").write_text("un disque rouge\n")
    assert "cannot read 100% of the captions" in refused(data, "--condition.text", "caption")
    assert "lean U-Net" in refused(data, "--condition.text", "caption", "--model.kind", "blog")


def test_compare_says_when_a_model_had_no_prompts(by_columns, by_text, tmp_path, capsys):
    imago("export", by_text, "--out", tmp_path / "export")
    run = Path(by_columns.origin).parents[1]
    imago("compare", run, tmp_path / "export", "--weights", write_dinov2(tmp_path / "dinov2"), "--count", 8)
    assert "export had no prompts" in capsys.readouterr().out


def test_trackers_get_the_names_of_the_columns_and_not_their_cells(by_columns):
    assert "red" in str(by_columns.config.shareable()["condition"])
    assert by_columns.config.tracked()["condition"]["attributes"] == {}


def test_a_truth_value_is_taken_in_any_case():
    known = {"json": ["false", "true"], "excel": ["FALSE", "TRUE"]}
    assert asked_positions(known, {"json": "True", "excel": True}).tolist() == [1, 1]


def test_held_out_images_without_cells_are_remarked_on(described, tmp_path, capsys):
    held = write_shapes(tmp_path / "held", 4, seed=1)
    train(described / "photos", tmp_path / "run", "--condition.columns", "weight", "--held-out", held, "--steps", 1)
    assert "No held-out image has a weight" in capsys.readouterr().err
