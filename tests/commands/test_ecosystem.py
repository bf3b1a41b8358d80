"""diffusers in and out, fine-tuning, latents, the transformer and users' own networks."""

import json
import os
import shutil
import sys

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import trainer
from tests.support.autoencoders import write_autoencoder
from tests.support.images import read_images, write_shapes
from tests.support.runs import (
    assert_same_end,
    completed,
    imago,
    launch_command,
    losses,
    options,
    refusal,
    rewind,
    train,
)
from tests.support.warm import forked
from trainer.models.codecs import Autoencoder
from trainer.storage.opening import open_model

pytestmark = pytest.mark.slow
DIFFUSERS = '--recipe diffusers --model.widths 8,8 --model.options {"norm_num_groups":4}'
CUSTOM = '--model.target examples.tiny_network:Tiny --model.options {"width":8}'


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 16), norm_num_groups=4, flip_sin_to_cos=False, **blocks)
    scheduler = diffusers.DDPMScheduler(200, beta_end=0.05, prediction_type="v_prediction")
    folder = tmp_path_factory.mktemp("pipeline")
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def autoencoder(tmp_path_factory):
    return write_autoencoder(tmp_path_factory.mktemp("autoencoder"))


def assert_diffusers_gives_our_samples(folder, ours):
    theirs = diffusers.DDPMPipeline.from_pretrained(folder)
    scheduler = diffusers.DDIMScheduler.from_config(theirs.scheduler.config, timestep_spacing="trailing")
    generator = torch.Generator().manual_seed(0)
    expected = diffusers.DDIMPipeline(theirs.unet, scheduler)(
        2, generator, num_inference_steps=10, use_clipped_model_output=True, output_type="np"
    ).images
    noise = torch.randn(2, 3, 8, 8, generator=generator.manual_seed(0))
    *_, last = ours.states(range(2), 0, noise=noise, sampler="ddim", steps=10, guidance=0)
    assert np.abs(ours.decoded(last) - 255 * expected).max() < 1
    assert expected.std() > 0.05


@pytest.mark.parametrize("kind", ["diffusers", "transformer", "custom", "latent", "fine-tune"])
def test_each_kind_trains_resumes_exactly_exports_and_samples(shapes, tmp_path, kind, pipeline, autoencoder):
    network = {
        "diffusers": DIFFUSERS,
        "transformer": "--recipe dit-s --model.widths 32 --model.depth 2 --model.checkpointing",
        "custom": CUSTOM,
        "latent": f"--recipe latent --model.autoencoder {autoencoder}",
        "fine-tune": f"--init {pipeline}",
    }[kind]
    whole = train(shapes, tmp_path / "whole", network=network)
    resumed = rewind(shutil.copytree(whole, tmp_path / "resumed"), 4)
    assert_same_end(train(shapes, resumed, network=network), whole)
    imago("export", whole, "--out", tmp_path / "model")
    exported, direct = (np.stack(trainer.load(each, trust_code=True).sample(2)) for each in (tmp_path / "model", whole))
    assert exported.shape == (2, 8, 8, 3) and np.array_equal(exported, direct)
    assert all(str(tmp_path.parent) not in path.read_text() for path in tmp_path.glob("model/**/*.json"))


def test_a_diffusers_pipeline_samples_as_in_diffusers(pipeline):
    assert_diffusers_gives_our_samples(pipeline, trainer.load(pipeline, precision="fp32"))


def test_an_exported_pipeline_gives_our_samples(shapes, tmp_path):
    run = train(shapes, tmp_path / "run", "--dataset.labels", "on", network=DIFFUSERS)
    imago("export", run, "--format", "diffusers", "--out", tmp_path / "pipeline")
    assert_diffusers_gives_our_samples(tmp_path / "pipeline", trainer.load(run, precision="fp32"))
    assert "another kind of model" in refusal("export", run, "--out", tmp_path / "pipeline", "--overwrite")


def test_an_exported_fine_tune_keeps_its_sources_schedule_and_prediction(shapes, tmp_path, pipeline):
    run = train(shapes, tmp_path / "run", network=f"--init {pipeline}")
    imago("export", run, "--format", "diffusers", "--out", tmp_path / "pipeline")
    assert_diffusers_gives_our_samples(tmp_path / "pipeline", trainer.load(run, precision="fp32"))


@pytest.mark.parametrize(
    ("scheduler", "named"),
    [
        (diffusers.CMStochasticIterativeScheduler(), "CMStochasticIterativeScheduler"),
        (diffusers.FlowMatchEulerDiscreteScheduler(), "FlowMatchEulerDiscreteScheduler"),
        (diffusers.EDMEulerScheduler(), "EDMEulerScheduler"),
        (diffusers.LCMScheduler(beta_schedule="linear"), "LCMScheduler"),
        (diffusers.UniPCMultistepScheduler(use_flow_sigmas=True), "flow sigmas"),
        (diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction"), "flow_prediction"),
        (diffusers.EulerDiscreteScheduler(prediction_type="v_prediction", timestep_type="continuous"), "continuous"),
    ],
)
def test_a_scheduler_of_other_maths_is_refused_by_name(pipeline, tmp_path, scheduler, named):
    diffusers.DDPMPipeline.from_pretrained(pipeline, scheduler=scheduler).save_pretrained(tmp_path)
    with pytest.raises(trainer.UserError, match=named):
        trainer.load(tmp_path)


@pytest.mark.parametrize("kind", ["DDIM", "PNDM", "HeunDiscrete", "EulerDiscrete", "DPMSolverMultistep"])
def test_another_sampler_of_a_ddpm_model_gives_its_noise_levels(pipeline, tmp_path, kind):
    scheduler = getattr(diffusers, f"{kind}Scheduler")(num_train_timesteps=50)
    diffusers.DDPMPipeline.from_pretrained(pipeline, scheduler=scheduler).save_pretrained(tmp_path)
    alpha_bar = 1 / (1 + trainer.load(tmp_path).denoiser.process.sigmas ** 2)
    torch.testing.assert_close(alpha_bar, scheduler.alphas_cumprod)


def test_a_fine_tune_exports_its_sources_scheduler_and_a_snippet_that_runs(shapes, pipeline, tmp_path, monkeypatch):
    settings = {"variance_type": "fixed_large", "clip_sample": False, "clip_sample_range": 2.0, "steps_offset": 1}
    settings |= {"thresholding": True, "dynamic_thresholding_ratio": 0.9, "sample_max_value": 1.5}
    scheduler = diffusers.DDPMScheduler(20, timestep_spacing="leading", **settings)
    diffusers.DDPMPipeline.from_pretrained(pipeline, scheduler=scheduler).save_pretrained(tmp_path / "source")
    run = train(shapes, tmp_path / "run", "--steps", 1, network=f"--init {tmp_path / 'source'}")
    imago("train", "--out", run, "--steps", 2)
    imago("export", run, "--out", tmp_path / "ours")
    imago("export", tmp_path / "ours", "--format", "diffusers", "--out", tmp_path / "theirs")
    before, after = (tmp_path / name / "scheduler/scheduler_config.json" for name in ("source", "theirs"))
    assert json.loads(after.read_text()) == json.loads(before.read_text())

    monkeypatch.chdir(tmp_path)
    snippet = (tmp_path / "theirs/README.md").read_text().partition("```python")[2].partition("```")[0]
    exec(snippet, {"MODEL": "theirs"})
    assert Image.open("sample.png").size == (8, 8)


def test_a_fine_tune_that_was_killed_before_its_first_save_starts_again(shapes, pipeline, tmp_path):
    whole = train(shapes, tmp_path / "whole", "--steps", 2, network=f"--init {pipeline}")
    imago("train", "--out", run := rewind(shutil.copytree(whole, tmp_path / "run"), 0))
    assert_same_end(run, whole)


def test_latents_are_decoded_as_the_autoencoder_would(autoencoder):
    vae, images = diffusers.AutoencoderKL.from_pretrained(autoencoder, shift_factor=0.2), torch.randn(2, 3, 8, 8)
    codec = Autoencoder(vae)
    torch.testing.assert_close(codec.decode(codec.encode(images)), vae(images).sample, atol=1e-4, rtol=0)


def test_class_folders_do_not_make_a_pipeline_conditional(shapes, tmp_path, pipeline):
    for name, network in {"fresh": DIFFUSERS, "tuned": f"--init {pipeline}"}.items():
        assert trainer.load(train(shapes, tmp_path / name, "--steps", 1, network=network)).classes == ()


def test_a_fine_tune_is_never_of_another_network_or_source_than_was_asked_for(shapes, trained, tmp_path):
    arguments = options(shapes, tmp_path / "run", "--steps", 1, network="")
    assert "--model.kind is unet, not diffusers" in refusal(
        "train", *arguments, "--init", trained, "--recipe", "diffusers"
    )
    first, second = (shutil.copytree(trained, tmp_path / folder / "model") for folder in "ab")
    imago("train", *arguments, "--init", first)
    shutil.rmtree(first)
    assert f"--init {rewind(second, 8)} is not the model" in refusal("train", *arguments, "--init", second)
    imago("export", trained, "--out", tmp_path / "renamed")
    imago("train", *arguments, "--init", tmp_path / "renamed", "--dry-run")
    imago("train", *arguments, "--init", tmp_path / "renamed", "--steps", 2)
    shutil.rmtree(tmp_path / "renamed")
    imago("train", *arguments, "--init", tmp_path / "renamed", "--steps", 3)
    assert open_model(str(tmp_path / "run")).pins["init"]["step"] == 12


def test_a_network_that_diffusers_lacks_names_the_recipe_that_exports(trained, tmp_path):
    assert "--recipe diffusers" in refusal("export", trained, "--format", "diffusers", "--out", tmp_path / "out")


def test_without_diffusers_the_extra_is_named(pipeline, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert "imago-diffusion[diffusers]" in refusal("sample", pipeline, "--out", tmp_path)


@pytest.mark.parametrize("file", ["model_index.json", "scheduler/scheduler_config.json", "unet/config.json"])
@pytest.mark.parametrize("content", ['{"cut', "[]"])
def test_a_pipelines_damaged_settings_are_named(pipeline, tmp_path, file, content):
    (shutil.copytree(pipeline, tmp_path / "damaged") / file).write_text(content)
    assert f"cannot read the {file.rpartition('/')[2]}" in refusal(
        "sample", tmp_path / "damaged", "--out", tmp_path / "out"
    )


def test_pickled_weights_are_not_read(pipeline, tmp_path):
    copy = shutil.copytree(pipeline, tmp_path / "copy")
    (copy / "unet/diffusion_pytorch_model.safetensors").unlink()
    torch.save(
        diffusers.UNet2DModel.from_pretrained(pipeline / "unet").state_dict(), copy / "unet/diffusion_pytorch_model.bin"
    )
    assert "safetensors" in refusal("sample", copy, "--out", tmp_path / "out")


def test_fine_tuning_starts_from_the_model_and_matches_classes_by_name(trained, tmp_path):
    data = write_shapes(tmp_path / "data", 9, seed=5, classes=("ball", "cube", "square"))
    run = train(data, tmp_path / "run", "--init", trained, "--optimizer.lr", 1e-12, "--steps", 1, network="")
    before, after = open_model(str(trained)).weights, open_model(str(run)).weights
    old, new = (weights.pop("network.embedding.condition.vectors") for weights in (before, after))
    torch.testing.assert_close(after, before)
    torch.testing.assert_close(new, torch.cat([torch.zeros_like(old[:2]), old[1:]]))

    gentle = open_model(str(train(data, tmp_path / "other", "--init", trained, "--size", 12, network=""))).config
    assert gentle.optimizer.lr < open_model(str(trained)).config.optimizer.lr / 2
    assert "--model.widths" in refusal("train", *options(data, tmp_path / "no", "--init", trained, "--model.widths", 8))


def test_fine_tuning_at_another_size_fits_the_process_to_the_new_data(trained, tmp_path, autoencoder):
    data = write_shapes(tmp_path / "data", 9, seed=5, classes=("red",))
    tuned = train(data, tmp_path / "tuned", "--init", trained, "--size", 12, "--steps", 1, network="")
    fresh = train(data, tmp_path / "fresh", "--size", 12, "--steps", 1)
    torch.testing.assert_close(*(trainer.load(run).denoiser.process.state_dict() for run in (tuned, fresh)))
    on_latents = options(data, tmp_path / "no", "--init", trained, "--model.autoencoder", autoencoder)
    assert "--model.autoencoder" in refusal("train", *on_latents)


def test_two_ranks_encode_the_latents_that_the_autoencoder_gives(shapes, tmp_path, autoencoder, monkeypatch):
    network = f"--model.autoencoder {autoencoder} --model.widths 8"
    one = train(shapes, tmp_path / "one", network=network)
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    forked(launch_command(2, *options(shapes, tmp_path / "two", network=network)))
    assert losses(tmp_path / "two") == pytest.approx(losses(one), rel=1e-3)

    imago("inspect", shapes, "--size", 8, "--save", tmp_path / "prepared")
    first = json.loads((one / "images.jsonl").read_text().splitlines()[1])["file"]
    image = torch.tensor(np.asarray(Image.open(tmp_path / "prepared" / first))).permute(2, 0, 1) / 127.5 - 1
    expected = diffusers.AutoencoderKL.from_pretrained(autoencoder).encode(torch.stack([image, image.flip(2)]))
    stored = np.fromfile(max(tmp_path.glob("cache/imago-latents/*"), key=lambda path: path.stat().st_size), np.float16)
    assert stored[:128] == pytest.approx(3 * expected.latent_dist.mean.flatten().detach().numpy(), abs=0.01)


def test_a_stored_model_imports_no_code_unless_asked(shapes, tmp_path, monkeypatch):
    run = train(shapes, tmp_path / "run", network=CUSTOM)
    imago("export", run, "--out", tmp_path / "model")
    monkeypatch.delitem(sys.modules, "examples.tiny_network")
    for arguments in (
        ("sample", tmp_path / "model", "--out", tmp_path / "out"),
        ("train", "--out", run, "--steps", 20),
        ("train", *options(shapes, tmp_path / "tuned", "--init", tmp_path / "model", network="")),
    ):
        assert "--trust-code" in refusal(*arguments)
    assert "examples.tiny_network" not in sys.modules
    imago("sample", tmp_path / "model", "--out", tmp_path / "out", "--trust-code", "--sampler", "heun")


def test_an_export_loads_by_hub_id(trained, tmp_path):
    """From the Hub's own cache layout, as after `hf download`."""
    repository = tmp_path / "hub/models--someone--shapes"
    imago("export", trained, "--out", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    completed(
        [sys.executable, "-m", "trainer.cli", "sample", "someone/shapes", "--out", tmp_path / "out"], env=environment
    )
    assert np.abs(read_images(tmp_path / "out")[:2] - np.stack(trainer.load(trained).sample(2))).max() <= 1
