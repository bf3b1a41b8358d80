"""`trainer.fit`, and the parts that a user can bring to it."""

import logging
import random
import shutil
import signal
import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from PIL import Image
from safetensors.torch import load_file

import trainer
from examples.contrast_callback import Contrast
from examples.learned_weighting import LearnedWeighting
from examples.tiny_network import Tiny
from tests.support.runs import (
    ROOT,
    assert_same_end,
    completed,
    imago,
    launch_command,
    losses,
    metrics,
    refusal,
    rewind,
    saved_steps,
    status,
)
from trainer.storage.checkpoint import newest_good
from trainer.storage.run_folder import RunFolder

# The options of the `trained` run.
TINY = {
    "size": 8,
    "batch": 12,
    "steps": 12,
    "precision": "fp32",
    "wandb": {"mode": "disabled"},
    "sampling": {"steps": 2},
    "preview": {"final": 2},
    "eval": {"count": 4},
    "checkpoint": {"every": 4},
    "log": {"every": 3},
    "model": {"widths": [32, 32], "dropout": 0.2},
    "diffusion": {"augment": 0.2},
}


def fit(data, out, **more):
    return trainer.fit(data, out=out, **TINY | more)


def seeded(make):
    torch.manual_seed(0)
    return make()


@pytest.fixture(scope="module")
def array(shapes):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(shapes.rglob("*.png"))])


class At(trainer.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def is_due(self, trainer):
        return trainer.step == self.step

    def run(self, trainer):
        self.action(trainer)


def test_it_trains_the_commands_run_and_returns_its_model(shapes, trained, tmp_path):
    model = fit(shapes, tmp_path / "run")
    assert_same_end(tmp_path / "run", trained)
    assert (model.pixels(range(2), 0) == trainer.load(trained, precision="fp32").pixels(range(2), 0)).all()


def test_a_run_on_an_array_resumes_by_either_way_and_refuses_another_array(array, tmp_path, capsys):
    whole = tmp_path / "whole"
    fit(array, whole)
    fit(array, by_fit := rewind(shutil.copytree(whole, tmp_path / "fit"), 4))
    imago("train", "--out", by_command := rewind(shutil.copytree(whole, tmp_path / "command"), 8))
    assert_same_end(by_fit, whole)
    assert_same_end(by_command, whole)
    imago("evaluate", whole, "--copies-only", "--count", 8)
    assert "of 8 samples" in capsys.readouterr().out
    with pytest.raises(trainer.UserError, match="other images"):
        fit(255 - array, whole, steps=20)


def test_several_runs_in_one_process_leave_it_as_they_found_it(array, tmp_path):
    def process():
        logger, handlers = logging.getLogger("trainer"), map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))
        states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return *handlers, *states, [*logger.handlers], logger.level, logger.propagate, [*logging.root.handlers]

    before = process()
    models = [fit(array, tmp_path / precision, precision=precision, steps=2) for precision in ("bf16", "fp32")]
    assert [model.denoiser.dtype for model in models] == [torch.bfloat16, torch.float32]
    assert process() == before


def raise_interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("action", [lambda _: signal.raise_signal(signal.SIGINT), lambda run: run.stop()])
def test_an_interrupt_or_a_callbacks_stop_saves_and_returns(shapes, trained, tmp_path, action):
    model = fit(shapes, tmp_path / "run", callbacks=[At(6, action)])
    assert model.origin.endswith("step_00000006") and status(tmp_path / "run")["state"] == "stopped"
    fit(shapes, tmp_path / "run", callbacks=[At(6, action)])
    assert_same_end(tmp_path / "run", trained)


def test_a_keyboard_interrupt_that_is_raised_saves_and_returns_too(shapes, tmp_path):
    assert fit(shapes, tmp_path / "run", callbacks=[At(5, raise_interrupt)]).origin.endswith("step_00000005")


def test_a_term_reaches_the_callers_handler_after_the_save(shapes, tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(saved_steps(tmp_path / "run")))
    try:
        fit(shapes, tmp_path / "run", callbacks=[At(5, lambda _: signal.raise_signal(signal.SIGTERM))])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [[4, 5]]


def test_it_runs_in_a_thread(shapes, tmp_path):
    thread = threading.Thread(target=partial(fit, shapes, tmp_path / "run", steps=2))
    thread.start()
    thread.join()
    assert status(tmp_path / "run")["state"] == "finished"


def test_an_objectives_head_is_trained_saved_and_resumed_but_not_exported(shapes, tmp_path):
    whole, objective = tmp_path / "whole", seeded(LearnedWeighting)
    fit(shapes, whole, objective=objective)
    head = newest_good(whole / "checkpoints").tensors("objective.")
    assert not torch.equal(head["head.0.weight"], seeded(LearnedWeighting).head[0].weight)
    resumed = rewind(shutil.copytree(whole, tmp_path / "resumed"), 4)
    assert "objective LearnedWeighting" in refusal("train", "--out", resumed)
    fit(shapes, resumed, objective=LearnedWeighting())
    assert_same_end(resumed, whole)
    imago("export", whole, "--out", tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    assert {name.removeprefix("guide.").partition(".")[0] for name in exported} == {"network", "process"}


def test_losses_without_a_total_are_added_up_and_columns_reach_the_objective(shapes, tmp_path):
    class TwoParts(trainer.Denoising):
        def forward(self, denoiser, batch):
            assert batch.columns["image"].shape == (12, 8, 8, 3) and batch.columns["index"].max() < 56
            return {
                "error": super().forward(denoiser, batch)["loss"],
                "mean_label": batch.columns["label"].float().mean(),
            }

    fit(shapes, tmp_path / "run", objective=TwoParts())
    row = metrics(tmp_path / "run")[0]
    assert row["loss"] == pytest.approx(row["error"] + row["mean_label"]) and 0 < row["mean_label"] < 1


@pytest.mark.parametrize("step", [4, 8])
@pytest.mark.parametrize("has_row", [True, False])
@pytest.mark.slow
def test_a_callbacks_state_resumes_exactly(shapes, tmp_path, step, has_row):
    class Counter(trainer.Callback):
        every, calls = 2, 0

        def run(self, trainer):
            self.calls += 1
            return {"calls": torch.tensor(self.calls)}

        def state_dict(self):
            return {"calls": self.calls}

    whole = tmp_path / "whole"
    fit(shapes, whole, callbacks=[Counter(), Contrast(4)])
    resumed = rewind(shutil.copytree(whole, tmp_path / "resumed"), step)
    lines = (resumed / "metrics.jsonl").read_text().splitlines(keepends=True)
    (resumed / "metrics.jsonl").write_text("".join(line for line in lines if has_row or f'"step": {step},' not in line))
    fit(shapes, resumed, callbacks=[Counter(), Contrast(4)])
    assert_same_end(resumed, whole)
    assert metrics(whole)[-1]["calls"] == 6


def test_a_network_that_cannot_be_imported_trains_and_loads_by_its_class(shapes, tmp_path):
    class Local(Tiny):
        pass

    model = fit(shapes, tmp_path / "run", network=Local, model={"options": {"width": 8}})
    again = trainer.load(tmp_path / "run", network=Local, precision="fp32")
    assert again.denoiser.network.first.out_channels == 8
    assert (again.pixels(range(2), 0) == model.pixels(range(2), 0)).all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"stepz": 3}, "did you mean `steps`"),
        ({"optimizer": {"lr": -1}}, "--optimizer.lr"),
        ({"minutes": 1}, "one budget"),
        ({"network": Tiny(3, 3, 0)}, "not an instance"),
        ({"objective": LearnedWeighting}, "an instance"),
        ({"callbacks": [print]}, "trainer.Callback"),
    ],
)
def test_a_bad_argument_gets_one_message_and_leaves_no_run(shapes, tmp_path, arguments, cause):
    with pytest.raises(trainer.UserError, match=cause):
        fit(shapes, tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_script_fits_twice_on_two_ranks_as_one_rank_would(shapes, tmp_path):
    (tmp_path / "script.py").write_text(
        f"""import sys
sys.path.insert(0, {str(ROOT)!r})
from tests.library.test_fit import *
for name in ("first", "second"):
    out = {str(tmp_path)!r} + "/" + name
    model = fit({str(shapes)!r}, out, objective=seeded(LearnedWeighting), callbacks=[Contrast(4)])
    assert len(model.sample(2)) == 2
"""
    )
    completed(launch_command(2, target=(tmp_path / "script.py",)))
    fit(shapes, tmp_path / "alone", objective=seeded(LearnedWeighting), callbacks=[Contrast(4)])
    assert_same_end(tmp_path / "second", tmp_path / "first")
    assert len(list(tmp_path.glob("first/checkpoints/step_00000012/shard*"))) == 2
    assert losses(tmp_path / "first") == pytest.approx(losses(tmp_path / "alone"), rel=1e-3)


def test_sample_takes_a_list_of_labels_and_its_own_noise(trained):
    model = trainer.load(trained, precision="fp32")
    listed = np.stack(model.sample(label=["square", "square", "disc"])).astype(int)
    assert np.abs(listed[:2] - np.stack(model.sample(2, label="square"))).max() <= 1
    assert np.abs(listed[2] - model.sample(3, label="disc")[2]).max() <= 1
    noise = torch.randn(3, *model.shape)
    drawn = [np.stack(model.sample(noise=noise, seed=seed, sampler="ddim", batch=2)) for seed in (0, 1)]
    assert len(drawn[0]) == 3 and (drawn[0] == drawn[1]).all()
    assert (drawn[0][2] == model.sample(noise=noise[2:], sampler="ddim")[0]).all()
    with pytest.raises(trainer.UserError, match=r"shape \(2, 3, 8, 8\)"):
        model.sample(2, noise=noise)


def test_the_callers_own_accelerator_and_grad_mode_neither_reach_the_run_nor_change(shapes, trained, tmp_path):
    own = Accelerator(gradient_accumulation_steps=4, cpu=True)
    try:
        with own.accumulate(torch.nn.Linear(1, 1)), torch.inference_mode():
            fit(shapes, tmp_path / "run")
        assert own.gradient_accumulation_steps == 4
    finally:
        own.gradient_state._reset_state()
        AcceleratorState._reset_state()
    assert_same_end(tmp_path / "run", trained)


@pytest.mark.slow
def test_a_callback_that_samples_on_one_rank_does_not_hang_a_stop(shapes, tmp_path):
    (tmp_path / "script.py").write_text(
        f"""import sys, time
sys.path.insert(0, {str(ROOT)!r})
from tests.library.test_fit import *
import trainer.training.callbacks.checkpoints as checkpoints
checkpoints.SECONDS_BETWEEN_POLLS = 0  # a poll at every step, however quick
def sample(run):
    if run.is_main:
        signal.raise_signal(signal.SIGINT)
        run.model.sample(2)
fit({str(shapes)!r}, {str(tmp_path / "run")!r}, callbacks=[At(5, sample)])
"""
    )
    completed(launch_command(2, target=(tmp_path / "script.py",)))
    assert (status(tmp_path / "run")["state"], saved_steps(tmp_path / "run")) == ("stopped", [4, 7])


def test_a_callback_may_sample_on_its_way_out_of_an_interrupted_run(shapes, tmp_path):
    class Farewell(At):
        @contextmanager
        def running(self, trainer):
            yield
            self.samples = trainer.model.sample(2)

    fit(shapes, tmp_path / "run", callbacks=[farewell := Farewell(5, lambda _: signal.raise_signal(signal.SIGINT))])
    assert (len(farewell.samples), saved_steps(tmp_path / "run")) == (2, [4, 5])


def test_a_callback_that_watches_rows_and_draws_random_numbers_resumes_exactly(shapes, tmp_path):
    class Watcher(trainer.Callback):
        every = 6

        def __init__(self):
            self.steps, self.drawn = [], []

        def run(self, trainer):
            self.drawn.append(torch.rand(()))

        def on_row(self, trainer, row):
            self.steps.append(row["step"])

        def state_dict(self):
            return {"steps": self.steps, "drawn": self.drawn}

    fit(shapes, tmp_path / "run", callbacks=[whole := Watcher()], checkpoint={"every": 6})
    fit(shapes, rewind(tmp_path / "run", 6), callbacks=[resumed := Watcher()], checkpoint={"every": 6})
    assert (resumed.steps, resumed.drawn) == (whole.steps, whole.drawn) and whole.steps == [3, 6, 9, 12]


@pytest.mark.parametrize(
    ("returned", "cause"), [(0.5, "dict of numbers"), ({"a": {}}, "dict of numbers"), ({"epoch": 0}, "rename")]
)
def test_a_callbacks_mistake_is_named_and_loses_no_step(shapes, tmp_path, returned, cause):
    class Odd(At):
        def run(self, trainer):
            return returned

    with pytest.raises(trainer.UserError, match=f"Odd.run.*{cause}"):
        fit(shapes, tmp_path / "run", callbacks=[Odd(7, None)])
    assert saved_steps(tmp_path / "run") == [4, 7]


def test_a_rising_weight_a_loss_that_comes_and_goes_and_a_mask_are_no_divergence(shapes, tmp_path):
    class Masked(Tiny):
        def __init__(self, **shape):
            super().__init__(**shape)
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))

        def forward(self, *inputs):
            return super().forward(*inputs) * self.mask.softmax(0)[0]

    class Ramped(trainer.Denoising):
        def forward(self, denoiser, batch):
            loss = super().forward(denoiser, batch)["loss"]
            return {"loss": (1 + 20 * batch.step) * loss} | ({"low": loss} if batch.quantile[0] < 0.5 else {})

    fit(shapes, tmp_path / "run", network=Masked, objective=Ramped(), accumulate=2)
    assert saved_steps(tmp_path / "run") == [4, 8, 12] and losses(tmp_path / "run")[-1] > 100


def test_a_dry_run_leaves_the_callers_objective_untrained(shapes, tmp_path):
    objective = seeded(LearnedWeighting)
    assert fit(shapes, tmp_path / "run", objective=objective, dry_run=True) is None
    torch.testing.assert_close(objective.state_dict(), seeded(LearnedWeighting).state_dict(), rtol=0, atol=0)


def test_a_half_edited_config_does_not_end_a_live_run(shapes, tmp_path):
    edit = At(2, lambda _: (tmp_path / "run/config.yaml").write_text("steps: ["))
    mend = At(11, lambda run: RunFolder(tmp_path / "run").write_config(run.plan))
    fit(shapes, tmp_path / "run", callbacks=[edit, mend])
    assert saved_steps(tmp_path / "run") == [4, 8, 12]
