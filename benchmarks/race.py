"""Time to quality: gives each peer a budget, and Imago a ladder of budgets, one at a time on this machine.

python -m benchmarks.race --data FIT --held-out HELD_OUT --out RESULTS
"""

import argparse
from pathlib import Path

from benchmarks import contenders
from benchmarks.peers.systems import PEERS
from benchmarks.score import Judge
from trainer import hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "held-out", "out"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--peer-minutes", type=float, default=4)
    parser.add_argument("--peer-options", default="--batch 32", help="for benchmarks.peers.run, such as --compile")
    parser.add_argument("--minutes", type=float, nargs="*", default=[0.25, 0.5, 1, 2, 4], help="Imago's budgets")
    arguments = parser.parse_args()
    results, judge = contenders.Results(arguments.out), Judge(arguments.data, arguments.held_out, arguments.size)
    common = "--data", arguments.data, "--size", arguments.size
    results.record("real images", judge.score(judge.training.spread(arguments.samples).gather().numpy()))

    for name in arguments.peers:
        out, budget = arguments.out / f"race-{name}", ("--seconds", 60 * arguments.peer_minutes)
        bf16 = ["--bf16"] * (name != "blog" and hardware.has_native_bf16(hardware.default_device()))
        options = *common, *budget, "--samples", arguments.samples, *bf16, *arguments.peer_options.split()
        results.record(name, contenders.peer(name, out, *options) | judge.best_sampler(out))
    for minutes in arguments.minutes:
        out = arguments.out / f"race-imago-{minutes:g}"
        figures = contenders.imago(out, *common, "--minutes", minutes)
        contenders.imago_samples(out, arguments.samples)
        results.record(f"imago {minutes:g} min", figures | judge.best_sampler(out))

    ours = [figures for name, figures in results.items() if name.startswith("imago")]
    for name in arguments.peers:
        enough = [figures["seconds"] for figures in ours if figures["kid"] <= results[name]["kid"]]
        results.record(
            f"speed-up over {name}", {"at_least": results[name]["seconds"] / min(enough) if enough else None}
        )


if __name__ == "__main__":
    main()
