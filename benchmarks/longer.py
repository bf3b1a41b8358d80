"""Whether a run's answer to "would longer help?" comes true: each run is then continued to three times its steps.

python -m benchmarks.longer --data FOLDER --out RESULTS --runs 600:32:100 600:16:1000

Each of --runs is IMAGES:WIDTH:STEPS, at 16 px. The models that it hands out at both ends are scored against
real images that it never saw.
"""

import argparse

import torch

import trainer
from benchmarks import contenders
from benchmarks.judge import read
from trainer.evaluation.features import dinov2
from trainer.evaluation.kid import Kid
from trainer.evaluation.verdict import would_longer_help
from trainer.hardware import default_device, has_native_bf16
from trainer.run.reference import shuffled
from trainer.storage.copy_history import standing_record
from trainer.storage.copy_tally import CONFIDENCE_Z
from trainer.storage.run_folder import RunFolder

SIDE, EXTENSION, SCORED_IN_TRAINING, SAMPLES, OTHERS = 16, 3, 32, 192, 200
ANSWERS = {True: "likely", False: "unlikely", None: "cannot tell"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out"):
        parser.add_argument(f"--{name}", type=contenders.path, required=True)
    parser.add_argument("--runs", nargs="+", required=True)
    arguments = parser.parse_args()
    results, real, device = contenders.Results(arguments.out), read(arguments.data, (SIDE, SIDE)), default_device()
    pixels, network = real.gather(shuffled(len(real))).numpy(), dinov2(None, (SIDE, SIDE), device)
    features = torch.autocast(device.type, torch.bfloat16, enabled=has_native_bf16(device))(network.features)
    others = features(pixels[:OTHERS])
    for run in arguments.runs:
        images, width, steps = map(int, run.split(":"))
        data, out = pixels[OTHERS:][:images], arguments.out / run.replace(":", "-")
        options = {"size": SIDE, "out": out, "model": {"widths": [width, 3 * width // 2], "patch": 2}}
        options |= {"wandb": {"mode": "disabled"}, "preview": {"every": 0, "final": 0}}
        first = trainer.fit(data, steps=steps, eval={"quality": SCORED_IN_TRAINING, "every": steps // 2}, **options)
        helps, reason = would_longer_help(RunFolder(out).metrics())
        said = "it copies" if standing_record(RunFolder(out).metrics()).is_over_limit else ANSWERS[helps]
        longer = trainer.fit(data, steps=EXTENSION * steps, eval={"quality": 0, "every": 0}, **options)
        before, after = (Kid.of(features(model.pixels(range(SAMPLES), seed=7)), others) for model in (first, longer))
        change = {"change": (after - before).value, "interval": CONFIDENCE_Z * (after - before).error}
        results.record(run, {"said": said, "because": reason, "kid": before.value} | change)


if __name__ == "__main__":
    main()
