"""Time to quality: gives each rival a budget, and Imago a ladder of budgets, one at a time on this machine.

python -m benchmarks.race --data FIT --held-out HELD_OUT --out RESULTS

The same command with other --minutes adds to RESULTS, which helps to find the shortest run that wins.
"""

import argparse
import shlex
import shutil
from pathlib import Path

from benchmarks import contenders
from benchmarks.judge import Judge, wins
from benchmarks.peers.systems import PEERS
from trainer import hardware

IMAGO, EARLIER, TUNED = "imago", "earlier", "k-diffusion-tuned"
SHIPPED_SAMPLES = 32  # those networks are slow to sample on a CPU


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "held-out", "out"):
        parser.add_argument(f"--{name}", type=contenders.path, required=True)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--channels", type=int, default=3)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--minutes", type=float, nargs="*", default=[0.5, 1, 2, 4], help="Imago's budgets")
    parser.add_argument("--rival-minutes", type=float, default=8)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[TUNED])
    parser.add_argument("--peer-options", default="", help="for benchmarks.peers.run, such as '--batch 16'")
    parser.add_argument("--earlier", type=contenders.path, help="a checkout of an earlier Imago, as one more rival")
    return parser.parse_args()


def train(system: str, minutes: float, out: Path, arguments: argparse.Namespace) -> tuple[dict, Path]:
    """Its figures, and the folder that holds its samples."""
    common = "--data", arguments.data, "--size", arguments.size
    if system in (IMAGO, EARLIER):
        root = arguments.earlier if system == EARLIER else contenders.ROOT
        options = "--dataset.channels", arguments.channels, "--minutes", minutes
        figures = contenders.imago(out, *common, *options, root=root)
        return figures | {"sampling_seconds": contenders.imago_samples(out, arguments.samples, root=root)}, out
    options = ["--seconds", 60 * minutes, "--channels", arguments.channels, "--batch", 32]
    options += ["--samples", arguments.samples if system == TUNED else SHIPPED_SAMPLES]
    if system != "blog" and hardware.has_native_bf16(hardware.default_device()):
        options.append("--bf16")
    ((folder, figures),) = contenders.peer(system, out, *common, *options, *shlex.split(arguments.peer_options)).items()
    return figures, folder


def main() -> None:
    arguments = parse()
    results = contenders.Results(arguments.out, continues=True)
    course = {name: str(getattr(arguments, name)) for name in ("data", "held_out", "size", "channels", "samples")}
    if results.setdefault("course", course) != course:
        raise SystemExit(f"{arguments.out} holds another race: {results['course']}")
    judge = Judge(arguments.data, arguments.held_out, arguments.size, arguments.channels)
    if "real images" not in results:
        results.record("real images", judge.score(judge.training.spread(arguments.samples).gather().numpy()))

    rivals = [*arguments.peers, EARLIER] if arguments.earlier else arguments.peers
    runs = [(rival, arguments.rival_minutes) for rival in rivals] + [(IMAGO, each) for each in arguments.minutes]
    for system, minutes in runs:
        if (name := f"{system}-{minutes:g}") not in results:
            shutil.rmtree(arguments.out / name, ignore_errors=True)  # an interrupted run would resume, and seem quick
            figures, folder = train(system, minutes, arguments.out / name, arguments)
            results.record(name, {"system": system} | figures | judge.best_sampler(folder))

    ours = [figures for figures in results.values() if figures.get("system") == IMAGO]
    for name, theirs in list(results.items()):
        if theirs.get("system", IMAGO) != IMAGO:
            enough = [run["seconds"] for run in ours if wins(run, theirs)]
            results.record(name, theirs | {"our_speed_up": theirs["seconds"] / min(enough) if enough else None})


if __name__ == "__main__":
    main()
