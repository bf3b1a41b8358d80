import pytest
from scipy.stats import binomtest

from trainer.evaluation.verdict import earlier_copying
from trainer.storage.best import best_step
from trainer.storage.copy_history import CopyHistory, CopyRecord, records_of, standing_record
from trainer.storage.copy_tally import Tally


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
        interval = binomtest(copies, samples).proportion_ci(0.95, "wilson")
        assert CopyRecord(1, copies / samples, samples).highest_rate == pytest.approx(interval.high, abs=1e-4)
        assert Tally(copies, samples).interval == pytest.approx(tuple(interval), abs=1e-4)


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


def by_class(step, **tallies):
    copies, samples = (sum(getattr(each, name) for each in tallies.values()) for name in ("copies", "samples"))
    at_risk = sum(bool(each.required) for each in tallies.values())
    return CopyRecord(step, copies / samples, samples, 0, 1, "usual", tallies, at_risk).as_row()


@pytest.mark.parametrize(
    ("rare", "is_acceptable", "is_cleared", "said"),
    [
        (Tally(0, 192, required=192), True, True, "class 'rare', 0 of 192"),
        (Tally(0, 40, required=40), True, False, "does not show a rate under 2% for 1 class"),
        (Tally(0, 40, required=192), False, False, "does not show"),
        (Tally(2, 192, required=192), False, False, "class 'rare', 2 of 192"),
        (Tally(7, 20, required=20), False, False, "found in class 'rare', 7 of 20 samples (95% interval 18% to 57%)"),
    ],
)
def test_many_clean_samples_of_one_class_do_not_vouch_for_another(rare, is_acceptable, is_cleared, said):
    measured = CopyHistory(records_of([by_class(10, common=Tally(0, 2000), rare=rare)]), 5, "usual", has_classes=True)
    assert measured.records[10].pooled.is_proven and said in str(measured.records[10])
    assert (measured.is_acceptable(10), measured.is_cleared(10)) == (is_acceptable, is_cleared)


def test_an_older_formats_pooled_count_clears_no_model_with_classes():
    pooled = CopyHistory(history((0, 192)).records, 5, "usual", has_classes=True)
    assert (pooled.is_acceptable(10), pooled.is_cleared(10)) == (True, False)


def test_a_few_clean_samples_neither_withdraw_a_finding_nor_make_a_copier_best():
    tallies = [Tally(0, 192), Tally(0, 16), Tally(30, 192), Tally(0, 16), Tally(0, 192)]
    rows = [
        by_class(step, only=tally) | {"kid": 10 - step, "kid_basis": "one", "held_out_error": step}
        for step, tally in enumerate(tallies, 1)
    ]
    assert [standing_record(rows[:count]).step for count in (2, 3, 4, 5)] == [2, 3, 3, 5]
    assert [best_step(rows[:count]) for count in (2, 3, 4, 5)] == [2, 2, 2, 5]
    assert "found copies in class 'only' at step 3" in earlier_copying(rows) and not earlier_copying(rows[:2])
    assert (best_step(rows, among={1, 4}), best_step(rows, among={3, 4})) == (1, 3)
