"""Trains one peer for some seconds, in a process of its own, and writes its figures and samples."""

import argparse
import json
import time
from pathlib import Path

import psutil
import torch

from benchmarks.peers.common import Setup
from benchmarks.peers.systems import PEERS
from trainer.data.batches import to_pixels
from trainer.data.pictures import to_pil

UNTIMED_STEPS = 2


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    for name in ("size", "batch", "samples"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("bf16", "compile"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--tuning", type=json.loads, default={}, help='such as {"adam": {"lr": 0.004}}')
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = arguments.peer != "blog"
    setup = Setup(arguments.data, arguments.size, arguments.batch, arguments.bf16, arguments.compile, arguments.tuning)
    peer = PEERS[arguments.peer](setup)
    for _ in range(UNTIMED_STEPS):
        peer.step()
    started, steps = now(), 0
    while steps < 1 or time.time() - started < arguments.seconds:
        peer.step()
        steps += 1
    ended, launched = now(), psutil.Process().create_time()
    figures = {
        "start_up_seconds": started - launched,
        "seconds": ended - launched,
        "steps": steps + UNTIMED_STEPS,
        "images_per_second": steps * arguments.batch / (ended - started),
    }
    arguments.out.mkdir(parents=True)
    (arguments.out / "figures.json").write_text(json.dumps(figures))
    for sampler in peer.samplers if arguments.samples else ():
        (folder := arguments.out / "samples" / sampler).mkdir(parents=True)
        for first in range(0, arguments.samples, 64):
            with torch.no_grad():
                images = to_pixels(peer.sample(min(64, arguments.samples - first), sampler))
            for index, image in enumerate(images, first):
                to_pil(image).save(folder / f"{index:05d}.png")


if __name__ == "__main__":
    main()
