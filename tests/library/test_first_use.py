"""What a newcomer tries first."""

from importlib.metadata import version

import numpy as np
import pytest

import trainer
from tests.support.runs import imago, train
from trainer.storage.run_folder import RunFolder


def test_the_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit, match="0"):
        imago("--version")
    assert capsys.readouterr().out == f"imago {version('imago-diffusion')}\n"


def test_a_notebook_completes_the_names_and_shows_a_model_in_one_line(trained):
    model = trainer.load(trained)
    assert {"fit", "load"} < set(dir(trainer)) and "8x8" in repr(model) and "\n" not in repr(model)
    assert np.array_equal(model.pixels(3), model.pixels(range(3)))


def test_a_fine_tune_frames_and_mirrors_as_its_source_did_unless_told_otherwise(shapes, tmp_path, capsys):
    brief = "--steps", 1, "--eval.count", 0, "--preview.final", 0
    source = train(shapes, tmp_path / "source", *brief, "--dataset.fit", "patches", "--dataset.flip", "off")
    for name, more, fit in (("same", (), "patches"), ("other", ("--dataset.fit", "crop"), "crop")):
        options = RunFolder(train(shapes, tmp_path / name, *brief, "--init", source, *more)).read_config().dataset
        assert (options.fit, options.flip) == (fit, False)
    assert "Init       source" in capsys.readouterr().err
