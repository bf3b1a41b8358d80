"""No command replaces one of its inputs."""

import shlex
import shutil
from pathlib import Path

import diffusers
import pytest
from huggingface_hub import constants

from tests.data.files import write
from tests.support.runs import imago, refusal, train


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write(folder / "photos", {f"{index:05d}.png": index for index in range(14)} | {"samples.png": 20})
    write(folder, {"held/00000.png": 30, "held/00001.png": 31, "other/cat/00000.png": 40, "other/dog/a.jpg": 41})
    write(folder, {"originals/00000.png": 50})
    (folder / "photos/linked.png").symlink_to(folder / "originals/00000.png")
    diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4).save_pretrained(folder / "vae")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder / "pipeline")
    more = "--steps", 1, "--held-out", folder / "held"
    train(folder / "photos", folder / "run", *more, network=f"--model.autoencoder {folder / 'vae'} --model.widths 8")
    train(folder / "photos", folder / "tuned", *more, network=f"--init {folder / 'pipeline'}")
    imago("export", folder / "run", "--out", folder / "model")
    (folder / "alias").symlink_to("photos")
    (folder / "link.png").symlink_to("photos/00001.png")
    (folder / "weights.png").symlink_to("model/model.safetensors")
    shutil.copytree(folder / "photos", folder / "hard", copy_function=lambda old, new: Path(new).hardlink_to(old))
    (folder / "mixed").mkdir()
    (folder / "mixed/config.json").hardlink_to(folder / "vae/config.json")
    (folder / "nested").mkdir()
    (folder / "nested/autoencoder").symlink_to("../vae")
    return folder


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize(
    "command",
    [
        "inspect photos --save photos",
        "inspect alias --save photos/new/..",
        "inspect photos --save alias",
        "inspect photos --save hard",
        "inspect other/dog --save other/dog",
        "inspect photos/00001.png --save photos",
        "inspect photos --save fresh --sheet link.png",
        "inspect photos --sheet originals/00000.png",
        "inspect photos --sheet new/../photos/00001.png",
        "sample run --out photos",
        "sample run --out hard",
        "sample run/checkpoints/step_00000001 --out held",
        "sample run --grid alias/00003.png",
        "sample run --trajectory link.png",
        "sample model --grid model/samples.png",
        "sample model --grid weights.png",
        "evaluate run --copies-only --neighbours photos/00002.png",
        "evaluate run --copies-only --data other --neighbours other/cat/00000.png",
        "evaluate other --copies-only --data photos --size 8 --neighbours other/dog/a.jpg",
        "export model --out model",
        "export model --out model/autoencoder",
        "export run --out run/checkpoints/step_00000001",
        "export run --out vae",
        "export run --out mixed",
        "export run --out nested",
        "export run --out photos",
        "export pipeline --format diffusers --out pipeline",
        "export tuned --format diffusers --out pipeline",
    ],
)
def test_an_input_is_refused_as_an_output(workplace, command, monkeypatch):
    monkeypatch.chdir(workplace)
    before = contents(workplace)
    assert "the input" in refusal(*shlex.split(command), "--overwrite")
    assert contents(workplace) == before


def test_overwrite_is_not_offered_for_an_input(workplace):
    assert "--overwrite" not in refusal("sample", workplace / "run", "--out", workplace / "photos")


def test_the_default_picture_of_neighbours_spares_an_input_too(run):
    write(run, {"samples/neighbours_00000012.png": 1})
    assert "the input" in refusal("evaluate", run, "--copies-only", "--data", run / "samples")


def test_a_model_named_by_hub_id_is_an_input(workplace, tmp_path, monkeypatch):
    snapshot = shutil.copytree(workplace / "model", tmp_path / "models--someone--shapes/snapshots" / ("a" * 40))
    write(snapshot.parents[1], {"refs/main": snapshot.name})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "the input" in refusal("export", "someone/shapes", "--out", snapshot, "--overwrite")


def test_earlier_outputs_beside_the_inputs_can_be_replaced(run, monkeypatch):
    monkeypatch.chdir(run)
    for command, output in {
        "sample . --count 1": "samples/00000.png",
        "sample . --count 1 --grid grid.png": "grid.png",
        "evaluate . --copies-only --neighbours samples/near.png": "samples/near.png",
        "export . --out model": "model/README.md",
        "sample model --count 1 --grid model/grid.png": "model/grid.png",
    }.items():
        write(run, {output: "earlier"})
        imago(*shlex.split(command), "--overwrite")
        assert (run / output).read_bytes() != b"earlier"
