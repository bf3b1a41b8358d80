import pytest
from scipy.stats import binomtest

from trainer.storage.copy_history import CopyHistory, CopyRecord


def history(*records):
    """Of (copies, samples, novelty), at steps 10, 20 and so on."""
    return CopyHistory(
        {
            10 * index: CopyRecord(10 * index, copies / samples, samples, novelty=novelty)
            for index, (copies, samples, novelty) in enumerate(records, 1)
        }
    )


@pytest.mark.parametrize("samples", [32, 160, 320, 960])
def test_a_rate_is_proven_as_scipys_interval_says(samples):
    for copies in range(20):
        upper = binomtest(copies, samples, alternative="less").proportion_ci(0.95, "wilson").high
        assert CopyRecord(1, copies / samples, samples).is_proven == (upper < 0.02)


def test_a_run_without_signs_gives_its_newest_and_keeps_its_last_measured():
    quiet = history((0, 32, 1.1), (0, 32, 1.0))
    assert (quiet.choice([10, 20, 25]), quiet.fallback([10, 20, 25])) == (25, 20)


def test_once_a_run_memorises_only_evidence_clears_a_checkpoint():
    measured = history((0, 32, 1.0), (8, 160, 0.8), (0, 160, 0.9), (2, 160, 0.9), (0, 16, 1.0))
    assert [step for step in range(5, 60, 5) if measured.is_cleared(step)] == [5, 10, 30]
    assert [measured.choice(steps) for steps in ([10, 20, 30, 40, 55], [10, 20], [20, 40, 55])] == [30, 10, 40]


def test_rows_of_format_1_clear_only_what_came_before_the_copies():
    old = CopyHistory.of({"step": step, "copy_rate": rate} for step, rate in {10: 0, 20: 0.06, 30: 0}.items())
    assert old.choice([10, 20, 30]) == 10


def test_data_whose_real_images_look_like_copies_gets_a_higher_limit():
    limits = [CopyRecord(1, 0, unseen_copy_rate=rate).limit for rate in (0, 0.01, 0.1)]
    assert limits == pytest.approx([0.02, 0.02, 0.12])
