import os
import shutil
from types import SimpleNamespace

import pytest

from tests.support.images import write_shapes


def pytest_configure(config):
    # Set before torch or wandb is imported, here and in every process that a test starts.
    for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_", "ACCELERATE_"))]:
        del os.environ[name]
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9", "NETRC": os.devnull}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of them would compile Imago's source again
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    if patience := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # the Hub's client overflows on more than 24 days
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(patience), 86_400))


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    for name in ("IMAGO_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Sixty images in two classes: red discs and blue squares."""
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes", 60)


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A finished run with checkpoints at steps 4, 8 and 12. Tests that change it take `run` instead."""
    from tests.support.runs import train

    return train(shapes, tmp_path_factory.mktemp("runs") / "trained")


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copied run")


@pytest.fixture
def clock(monkeypatch):
    """The training loop's clock, on which a step takes `step_seconds()` and all else takes nothing."""
    from trainer.training.trainer import Trainer

    clock, advance = SimpleNamespace(now=0.0, step_seconds=lambda: 0.5), Trainer.advance
    clock.perf_counter = lambda: clock.now

    def timed_advance(state, batch):
        advance(state, batch)
        clock.now += clock.step_seconds()

    monkeypatch.setattr("trainer.training.clock.time", clock)
    monkeypatch.setattr(Trainer, "advance", timed_advance)
    return clock
