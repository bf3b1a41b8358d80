import pytest
from scipy.stats import binomtest

from trainer.storage.copy_history import CopyHistory, CopyRecord, records_of


def history(*records, safe_steps=10, sampling="usual"):
    """Of (copies, samples), at steps 10, 20 and so on."""
    rows = (
        {"step": 10 * index, "copy_rate": copies / samples, "copy_samples": samples, "sampling": "usual"}
        for index, (copies, samples) in enumerate(records, 1)
    )
    return CopyHistory(records_of(rows), safe_steps, sampling)


@pytest.mark.parametrize("samples", [32, 192, 960])
def test_the_highest_rate_is_scipys(samples):
    for copies in range(20):
        upper = binomtest(copies, samples).proportion_ci(0.95, "wilson").high
        assert CopyRecord(1, copies / samples, samples).highest_rate == pytest.approx(upper, abs=1e-4)


def test_only_few_passes_or_enough_samples_clear_a_checkpoint():
    measured = history((0, 192), (8, 192), (0, 192), (2, 192), (0, 32))
    assert [step for step in range(5, 60, 5) if measured.is_cleared(step)] == [5, 10, 30]
    assert [measured.choice(steps) for steps in ([10, 20, 30, 40, 55], [10, 20], [20, 40, 55])] == [30, 10, 40]


def test_copies_within_the_first_passes_still_count():
    early = history((0, 16), (30, 192), safe_steps=100)
    assert (early.choice([10, 20]), early.choice([10, 20, 25])) == (10, 25)


def test_samples_drawn_another_way_clear_nothing():
    changed = history((0, 192), (9, 192), sampling="other")
    assert (changed.choice([10, 20]), changed.is_cleared(10)) == (10, False)


@pytest.mark.parametrize(("rates", "chosen"), [({10: 0, 20: 0.06, 30: 0}, 10), ({10: 0, 20: 0}, 30), ({}, 30)])
def test_rows_of_format_1_guide_the_choice_but_clear_nothing(rates, chosen):
    old = CopyHistory(records_of({"step": step, "copy_rate": rate} for step, rate in rates.items()), 5, "usual")
    assert (old.choice([10, 20, 30]), old.is_cleared(chosen)) == (chosen, False)


def test_repetitive_data_is_accepted_at_its_own_rate_but_is_not_called_clear():
    repetitive = CopyHistory({10: CopyRecord(10, 0.05, 960, copy_allowance=0.05, sampling="usual")}, 5, "usual")
    assert (repetitive.is_acceptable(10), repetitive.is_cleared(10)) == (True, False)
