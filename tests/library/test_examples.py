"""The files in examples/, as they are but for a tiny size and budget."""

import base64
import io
import re
import runpy
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from PIL import Image

import trainer
from tests.support.runs import ROOT, imago, metrics, status

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_example(shapes, tmp_path, monkeypatch):
    def tiny_fit(data, minutes, size, **options):
        for callback in options.get("callbacks", ()):
            callback.every = 3
        return fit(data, steps=6, size=8, wandb={"mode": "disabled"}, sampling={"steps": 2}, **options)

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return next(tmp_path.glob("runs/*"))

    fit = trainer.fit
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trainer, "fit", tiny_fit, raising=False)
    monkeypatch.setattr(sys, "argv", ["example", str(shapes)])
    return run


def test_each_is_short():
    assert max(len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")) < 60


def test_the_objective(run_example, tmp_path):
    last = metrics(run_example("learned_weighting.py"))[-1]
    assert last["loss"] != last["denoising"] and (tmp_path / "weighted.png").exists()


def test_the_callback(run_example):
    assert [row["step"] for row in metrics(run_example("contrast_callback.py")) if row["contrast"] > 0] == [3, 6]


def test_the_network_from_python_and_from_the_command(run_example, shapes, tmp_path):
    assert status(run_example("sized_network.py"))["state"] == "finished"
    arguments = "--data", shapes, "--size", 8, "--steps", 2, "--wandb.mode", "disabled", "--out", tmp_path / "command"
    imago("train", "--model.target", "examples.sized_network:Flat", *arguments)
    model = trainer.load(tmp_path / "command", trust_code=True).config.model
    assert (model.widths, model.depth, model.dropout) == ((48,), 3, "auto")


@pytest.mark.slow
def test_the_notebook_in_a_real_kernel_shows_a_bar_and_its_samples(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    text = (EXAMPLES / "array_in_a_notebook.py").read_text().replace("steps=400", "steps=4, sampling={'steps': 2}")
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(cell) for cell in re.split("(?m)^# %%.*", text)]
    )
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in notebook.cells[-2:]:
        *printed, shown = cell.outputs
        assert re.search(r"Step: +\d+%\|", "".join(each["text"] for each in printed))
        assert Image.open(io.BytesIO(base64.b64decode(shown["data"]["image/png"]))).width > 8 * 16
