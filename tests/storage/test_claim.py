import json
import shutil
import threading

import pytest

from trainer import claim
from trainer.claim import Claim, ClaimLostError
from trainer.errors import UserError


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 1.5)


def from_another_node(folder, **record):
    other = Claim(folder)
    other.record |= {"machine": "another-node", **record}
    return other


@pytest.mark.parametrize("holder", [Claim, from_another_node])
def test_a_live_job_keeps_its_folder(tmp_path, holder):
    with holder(tmp_path) as first:
        with pytest.raises(UserError, match="in use"), Claim(tmp_path):
            pass
        first.check()


def test_a_silent_job_loses_the_folder_and_knows_it(tmp_path):
    frozen = from_another_node(tmp_path, holding=True)
    frozen.file.write_text(json.dumps(frozen.record))
    with Claim(tmp_path), pytest.raises(ClaimLostError):
        frozen.check()


@pytest.mark.parametrize(
    "record", [{"process": [1, -1e6]}, {"machine": "another-node", "job": "7", "restarts": 0}], ids=["dead", "requeued"]
)
def test_a_job_known_to_be_gone_is_not_waited_for(tmp_path, monkeypatch, record):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr(claim.time, "sleep", lambda seconds: pytest.fail("it waited"))
    gone = Claim(tmp_path)
    gone.file.write_text(json.dumps(gone.record | record | {"holding": True}))
    with Claim(tmp_path):
        assert not gone.file.exists()


def test_a_copy_of_a_live_folder_is_free(tmp_path):
    with Claim(tmp_path / "run") as original:
        (tmp_path / "copy").mkdir()
        shutil.copy(original.file, tmp_path / "copy")
        with Claim(tmp_path / "copy") as copy:
            assert list((tmp_path / "copy").glob(".claim-*")) == [copy.file]


def test_a_users_file_is_not_taken_for_a_dead_claim(tmp_path):
    (tmp_path / ".claim-form.txt").write_text("mine")
    with Claim(tmp_path):
        assert (tmp_path / ".claim-form.txt").read_text() == "mine"


def test_of_jobs_that_start_together_exactly_one_wins(tmp_path):
    barrier, winners = threading.Barrier(4), []

    def contend():
        contender = Claim(tmp_path)
        barrier.wait()
        try:
            with contender:
                winners.append(contender)
                barrier.wait()
        except UserError:
            barrier.wait()

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(winners) == 1
