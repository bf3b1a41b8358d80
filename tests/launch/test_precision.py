"""What `--precision auto` means on GPUs, of which only the properties are simulated."""

from types import SimpleNamespace

import pytest
import torch

from trainer import hardware
from trainer.run.devices import agreed_precision
from trainer.sampling.loading import build_pipeline
from trainer.storage.opening import open_model

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def install(monkeypatch, name, major):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=name, major=major))


@pytest.mark.parametrize(
    ("name", "major", "precision"),
    [
        ("NVIDIA A100-SXM4-40GB", 8, "bf16"),
        ("Tesla T4", 7, "fp16"),
        ("Tesla V100-SXM2-16GB", 7, "fp16"),
        ("NVIDIA GeForce RTX 2080 Ti", 7, "fp16"),
        ("NVIDIA GeForce GTX 1660 SUPER", 7, "fp32"),
        ("NVIDIA GeForce MX450", 7, "fp32"),
        ("Quadro T1000", 7, "fp32"),
        ("Tesla P100-PCIE-16GB", 6, "fp32"),
    ],
)
def test_a_gpu_takes_the_precision_of_its_tensor_cores(monkeypatch, name, major, precision):
    install(monkeypatch, name, major)
    assert hardware.resolved_precision("auto", hardware.default_device()) == precision
    assert agreed_precision("auto", False, CUDA) == agreed_precision("bf16", False, CUDA) == precision
    assert agreed_precision("fp32", False, CUDA) == "fp32" and agreed_precision("bf16", True, CUDA) == "bf16"


@pytest.mark.parametrize(("gain", "dtype"), [(1, torch.float16), (1e6, torch.float32)])
def test_sampling_leaves_fp16_only_for_a_model_that_overflows_in_it(trained, gain, dtype):
    model = open_model(str(trained), False, False)
    model.weights["network.stem.weight"] = gain * model.weights["network.stem.weight"]
    half, full = (build_pipeline(model, CPU, precision, False) for precision in ("fp16", "fp32"))
    assert half.pixels(range(2)).astype(int) == pytest.approx(full.pixels(range(2)), abs=2)
    assert half.denoiser.dtype == dtype
