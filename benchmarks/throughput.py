"""Images per second and peak memory on the blog's network. lucidrains' is nearly the same; no other peer has it.

python -m benchmarks.throughput --data FIT --out RESULTS
"""

import argparse

from benchmarks import contenders
from trainer import hardware

NO_EXTRAS = "--preview.final 0 --preview.every 0 --eval.count 0 --checkpoint.epochs 0"


def only_steps(steps: int) -> list[str]:
    """Imago's options for a run that is only timed."""
    return f"--steps {steps} --log.every {max(1, steps // 4)} {NO_EXTRAS}".split()


def only_seconds(seconds: float) -> list[str]:
    """The same for a peer."""
    return f"--seconds {seconds} --samples 0".split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out"):
        parser.add_argument(f"--{name}", type=contenders.path, required=True)
    parser.add_argument("--seconds", type=float, default=50, help="of timed steps, for each peer")
    parser.add_argument("--steps", type=int, default=6, help="for Imago")
    arguments = parser.parse_args()
    results, out = contenders.Results(arguments.out), arguments.out
    options = "--data", arguments.data, "--size", 64, "--batch", 32
    ours = contenders.imago(out / "imago", *options, "--recipe", "blog", *only_steps(arguments.steps))
    results.record("imago", ours)
    bf16 = ["--bf16"] * hardware.has_native_bf16(hardware.default_device())
    for name, fast in {"blog": [], "lucidrains": bf16}.items():
        figures = contenders.peer_figures(name, out / name, *options, *only_seconds(arguments.seconds), *fast)
        results.record(name, figures | {"our_speed_up": ours["images_per_second"] / figures["images_per_second"]})


if __name__ == "__main__":
    main()
