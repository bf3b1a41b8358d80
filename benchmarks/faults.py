"""Kills training at random, again and again, and checks that each run still ends on the undisturbed run's bits.

python -m benchmarks.faults --kills 50 --ranks 1 2
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

import psutil

from trainer.storage.checkpoint import newest_good
from trainer.storage.run_folder import RunFolder

TRAINING = (
    "--size 8 --batch 8 --model.widths 32,32 --model.dropout 0.1 --diffusion.augment 0.1 --precision fp32 "
    "--checkpoint.every 5 --log.every 3 --preview.every 7 --preview.count 2 --preview.final 2 --sampling.steps 4 "
    "--eval.every 11 --eval.count 4 --wandb.mode disabled"
)
STEPS_PER_KILL, KILLS_PER_RUN = 20, 10
FAULTS = [
    (number, target, moment)
    for number in (signal.SIGKILL, signal.SIGTERM)
    for target in ("launcher", "one rank", "everything")
    for moment in ("at random", "during a save")
]


def launch(run: RunFolder, ranks: int, steps: int) -> psutil.Popen:
    several = ["--multi_gpu", "--main_process_port", "0"] if ranks > 1 else []
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", str(ranks), *several]
    command += ["-m", "trainer.train", *TRAINING.split(), "--steps", str(steps), "--out", str(run.path)]
    with run.path.with_suffix(".log").open("a") as log:
        return psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | {"OMP_NUM_THREADS": "1"})


def last_step(run: RunFolder) -> int:
    return max((row["step"] for row in run.metrics()), default=0)


def finish(run: RunFolder, ranks: int, steps: int) -> None:
    if launch(run, ranks, steps).wait(600):
        raise RuntimeError(run.path.with_suffix(".log").read_text())


def disturb(run: RunFolder, ranks: int, steps: int, fault: tuple, chance: random.Random) -> dict[str, object] | None:
    """One launch and one kill. None if the run ended first."""
    number, target, moment = fault
    due, job = last_step(run) + chance.randint(1, 8), launch(run, ranks, steps)

    def is_saving() -> bool:
        return any(run.checkpoints.glob(".partial-*"))

    while job.poll() is None and last_step(run) < due:
        time.sleep(0.02)
    workers = job.children() if job.poll() is None else []
    time.sleep(chance.uniform(0, 0.1))
    while job.poll() is None and moment == "during a save" and not is_saving():
        time.sleep(0.001)
    if job.poll() is not None:
        if job.returncode:
            raise RuntimeError(run.path.with_suffix(".log").read_text())
        return None
    was_saving = is_saving()
    for victim in {"launcher": [job], "one rank": [chance.choice(workers)], "everything": [job, *workers]}[target]:
        victim.send_signal(number)
    # The next launch follows at once, even while ranks that lost their launcher are still leaving.
    job.wait(60)
    return {"ranks": ranks, "signal": number.name, "target": target, "during a save": was_saving}


def ending(run: RunFolder) -> tuple:
    checkpoint = newest_good(run.checkpoints)
    rows = [{name: value for name, value in row.items() if name != "images_per_second"} for row in run.metrics()]
    return checkpoint.manifest["shards"], rows  # the shards' hashes cover weights, EMA and optimizer


def campaign(folder: Path, ranks: int, kills: int, seed: int) -> tuple[list[dict], list[bool]]:
    """The kills that landed, and for each run whether it ended as the undisturbed one did."""
    chance, steps = random.Random(f"{seed} {ranks}"), STEPS_PER_KILL * (min(kills, KILLS_PER_RUN) + 1)
    faults = cycle(chance.sample(FAULTS, len(FAULTS)))
    undisturbed = RunFolder(folder / f"undisturbed-{ranks}")
    finish(undisturbed, ranks, steps)
    landed, identical = [], []
    while len(landed) < kills:
        run = RunFolder(folder / f"run-{ranks}-{len(identical)}")
        while len(landed) < kills and (kill := disturb(run, ranks, steps, next(faults), chance)):
            landed.append(kill)
        if run.status().get("state") != "finished":
            finish(run, ranks, steps)
        identical.append(ending(run) == ending(undisturbed))
        print(f"{ranks} ranks, {len(landed)} kills so far: {'identical' if identical[-1] else 'DIFFERENT'}", flush=True)
    return landed, identical


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="at each rank count")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="imago-faults-"))
    print(f"Runs and logs: {folder}", flush=True)
    results = [campaign(folder, ranks, arguments.kills, arguments.seed) for ranks in arguments.ranks]
    kills, identical = ([each for result in results for each in result[part]] for part in (0, 1))
    tally = Counter(f"{name}: {value}" for kill in kills for name, value in kill.items())
    print(json.dumps({"kills": len(kills), "runs": len(identical), "identical": sum(identical), **tally}, indent=2))
    sys.exit(not all(identical))


if __name__ == "__main__":
    main()
