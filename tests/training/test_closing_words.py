"""What a run says as it resumes and ends."""

import logging

import pytest

from tests.support.runs import imago, rewind
from trainer.storage.run_folder import RunFolder
from trainer.tracking.wandb_mirror import WandbMirror


def test_only_an_unfinished_run_resumes_and_the_verdict_has_a_line_for_each_sentence(run, capsys):
    imago("train", "--out", run, "--preview.final", 0)
    said = capsys.readouterr().err
    assert "measured and drawn again" in said and "Resuming" not in said
    assert "Finished at step 12.\n  Imago cannot tell" in said and ".\n  0 of 4 samples" in said
    RunFolder(run).picture("described").write_bytes(b"of the end that the run no longer has")
    imago("train", "--out", rewind(run, 8))
    assert "Resuming from step 8." in capsys.readouterr().err and not RunFolder(run).picture("described").exists()


@pytest.mark.parametrize(("project", "is_told"), [(None, False), ("mine", True)])
def test_only_someone_who_uses_wandb_is_told_to_upload(run, monkeypatch, caplog, project, is_told):
    monkeypatch.chdir(run)
    if project:
        monkeypatch.setenv("WANDB_PROJECT", project)
    config = RunFolder(run).read_config().updated({"wandb.mode": "auto"})
    with caplog.at_level(logging.INFO, "trainer"):
        WandbMirror(config, RunFolder(run), "abc").close(failed=False)
    assert ("W&B does not have all" in caplog.text) == is_told and any(run.glob("wandb/offline-run-*"))
