"""Pictures and options that a command must not lose."""

import base64
import shutil

import pytest

from tests.support.runs import imago, refusal
from trainer.evaluation.report import write_report
from trainer.storage.run_folder import RunFolder


def test_a_runs_picture_is_named_from_the_current_folder(run, monkeypatch, capsys):
    monkeypatch.chdir(run.parent)
    imago("evaluate", run.name, "--copies-only", "--count", 4)
    assert f"The closest pairs: {run.name}/samples/neighbours_00000012.png" in capsys.readouterr().out


def test_steered_samples_are_in_the_runs_report_but_not_in_a_shared_one(run, shapes, tmp_path):
    folder = RunFolder(run)
    shutil.copyfile(next(shapes.glob("*/*.png")), folder.picture("described"))
    picture = base64.b64encode(folder.picture("described").read_bytes()).decode()
    write_report(folder, folder.metrics())
    imago("report", run, "--out", tmp_path / "shared.html")
    assert picture in folder.report_file.read_text() and picture not in (tmp_path / "shared.html").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sample RUN --grid a.png --trajectory new/../a.png", "two of the outputs"),
        ("sample RUN --out . --grid 00003.png", "two of the outputs"),
        ("evaluate RUN --copies-only --size 4", "--size is for a folder"),
        ("evaluate DATA --data DATA --copies-only --steps 3", "sampling options have no effect"),
    ],
)
def test_an_option_that_would_be_lost_is_refused(trained, shapes, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(*({"RUN": trained, "DATA": shapes}.get(word, word) for word in command.split()))
    assert not list(tmp_path.iterdir())
