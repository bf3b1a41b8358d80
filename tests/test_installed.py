"""The product as it is installed: from a wheel and from git, outside the checkout, on the oldest dependencies."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.images import read_images, write_shapes
from tests.support.runs import ROOT, saved_steps, status, wait_until

pytestmark = pytest.mark.install
TRAINING = "--data photos --size 16 --batch 8 --steps 300 --log.every 1"


class User:
    """Has an environment of their own, and works in a folder that held nothing."""

    def __init__(self, home):
        self.folder, self.floors = home / "work", home / "floors.txt"
        self.folder.mkdir()
        subprocess.run([sys.executable, "-m", "venv", home / "environment"], check=True)
        self.environment = os.environ | {"PATH": f"{home}/environment/bin:{os.defpath}", "PYTHONPATH": ""}
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        extras = project["optional-dependencies"]
        requirements = project["dependencies"] + extras["heic"] + extras["diffusers"] + extras["onnx"]
        self.floors.write_text("\n".join(requirements).replace(">=", "=="))

    def start(self, command):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(f"exec {command}", shell=True, cwd=self.folder, env=self.environment, **output)

    def run(self, command, fails=False):
        process = self.start(command)
        output, errors = process.communicate(timeout=1800)
        assert bool(process.returncode) == fails and "Traceback" not in errors, output + errors
        return errors if fails else output

    def install(self, requirement):
        self.run(f"pip install --quiet --constraint '{self.floors}' '{requirement}'")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, committed, so that nothing is built in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "wandb", "tests")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored, dirs_exist_ok=True)
    script = "git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm test"
    subprocess.run(script, shell=True, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    home = tmp_path_factory.mktemp("user")
    yield User(home)
    shutil.rmtree(home)


def train_stop_resume_and_share(user, name, options=""):
    run, launch = user.folder / name, "accelerate launch --config_file accelerate_config.yaml --num_processes 2"
    command = f"{launch} -m trainer.train {TRAINING} --out {name} {options}"
    with user.start(command) as job:
        wait_until(lambda: job.poll() is not None or status(run).get("state") == "running", 300)
        wait_until(lambda: job.poll() is not None or any(file.stat().st_size for file in run.glob("metrics.jsonl")))
        (run / "STOP").touch()
        assert "Stopped by the stop file" in job.communicate(timeout=120)[1]
    assert 0 < saved_steps(run)[-1] < 300
    user.run(command)
    assert (status(run)["state"], saved_steps(run)[-1]) == ("finished", 300)
    assert (run / "report.html").exists() and any(run.glob("wandb/offline-run-*"))
    user.run(f"imago export {name} --out {name}-model")
    user.run(f"imago sample {name}-model --count 3 --out {name}-samples")
    assert read_images(user.folder / f"{name}-samples").shape == (3, 16, 16, 3)
    assert json.loads(user.run(f"imago evaluate {name} --count 8 --json"))["fid"] > 0


def test_a_wheel_without_extras_and_then_git_with_them(user, repository, tmp_path):
    user.run(f"pip wheel --quiet --no-deps --wheel-dir '{tmp_path}' '{repository}'")
    user.install(*tmp_path.glob("*.whl"))
    write_shapes(user.folder / "photos", 60)
    user.run("imago launch-files")
    assert (user.folder / "launch/train.sbatch").read_bytes() == (ROOT / "launch/train.sbatch").read_bytes()
    train_stop_resume_and_share(user, "base")
    assert "[diffusers]" in user.run(f"imago train {TRAINING} --recipe diffusers", fails=True)
    assert "[onnx]" in user.run("imago export base --format onnx --out graph", fails=True)

    user.run("pip uninstall --yes imago-diffusion")
    user.install(f"imago-diffusion[diffusers,heic,onnx] @ git+file://localhost{repository}")
    user.run(
        """python -c 'import pillow_heif; pillow_heif.from_bytes("L", (16, 16), bytes(256)).save("photos/a.heic")'"""
    )
    assert json.loads(user.run("imago inspect photos --json"))["used"] == 61
    small = """--model.widths 8,8 --model.options '{"norm_num_groups": 4}'"""
    train_stop_resume_and_share(user, "extras", f"--recipe diffusers {small}")
    user.run("imago export extras --format diffusers --out pipeline")
    assert (user.folder / "pipeline/model_index.json").exists()
    user.run("imago export base --format onnx --out graph")
    user.run("python graph/sample.py")
    assert (user.folder / "sample.png").exists()
