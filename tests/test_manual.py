"""Every command and Python example in the manual, in the order of its page, at a tiny size.

Hub ids become local stand-ins. A launcher's own flags are parsed by Accelerate and its script is run in this process;
tests/training, tests/launch and tests/test_installed.py make the real launches. `imago sync` needs a
server, so tests/training/test_wandb.py runs it.
"""

import re
import shlex
import shutil

import diffusers
import numpy as np
import pytest
import tifffile
from accelerate.commands.launch import launch_command_parser
from PIL import Image, ImageOps

from tests.support.described import write_encoder
from tests.support.images import write_shapes
from tests.support.runs import ROOT, imago
from trainer.config.flags import fields, flag
from trainer.config.run import Config
from trainer.data.sources.butterflies import PHRASINGS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"^!?((?:imago(?! sync)|accelerate launch|sbatch) .*)", re.MULTILINE)
TINY = "--batch 2 --sampling.steps 2 --preview.final 1 --preview.trajectory 0 --eval.count 2 --wandb.mode disabled"
STEERING_WORDS = "an green orange purple yellow broad short tall"
STAND_INS = {
    r"\b(RUN|runs/photos-default-\d+)\b": "trained",
    r"\b(EXPORT|YOUR-NAME/MODEL)\b": "exported",
    r"\b(OWNER/NAME|FIT|butterflies/|more-photos/|generated/)|/shared/(my )?photos|\S*/photos\.zip": "photos",
    r"/shared/|/content/drive/MyDrive/": "",
    r"google/ddpm-cifar10-32": "cifar",
    r"--recipe latent": "--recipe latent --model.autoencoder autoencoder",
    r"--recipe diffusers": "--recipe diffusers --model.widths 32",
    r"--recipe blog": "--recipe blog --model.widths 4,4",
    r"--(minutes|epochs|steps) [\d.]+": "--steps 2",
    r" --(features|statistics) \S+": "",  # tests/commands/test_evaluate.py has stand-ins for those networks
    r" --eval.quality \d+": "",  # tests/training/test_quality.py scores a run
    r"\b(small|sketches)/": "negatives",
    r"--condition.text caption": "--condition.text caption --condition.encoder encoder",
    r"--frames \d+": "--frames 2",
    r"--count \d+": "--count 8",
    r"--size \d+(?!\S)": "--size 8",
    r"sweep=([^,]+)\S*": r"\1",
    r"%a": "0",
    r"range\(1000\)": "range(4)",
    r"size=32, (steps|minutes)=\d+": "size=8, steps=2, wandb={'mode': 'disabled'}",
}


def blocks(page):
    """Each with its language."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text().replace("\\\n", ""), re.MULTILINE | re.DOTALL)


def with_stand_ins(text):
    for pattern, replacement in STAND_INS.items():
        text = re.sub(pattern, replacement, text)
    return text


def imago_arguments(line):
    program, *words = shlex.split(line, comments=True)
    if program == "sbatch":
        words = ["train", *words[words.index("launch/train.sbatch") + 1 :]]
    elif program == "accelerate":
        launch = launch_command_parser().parse_args(words[1:])
        script = {"trainer/train.py": ["train"], "trainer.train": ["train"], "trainer.cli": []}[launch.training_script]
        words = [*script, *launch.training_script_args]
    if words[0] != "train":
        return words
    has_folder = "--out" in words or "--dry-run" in words or "--self-test" in words
    return [
        "train",
        "--size",
        8,
        "--steps",
        2,
        *TINY.split(),
        *words[1:],
        *["--out", f"run-{hash(line)}"] * (not has_folder),
    ]


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    photos = write_shapes(folder / "photos", 48, classes=("roses", "tulips"))
    imago("train", "--data", photos, "--size", 8, "--steps", 2, *TINY.split(), "--out", folder / "trained")
    imago("export", folder / "trained", "--out", folder / "exported")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder / "cifar")
    diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4).save_pretrained(folder / "autoencoder")
    np.save(folder / "fields.npy", np.random.default_rng(0).normal(size=(16, 8, 8, 5)))
    (folder / "scenes").mkdir()
    tifffile.imwrite(folder / "scenes/a.tif", np.random.default_rng(0).integers(4096, size=(40, 40), dtype=np.uint16))
    write_encoder(
        folder / "encoder", more_words=re.findall(r"\w+|,", f"{PHRASINGS} butterfly with wings {STEERING_WORDS}")
    )
    (folder / "negatives").mkdir()
    for file in photos.glob("*/*.png"):
        ImageOps.invert(Image.open(file)).save(folder / "negatives" / file.name)
    for name in ("photo", "sketch", "hole"):
        shutil.copyfile(file, folder / f"{name}.png")
    (folder / "sweep").mkdir()
    (folder / "sweep/0.yaml").write_text("data: photos\n")
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(COMMAND.search(text) or kind == "python" for kind, text in blocks(page))],
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_the_commands_of_a_page_run(page, workplace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workplace, tmp_path / "workplace"))
    names = {}
    for language, text in blocks(page):
        if language == "python" and "google.colab" not in text:
            exec(with_stand_ins(text), names)
        for line in COMMAND.findall(text):
            imago(*imago_arguments(with_stand_ins(line)))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_and_dotted_options_exist(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    assert set(re.findall(r"--[a-z]+\.[a-z][\w-]*", text)) <= {flag(name) for name, _ in fields(Config)}
