"""What clears a stored checkpoint of copying, and what commands say of that."""

import json
import logging
import shutil

import pytest

from tests.storage.test_formats import STORED
from tests.support.images import write_shapes
from tests.support.runs import assert_same_end, imago, metrics, rewind, status, train
from trainer.storage.copy_evidence import CopyEvidence
from trainer.storage.copy_tally import Tally
from trainer.storage.opening import announce, open_model
from trainer.storage.run_folder import RunFolder


@pytest.fixture
def announced(caplog):
    def said(run):
        caplog.clear()
        with caplog.at_level(logging.INFO, "trainer"):
            announce(open_model(str(run), newest=True))
        return caplog.text

    return said


def add_score(run, **tallies):
    """As `imago evaluate --copies-only` would, with these counts by class."""
    pooled = Tally(sum(each.copies for each in tallies.values()), sum(each.samples for each in tallies.values()))
    sampling = open_model(str(run), newest=True).config.sampling.model_dump(exclude_none=True)
    score = {"step": 12, "method": "", "sampling": sampling, "is_own_sampling": True} | pooled.figures()
    by_class = {name: tally.figures() for name, tally in tallies.items()}
    RunFolder(run).add_score(score | {"copies_of": "the training images", "by_class": by_class})


def test_evaluate_clears_a_checkpoint_for_the_options_that_it_drew_with(run, announced):
    assert "0 of 4 samples" in (said := announced(run)) and "cleared of copying, as it has made fewer" in said
    (folder := RunFolder(run)).update_status(safe_steps=1)
    assert "No checkpoint of this run is known" in announced(run)
    imago("evaluate", run, "--copies-only")
    assert "in 0 of 192 samples" in (said := announced(run)) and "It is cleared of copying.\n" in said
    assert "0 of 4" not in said and "WARNING" not in said
    folder.write_config(folder.read_config().with_sampling({"guidance": 5}))
    assert "No checkpoint of this run is known" in announced(run)


@pytest.mark.parametrize(
    ("safe_steps", "tallies"),
    [
        (1, {"disc": Tally(0, 500)}),
        (100, {"disc": Tally(0, 2000), "square": Tally(9, 200)}),
        (100, {"disc": Tally(1, 40), "square": Tally(1, 40)}),
    ],
)
def test_one_class_alone_or_some_copies_clear_nothing(run, announced, safe_steps, tallies):
    RunFolder(run).update_status(safe_steps=safe_steps)
    add_score(run, **tallies)
    assert "is cleared" not in (said := announced(run)) and "known to have under 2% copies" in said


@pytest.mark.parametrize("number", [1, 4])
def test_an_older_runs_rare_class_of_duplicates_is_not_called_safe(tmp_path, number):
    plain, repeated = (shutil.copytree(STORED / f"{number}/run", tmp_path / name) for name in ("plain", "repeated"))
    lines = (repeated / "images.jsonl").read_text().splitlines()
    rare = json.loads(lines[1]) | {"label": 1}
    common = [rare | {"id": f"{index:x}", "look": f"{index:x}", "label": 0} for index in range(1, 5000)]
    if "look" not in rare:
        common = [{name: value for name, value in each.items() if name != "look"} for each in common]
    (repeated / "images.jsonl").write_text("\n".join([lines[0], *map(json.dumps, common + 20 * [rare])]))
    assert [CopyEvidence.of(open_model(str(run))).is_cleared for run in (plain, repeated)] == [True, False]


def test_a_fine_tune_on_its_sources_images_ends_with_a_check(shapes, run, tmp_path):
    RunFolder(run).update_status(safe_steps=12)  # so it has used up its passes
    more = write_shapes(shutil.copytree(shapes, tmp_path / "more"), 2, seed=1)
    tuned = train(more, tmp_path / "tuned", "--init", run, "--steps", 5)
    assert status(tuned)["safe_steps"] == 0 and metrics(tuned)[-1]["copy_samples"] >= 192
    resumed = rewind(shutil.copytree(tuned, tmp_path / "resumed"), 4)
    assert_same_end(train(more, resumed, "--steps", 5), tuned)
    other = train(write_shapes(tmp_path / "other", 12, seed=2), tmp_path / "apart", "--init", run, "--steps", 1)
    assert CopyEvidence.of(open_model(str(other))).is_cleared_by_training and metrics(other)[-1]["copy_samples"] == 4
