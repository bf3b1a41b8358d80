"""Trains one peer in a process of its own. At each budget it writes figures and samples, with the clock stopped."""

import argparse
import json
import time
from pathlib import Path

import psutil
import torch

from benchmarks.peers.common import Setup
from benchmarks.peers.systems import PEERS
from trainer import hardware
from trainer.data.batches import to_pixels
from trainer.data.pictures import to_pil

UNTIMED_STEPS = 2
GUIDE_SHARE = 1 / 8  # of a budget


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()


def write_samples(peer: object, count: int, out: Path) -> None:
    for sampler in peer.samplers if count else ():
        (folder := out / "samples" / sampler).mkdir(parents=True)
        for first in range(0, count, 32):
            with torch.no_grad():
                images = to_pixels(peer.sample(min(32, count - first), sampler))
            for index, image in enumerate(images, first):
                to_pil(image).save(folder / f"{index:05d}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, nargs="+", required=True)
    for name in ("size", "batch", "samples"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--channels", type=int, default=3)
    for name in ("bf16", "compile"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--tuning", type=json.loads, default={}, help='such as {"adam": {"lr": 0.004}}')
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = arguments.peer != "blog"
    setup = Setup(**{name: value for name, value in vars(arguments).items() if name in Setup.__annotations__})
    peer = PEERS[arguments.peer](setup)
    for _ in range(UNTIMED_STEPS):
        peer.step()
    start_up, trained, steps = now() - psutil.Process().create_time(), 0.0, 0
    guides, waiting = {}, sorted(arguments.seconds) if hasattr(peer, "snapshot") else []
    # No peer's schedule depends on its budget, so a longer run passes through each shorter one.
    for budget in sorted(arguments.seconds):
        started = now() - trained
        while steps < 1 or time.time() - started < budget:
            peer.step()
            steps += 1
            while waiting and time.time() - started >= GUIDE_SHARE * waiting[0]:
                guides[waiting.pop(0)] = peer.snapshot()
        trained = now() - started
        figures = {
            "start_up_seconds": start_up,
            "seconds": start_up + trained,
            "steps": steps + UNTIMED_STEPS,
            "images_per_second": steps * arguments.batch / trained,
            "peak_megabytes": hardware.peak_memory(setup.device) / 1e6,
        }
        (out := arguments.out / f"{budget:g}s").mkdir(parents=True)
        (out / "figures.json").write_text(json.dumps(figures))
        peer.guide = guides.get(budget)
        write_samples(peer, arguments.samples, out)


if __name__ == "__main__":
    main()
