"""macOS, Apple's GPU and Windows, all simulated on Linux."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import trainer
from tests.support.apple_gpu import AppleGpu
from tests.support.runs import ROOT, completed, imago, launch_command, losses, options, refusal, rewind, status, train

pytestmark = pytest.mark.slow
AS_A_MAC = """
import os, platform, psutil, sys, torch
del os.sched_getaffinity, psutil.Process.cpu_affinity
platform.system, psutil.cpu_count = lambda: "Darwin", lambda logical=True: 3
if "hidden" in sys.argv:
    def environ(process):
        raise psutil.AccessDenied
    psutil.Process.environ = environ
from trainer import hardware
hardware.tune(hardware.default_device())
print(hardware.describe(hardware.default_device(), 1))
"""
AS_WINDOWS = """
import platform, signal, sys
from trainer.cli import main
platform.system = lambda: "Windows"
del signal.SIGHUP, signal.SIGUSR1
import trainer
"""


@pytest.mark.parametrize(
    ("variables", "word", "threads"),
    [({}, "shown", "3 threads"), ({}, "hidden", "3 threads"), ({"OMP_NUM_THREADS": "1"}, "shown", "1 thread")],
)
def test_a_mac_uses_all_its_cores_unless_told_otherwise(tmp_path, monkeypatch, variables, word, threads):
    monkeypatch.delenv("OMP_NUM_THREADS")
    (tmp_path / "mac.py").write_text(AS_A_MAC)
    result = completed(launch_command(1, word, target=[tmp_path / "mac.py"]), env=os.environ | variables)
    assert result.stdout == f"CPU ({threads})\n"


def on_windows(code):
    return subprocess.run([sys.executable, "-c", AS_WINDOWS + code], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    "code",
    [
        "main(['train'])",
        "import runpy; runpy.run_path('trainer/train.py', run_name='__main__')",
        "try: trainer.fit('photos', size=8)\nexcept trainer.UserError as error: sys.exit(str(error))",
    ],
)
def test_windows_is_pointed_to_wsl_in_one_line(code):
    result = on_windows(code)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "WSL" in result.stderr


def test_windows_can_sample(trained, tmp_path):
    result = on_windows(f"main(['sample', {str(trained)!r}, '--count', '1', '--out', {str(tmp_path)!r}])")
    assert (tmp_path / "00000.png").exists(), result.stderr


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "_default_mps_generator", torch.default_generator)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 10**6)
    monkeypatch.setattr("accelerate.PartialState.default_device", torch.device("mps"))
    with AppleGpu() as gpu:
        yield gpu


def test_apples_gpu_trains_as_the_cpu_does_and_for_that_launch_only(gpu, shapes, trained, tmp_path):
    run = train(shapes, tmp_path / "run", "--device", "mps")
    assert torch.where in gpu.used  # which mirrors the batch
    assert losses(run) == pytest.approx(losses(trained), rel=1e-3)
    gpu.used.clear()
    imago("train", "--out", rewind(run, 8))
    assert status(run)["state"] == "finished" and not gpu.used


def with_wrong_gradient(result):
    return result.detach() + 1.5 * (result - result.detach())


@pytest.mark.parametrize(
    ("function", "fault", "message"),
    [
        (F.conv2d, lambda result: 1.2 * result, "the denoiser's output differs from the CPU's"),
        (F.conv2d, lambda result: torch.nan * result, "the denoiser's output differs from the CPU's"),
        (F.conv_transpose2d, with_wrong_gradient, "the gradient of network."),
        (F.silu, None, "pass --device cpu. torch said: The operator 'silu' is not implemented"),
    ],
)
def test_a_faulty_gpu_is_refused_before_it_trains_or_samples(gpu, shapes, trained, tmp_path, function, fault, message):
    if fault:
        gpu.faults[function] = fault
    else:
        gpu.lacking.add(function)
    assert message in refusal("train", *options(shapes, tmp_path / "run", "--device", "mps"))
    assert not status(tmp_path / "run").get("saved_step")
    assert message in refusal("sample", trained, "--device", "mps", "--out", tmp_path / "samples")
    with torch.inference_mode(), pytest.raises(trainer.UserError, match=message):
        trainer.load(trained, device="mps")


@pytest.mark.parametrize("network", ["--model.kind dit", "--recipe blog --model.widths 8,8"])
def test_a_sound_gpu_passes_with_other_networks(gpu, shapes, tmp_path, network):
    run = train(shapes, tmp_path / "run", "--device", "mps", "--steps", 1, *network.split(), network="")
    assert status(run)["state"] == "finished"


def test_a_sound_gpu_samples(gpu, trained, tmp_path):
    imago("sample", trained, "--device", "mps", "--count", 1, "--out", tmp_path)
    assert (tmp_path / "00000.png").exists() and F.conv2d in gpu.used


def test_apples_gpu_takes_one_rank(gpu, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "takes one rank" in refusal("train", *options(shapes, tmp_path, "--device", "mps"))


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_device_that_is_missing_or_that_the_launcher_rules_out_is_refused(shapes, tmp_path, monkeypatch, device):
    with pytest.raises(trainer.UserError, match="finds no such GPU"):
        trainer.fit(shapes, out=tmp_path, device=device)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    assert "contradicts the launcher" in refusal("train", *options(shapes, tmp_path, "--device", device))
