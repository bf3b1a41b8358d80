"""Running the product as a user would, at a tiny size."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from trainer.cli import main
from trainer.storage.checkpoint import newest_good

ROOT = Path(__file__).parents[2]
QUIET = "--size 8 --batch 12 --precision fp32 --wandb.mode disabled --sampling.steps 2 --preview.final 2 --eval.count 4"
# With dropout and augmentation, and with log lines that straddle the checkpoints.
TINY = f"{QUIET} --steps 12 --checkpoint.every 4 --log.every 3 --model.dropout 0.2 --diffusion.augment 0.2"
NETWORK = "--model.widths 32,32"


def imago(*arguments):
    main([str(argument) for argument in arguments])


def refusal(*arguments):
    with pytest.raises(SystemExit) as raised:
        imago(*arguments)
    assert str(raised.value.code).startswith("error: ")
    return raised.value.code


def options(data, out, *more, network=NETWORK):
    return [*TINY.split(), *network.split(), *map(str, ("--data", data, "--out", out, *more))]


def with_budget(arguments, *budget):
    index = arguments.index("--steps")
    return [*arguments[:index], *budget, *arguments[index + 2 :]]


def train(data, out, *more, network=NETWORK):
    imago("train", *options(data, out, *more, network=network))
    return out


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch_command(ranks, *arguments, flags=(), target=("trainer/train.py",)):
    several = ["--multi_gpu", "--main_process_port", free_port()] if ranks > 1 else []
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", ranks, *several, *flags]
    return [*map(str, (*command, *target, *arguments))]


@contextmanager
def started(command, log, **keywords):
    """Whatever the test does, the process and its descendants end with it."""
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT, **keywords)
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                process.wait()


def completed(command, **keywords):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900, **keywords)
    assert result.returncode == 0, result.stderr
    return result


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def metrics(run):
    """Without the one figure that depends on the clock."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if name != "images_per_second"} for row in rows]


def losses(run):
    return [row["loss"] for row in metrics(run) if "loss" in row]


def status(run):
    return json.loads((run / "status.json").read_text()) if (run / "status.json").exists() else {}


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step_*"))


def tiles(picture, side=8):
    """The square images of an enlarged grid, as (rows, columns, side, side, C), without any captions."""
    pixels, zoom = np.atleast_3d(np.asarray(Image.open(picture))).astype(int), -(-96 // side)
    tile = zoom * side
    strip = 20 if (pixels[:2] == 255).all() and (len(pixels) + 2) % (tile + 22) == 0 else 0
    tops, lefts = range(strip, len(pixels), tile + 2 + strip), range(0, pixels.shape[1], tile + 2)
    return np.array([[pixels[top : top + tile : zoom, left : left + tile : zoom] for left in lefts] for top in tops])


def assert_same_end(run, expected):
    ours, theirs = (newest_good(each / "checkpoints") for each in (run, expected))
    assert ours.step == theirs.step
    torch.testing.assert_close(ours.tensors(), theirs.tensors(), rtol=0, atol=0)
    assert metrics(run) == metrics(expected)


def rewind(run, step):
    """Leaves the run as a kill some time after the checkpoint at `step` would."""
    for later in run.glob("checkpoints/step_*"):
        if int(later.name[5:]) > step:
            shutil.rmtree(later)
    (run / "status.json").write_text(json.dumps(status(run) | {"state": "running", "saved_step": step}))
    return run
