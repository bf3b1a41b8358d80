"""A model's own sampler beside the 1,000-step ancestral one: time and quality.

python -m benchmarks.sampling RUN --data FIT --held-out HELD_OUT --out RESULTS
"""

import argparse
import time

import trainer
from benchmarks import contenders
from benchmarks.judge import Judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    for name in ("data", "held-out", "out"):
        parser.add_argument(f"--{name}", type=contenders.path, required=True)
    parser.add_argument("--samples", type=int, default=128)
    arguments = parser.parse_args()
    model, results = trainer.load(arguments.run), contenders.Results(arguments.out)
    judge = Judge(arguments.data, arguments.held_out, model.config.image_size[0], model.config.dataset.channels)
    model.pixels(range(model.batch_size), seed=0, steps=2)  # warms up
    for name, settings in {"default": {}, "1,000 steps": {"sampler": "ddpm", "steps": 1000}}.items():
        started = time.perf_counter()
        samples = model.pixels(range(arguments.samples), seed=0, **settings)
        results.record(name, {"seconds": time.perf_counter() - started} | judge.score(samples))
    results.record("speed-up", {"ratio": results["1,000 steps"]["seconds"] / results["default"]["seconds"]})


if __name__ == "__main__":
    main()
