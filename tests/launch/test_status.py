"""What job scripts read from `imago status`."""

import json

import pytest

from tests.support.runs import imago


@pytest.mark.parametrize(
    ("flags", "is_trial"),
    [
        ("", False),
        ("--dry-run", True),
        ("--dry-run=on", True),
        ("--dry-run off", False),
        ("--self_test", True),
        ("--config trial.yaml", True),
        ("--config trial.yaml --self-test off", False),
    ],
)
def test_it_says_whether_a_launch_is_a_trial(run, flags, is_trial, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trial.yaml").write_text("self_test: true\n")
    capsys.readouterr()
    imago("status", "--json", "--out", run, *flags.split())
    assert json.loads(capsys.readouterr().out)["trial"] is is_trial
    imago("status", "--out", run, *flags.split())
    assert capsys.readouterr().out == f"finished 12 {run}\n"  # copies of older job scripts parse this line
