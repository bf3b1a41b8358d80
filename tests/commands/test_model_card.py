"""A model card claims only what was measured with the model's sampling options."""

from dataclasses import replace

from tests.support.runs import imago
from trainer.evaluation.report import class_rows
from trainer.sampling.model_card import write_card
from trainer.storage.copy_tally import Tally
from trainer.storage.opening import open_model
from trainer.storage.run_folder import RunFolder


def card_of(run, out):
    imago("export", run, "--newest", "--out", out)
    return (out / "README.md").read_text()


def with_last_row(run, **figures):
    folder = RunFolder(run)
    *earlier, last = folder.metrics()
    folder.write_metrics([*earlier, last | figures])


def test_an_exports_card_keeps_its_edits_and_names_the_options_that_it_describes(trained, tmp_path):
    card_of(trained, model := tmp_path / "model")
    card = model / "README.md"
    card.write_bytes(edited := card.read_bytes() + b"Caf\xe9\r\n")
    imago("settings", model, "--steps", 2)
    assert card.read_bytes() == edited
    for steps in (5, 7):
        imago("settings", model, "--steps", steps)
        (note,) = set(card.read_bytes().splitlines()) - set(edited.splitlines())
        assert b"have been changed" in note and b"--steps 2 " in note
    assert card.read_bytes().index(note) < card.read_bytes().index(b"samples.png")
    imago("settings", model, "--steps", 2)
    assert card.read_bytes() == edited


def test_other_settings_take_the_old_scores_off_the_card(run, tmp_path):
    basis = f"{RunFolder(run).metrics()[-1]['sampling']} 0123456789ab"
    with_last_row(run, kid=0.5, kid_error=0.1, kid_samples=64, recall=0.3, kid_basis=basis)
    before = card_of(run, tmp_path / "before")
    imago("settings", run, "--steps", 5)
    after = card_of(run, tmp_path / "after")
    for figure in ("KID 0.5", "| 0 of 2 |"):
        assert figure in before and figure not in after


def test_other_settings_do_not_take_copies_off_the_card(run, tmp_path):
    with_last_row(run, copy_rate=0.25, copy_samples=200, copy_classes={"disc": {"copies": 50, "samples": 100}})
    imago("settings", run, "--steps", 5)
    assert "reproduces some of its training images, in the class disc" in card_of(run, tmp_path / "model")


def test_the_card_and_the_report_agree_on_a_search_of_other_images(run, tmp_path):
    folder = RunFolder(run)
    by_class = {"disc": Tally(40, 200).figures(), "square": Tally(0, 200).figures()}
    score = {"step": 12, "method": "", "copies_of": "the --data images", "is_own_sampling": True, "by_class": by_class}
    sampling = folder.read_config().sampling.model_dump(exclude_none=True)
    folder.add_score(score | Tally(40, 400).figures() | {"sampling": sampling})
    _, rows = class_rows({}, folder.metrics(), folder.scores())
    assert {row["name"]: row["tally"].count for row in rows} == {"disc": "40 of 200", "square": "0 of 2"}
    card = card_of(run, tmp_path / "model")
    assert "| 40 of 200 |" in card and "| 0 of 2 |" in card


def test_local_pairs_are_named_without_an_empty_hash(trained, tmp_path):
    model = open_model(str(trained))
    paired = replace(model, config=model.config.updated({"condition.image": "sketches"}), pins={"pairs": {}})
    write_card(paired, tmp_path, "imago", None, ".")
    assert "like those of sketches |" in (tmp_path / "README.md").read_text()
