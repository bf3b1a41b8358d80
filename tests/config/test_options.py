import re
import subprocess
import sys
from dataclasses import replace

import pytest

from docs import write_options
from tests.support.runs import refusal
from trainer import cli
from trainer.config.flags import fields, flag
from trainer.config.precedence import RECIPES, given_options, new_config, run_path
from trainer.config.run import FOUND_OPTIONS, Config
from trainer.errors import UserError
from trainer.models.registry import NetworkType
from trainer.planning.derive import derived, with_lower_sigma_min
from trainer.planning.length import rebudgeted
from trainer.planning.pacing import check_steps, final_count, steps_in_time
from trainer.planning.sizing import Workload, compiles, images_to_see, passes

CLEAN = "size: 48x80\nregularize: false\noptimizer:\n  lr: 0.0001\nmodel:\n  widths: [32, 64]\nheld_out: 5\n"


def from_file(tmp_path, content, **flags):
    (tmp_path / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return new_config(given_options(flags, tmp_path / "config.yaml"))


def workload(images=1000, copies=1, side=64, ranks=1, flops=8e10, kind="unet"):
    return Workload(
        images * copies,
        images,
        copies,
        (3, side, side),
        0,
        NetworkType.named(kind, None, False),
        ranks,
        flops > 1e12,
        flops,
    )


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n# a note\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", '"1e-4"'),
        CLEAN.replace("false", "off"),
        CLEAN.replace("false", "No"),
        CLEAN.replace("optimizer:\n  lr", "optimizer.lr"),
        CLEAN.replace("held_out", "Held-Out"),
        CLEAN.replace("[32, 64]", "32, 64"),
        CLEAN.replace("48x80", "[48, 80]"),
        CLEAN + "log:\n",
    ],
)
def test_a_config_as_people_save_it(tmp_path, variant):
    config = from_file(tmp_path, variant)
    assert (config.size, config.optimizer.lr, config.held_out) == ((48, 80), 1e-4, 5)
    assert config == from_file(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("optimiser:\n  lr: 1", "unknown option `optimiser`"),
        ("log:\n  evry: 1", "did you mean `log.every`"),
        ("batch: 8\nbatch: 16", "duplicate key"),
        ("log.every: 8\nlog: {every: 16}", "twice"),
        ("log:\n\tevery: 1", "line 2"),
        ("dataset:\n  fit:", "--dataset.fit"),
        ("log: 5", "is a section"),
        ("- batch", "option: value"),
        ("optimizer: {lr: '0,001'}", "valid number"),
        ("steps: 5\nepochs: 3\nminutes: 1", "one budget"),
        ("data: caf\xe9".encode("latin-1"), "cannot read"),
        ("data: !!python/object/apply:os.getcwd []", "constructor"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        from_file(tmp_path, content)


def test_flags_outrank_the_file_which_outranks_the_recipe(tmp_path):
    config = from_file(tmp_path, "recipe: blog\nbatch: 8\nseed: 1\nsteps: 5", seed="2", minutes="3")
    assert (config.diffusion.loss, config.batch, config.seed) == ("l1", 8, 2)
    assert (config.epochs, config.steps, config.minutes) == (None, None, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--stepz 3", "--stepz"),
        ("--steps 0", "--steps '0'"),
        ("--steps 3 --minutes 1", "one budget"),
        ("--size big", "48x80"),
        ("--recipe nope", "choose from blog"),
        ("--recipe blog --size 60", "multiples of 8"),
        ("--batch 10 --accumulate 4", "multiple of 4"),
        ("--precision fp16", "needs a GPU"),
        ("--data ./no/such/folder", "no/such/folder"),
        ("--held-out -3", "-3"),
        ("--config missing.yaml", "missing.yaml"),
        ("--out file/run", "file"),
        ("--init ./nothing", "no folder"),
        ("--model.kind custom", "go together"),
    ],
)
def test_a_bad_option_gets_one_message_and_leaves_no_run(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert cause in refusal("train", *arguments.split())
    assert not list(tmp_path.glob("runs/*"))


def test_help_needs_no_torch():
    script = "import sys, atexit, trainer.cli; atexit.register(lambda: print(sorted(sys.modules))); trainer.cli.main()"
    for command in ("train", "sample", "evaluate", "export"):
        output = subprocess.run(
            [sys.executable, "-c", script, command, "--help"], capture_output=True, text=True
        ).stdout
        assert "usage: imago" in output
        assert "'torch'" not in output


def test_the_help_begins_with_the_everyday_options_and_lists_each_option_once(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit):
        cli.parse(["train", "--help"])
    first, rest = capsys.readouterr().out.split("other options:")
    everyday, others = (re.findall(r"^  (--[\w.-]+)", text, re.MULTILINE) for text in (first, rest))
    assert {"--data", "--size", "--minutes", "--out"} <= set(everyday)
    assert len(first.splitlines()) <= 30
    flags = [flag(name) for name, _ in fields(Config) if name not in FOUND_OPTIONS]
    assert sorted(everyday + others) == sorted(["--config", *flags])


def test_every_option_has_help():
    assert [name for name, field in fields(Config) if not field.description and name not in FOUND_OPTIONS] == []


def test_the_blog_recipe_is_the_posts():
    config = derived(new_config({"recipe": "blog"}), workload(kind="blog"))
    assert (config.steps, config.batch, config.model.widths) == (31250, 32, (64, 128, 256, 512))
    assert (config.model.dropout, config.diffusion.augment, config.held_out) == (0, 0, 0)
    optimizer = config.optimizer
    assert (optimizer.lr, optimizer.clip, optimizer.warmup, optimizer.decay, optimizer.weight_decay) == (
        1e-4,
        0,
        0,
        0,
        0,
    )
    assert (config.log.every, config.preview.every, config.preview.count, config.checkpoint.epochs) == (50, 1000, 5, 1)


@pytest.mark.parametrize("recipe", RECIPES)
def test_deriving_twice_changes_nothing(recipe):
    kind = new_config({"recipe": recipe}).model.kind
    config = derived(new_config({"recipe": recipe, "steps": 1000}), workload(kind=kind))
    assert derived(config, workload(images=10**6, ranks=8, flops=1e15, kind=kind)) == config


def test_the_network_grows_with_the_budget_and_the_data():
    def config(minutes, **given):
        return derived(new_config({"minutes": minutes}), workload(**given))

    short, long, large = config(2), config(600, flops=1e14), config(600, flops=1e14, images=10**6)
    assert short.model.widths[0] < long.model.widths[0] < large.model.widths[0]
    assert short.optimizer.lr > large.optimizer.lr
    assert short.model.dropout == long.model.dropout == "auto"
    assert [short.diffusion.augment_at(strength) for strength in (0, 1)] == [0, 0.5]
    assert [long.diffusion.augment_at(strength) for strength in (0, 1)] == [0.05, 0.5]
    unprotected = derived(new_config({"minutes": 600, "regularize": "off"}), workload(flops=1e14))
    assert (unprotected.model.dropout, unprotected.diffusion.augment) == (0, 0)


def test_a_much_longer_budget_brings_evaluations_but_no_other_network():
    short = derived(new_config({"steps": 100}), workload())
    longer = rebudgeted(short, {"steps": 100_000}, short, 100, 10, workload())
    assert (short.eval.every, longer.eval.every, longer.model) == (0, 4000, short.model)


def test_twice_the_minutes_are_twice_the_steps():
    config = derived(new_config({"minutes": 5}), workload()).updated({"steps": 700})
    steps = [rebudgeted(config, {"minutes": 10}, config, 70, seconds, workload()).steps for seconds in (30, None)]
    assert steps == [1400, 1400]


def test_copying_is_checked_by_the_passes_over_distinct_images_whatever_the_budget():
    for steps, copies in ((500, 1), (10**6, 50)):
        config = derived(new_config({"steps": steps, "batch": 32}), workload(100, copies))
        assert list(check_steps(config, workload(100, copies), 600)) == [200, 283, 400, 566]


@pytest.mark.parametrize(
    ("images", "gpus", "minutes", "most_steps"),
    [(200, 1, 15, 6250), (200, 8, 15, 5000), (950, 1, 15, 29688), (950, 8, 15, 7422), (10**6, 8, 150, 3906250)],
)
def test_without_a_budget_the_length_follows_from_the_data(images, gpus, minutes, most_steps):
    machine = workload(images, ranks=gpus, flops=gpus * 2e14)
    config = derived(new_config({"data": "photos"}), machine)
    assert (config.minutes, steps_in_time(config, machine, 1e-6)) == (minutes, pytest.approx(most_steps, abs=2))
    assert steps_in_time(config, machine, 1) < 60 * minutes
    unprotected = derived(new_config({"data": "photos", "regularize": "off"}), machine)
    assert unprotected.budget == {"steps": None, "epochs": None, "minutes": 15}


def h100s(images, count):
    return replace(workload(images, ranks=count, flops=count * 8e13), gpu_memory=85e9)


@pytest.mark.parametrize(
    ("images", "gpus", "batch", "is_compiled"),
    [
        (200, 1, 128, False),
        (200, 8, 256, False),
        (950, 1, 128, True),
        (10**6, 1, 128, True),
        (10**6, 8, 1024, True),
        (10**6, 32, 4096, True),
        (200, 48, 384, False),
    ],
)
def test_h100s_get_a_batch_that_fills_them_and_compile_only_if_that_pays(images, gpus, batch, is_compiled):
    plan = derived(new_config({"data": "photos"}), h100s(images, gpus))
    assert (plan.batch, compiles(plan, h100s(images, gpus))) == (batch, is_compiled)
    assert compiles(plan.updated({"steps": 10}), h100s(images, gpus)) == is_compiled  # once the minutes are timed
    assert compiles(plan.updated({"compile": not is_compiled}), h100s(images, gpus)) != is_compiled


def test_no_gpu_is_expected_to_take_a_step_sooner_than_the_host_can_launch_it():
    config = new_config({"minutes": 10, "batch": 8, "model.widths": [32]})
    assert images_to_see(config, h100s(1000, 1)) == pytest.approx(8 * 600 / 0.006)


def test_more_training_lowers_the_last_noise_level_unless_it_is_given():
    short = derived(new_config({"steps": 100}), workload())
    longer = short.updated({"steps": 625_000})
    levels = [
        with_lower_sigma_min(longer, given, workload()).sampling.sigma_min
        for given in ({}, {"sampling.sigma_min": 0.1})
    ]
    assert levels == [0.01, 0.1]


def test_the_last_grid_shrinks_only_for_a_very_short_run():
    config = derived(new_config({"steps": 100}), workload())
    assert [final_count(config, workload(), steps) for steps in (100, 300, 1000)] == [8, 16, 32]


def test_a_cpu_splits_a_large_batch_into_passes_that_divide_it():
    config = derived(new_config({"recipe": "blog", "batch": 36}), workload(kind="blog"))
    assert [
        passes(config, each) for each in (workload(), workload(ranks=2), workload(ranks=4), workload(flops=1e14))
    ] == [
        3,
        2,
        1,
        1,
    ]
    assert passes(config.updated({"accumulate": 1}), workload()) == 1


def test_decoding_latents_makes_previews_rarer():
    def interval(**more):
        given = {"steps": 10_000, "size": 256, "preview.count": 8, "batch": 16} | more
        return derived(new_config(given), workload(side=32)).preview.every

    assert (interval(), interval(recipe="latent")) == (400, 0)


def test_minutes_leave_time_for_reviews():
    assert (
        5400 < steps_in_time(derived(new_config({"minutes": 10}), workload()), workload(), seconds_per_step=0.1) < 5700
    )


def test_no_token_or_folder_is_shared():
    flags = {
        "data": "https://me:hf_SECRET@huggingface.co/datasets/a/b?token=hf_SECRET",
        "model.options": '{"w": ["/home/me/w"]}',
    }
    config = new_config(given_options(flags, None))
    assert "SECRET" not in f"{config.recorded()} {run_path(config)}"
    assert config.shareable()["model"]["options"] == {"w": ["w"]}


def test_the_options_page_is_current():
    assert write_options.PAGE.read_text(encoding="utf-8") == write_options.page()
