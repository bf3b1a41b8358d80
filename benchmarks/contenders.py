"""Runs Imago or a peer as a user would, each as a command of its own, and returns its figures."""

import json
import os
import pkgutil
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil

from trainer.storage.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
PEER_PACKAGES = Path(os.environ.get("IMAGO_PEERS") or ROOT / ".venv-peers")


def path(text: str) -> Path:
    """Commands run in the project's root, so the user's paths must be absolute."""
    return Path(text).resolve()


def execute(
    *arguments: object, limit: float | None = None, log: Path | None = None, root: Path = ROOT, **environment: str
) -> tuple[float, str]:
    """The command's wall time and output, which also joins `log`. Past the limit it is killed, with its children."""
    started, failure = time.monotonic(), None
    command = [sys.executable, "-m", *map(str, arguments)]
    with TemporaryFile("w+", errors="replace") as file:
        process = psutil.Popen(command, cwd=root, env=os.environ | environment, stdout=file, stderr=file)
        try:
            failure = (code := process.wait(limit)) and f"exit status {int(code)}"
        except psutil.TimeoutExpired:
            failure = f"out of time after {limit:.0f} s"
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        seconds = time.monotonic() - started
        file.seek(0)
        output = file.read()
    if log:
        with log.open("a") as file:
            file.write(f"$ {' '.join(command)}\n{output}[{failure or 'done'}, {seconds:.0f} s]\n\n")
    if failure:
        raise RuntimeError(f"{failure}: {output[-1500:].strip()}")
    return seconds, output


def run(*arguments: object, **how: object) -> float:
    """Returns the command's wall time."""
    return execute(*arguments, **how)[0]


def call(function: Callable[..., dict], *arguments: object, **how: object) -> dict:
    """In a process of its own, which can be timed out. Arguments travel as JSON, and paths as text."""
    with TemporaryDirectory() as folder:
        answer, name = Path(folder) / "answer.json", f"{function.__module__}:{function.__name__}"
        run("benchmarks.contenders", name, json.dumps(arguments, default=str), answer, **how)
        return json.loads(answer.read_text())


def peer(name: str, out: Path, *options: object, **how: object) -> dict[Path, dict]:
    """The figures at each budget, by the folder that holds its samples."""
    packages = os.pathsep.join(filter(None, [str(PEER_PACKAGES), os.environ.get("PYTHONPATH")]))
    run("benchmarks.peers.run", name, "--out", out, *options, **how, PYTHONPATH=packages, TQDM_DISABLE="1")
    budgets = sorted(out.iterdir(), key=lambda folder: float(folder.name.removesuffix("s")))
    return {folder: json.loads((folder / "figures.json").read_text()) for folder in budgets}


def peer_figures(name: str, out: Path, *options: object, **how: object) -> dict:
    (figures,) = peer(name, out, *options, **how).values()
    return figures


def imago(out: Path, *options: object, **how: object) -> dict:
    """From an empty cache, so that it pays for decoding and compiling as the peers do."""
    with TemporaryDirectory() as cache:
        how |= {"WANDB_MODE": "offline", "IMAGO_CACHE": cache}
        seconds, output = execute("trainer.train", "--out", out, *options, **how)
    folder = RunFolder(out)
    rates = [row["images_per_second"] for row in folder.metrics() if "images_per_second" in row]
    spent = folder.status()["seconds"]
    figures = {
        "start_up_seconds": seconds - sum(spent.values()),
        "seconds": seconds,
        "steps": folder.status()["step"],
        "images_per_second": statistics.median(rates[1:] or rates or [0]),  # the first holds the compilation
        "share_outside_steps": 1 - spent.get("steps", 0) / (sum(spent.values()) or 1),
        "peak_megabytes": folder.status()["peak_memory"] / 1e6,
    }
    if compiled := re.search(r"Compiled in (\d+) s", output):
        figures["compile_seconds"] = int(compiled[1])
    # A run goes on eagerly where compiling fails. Its speed must not pass for the compiled one.
    if fallback := re.search(r"torch.compile has failed.*", output):
        figures |= {"passed": False, "fell_back": fallback[0]}
    return figures


def seconds_to_first_step(out: Path, *options: object) -> float:
    """Under `accelerate launch`, until the first step's line is in metrics.jsonl."""
    metrics, started = RunFolder(out).metrics_file, time.monotonic()
    launch = "accelerate.commands.launch", "--num_processes", 1, "trainer/train.py", "--out", out, "--log.every", 1
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(run, *launch, *options, WANDB_MODE="offline")
        while not job.done() and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.02)
        seconds = time.monotonic() - started
        job.result()
    return seconds


def imago_samples(out: Path, count: int, **how: object) -> float:
    return run("trainer.cli", "sample", out, "--count", count, "--out", out / "samples" / "default", **how)


def shown(figures: dict) -> str:
    def text(value: object) -> str:
        return (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}") if isinstance(value, float) else str(value)

    return ", ".join(f"{key} {text(value)}" for key, value in figures.items())


class Results(dict):
    """Printed and written as they come, so that a cut-off run loses nothing."""

    def __init__(self, folder: Path, continues: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=continues)
        self.file = folder / "results.json"
        if self.file.exists():
            self.update(json.loads(self.file.read_text()))

    def record(self, name: str, figures: dict) -> None:
        self[name] = figures
        self.file.write_text(json.dumps(self, indent=2))
        print(f"{name:42}", shown(figures), flush=True)


def against(figure: float | None, relation: str, target: float) -> dict:
    """A figure beside its target."""
    if figure is None:
        return {"target": f"{relation} {target:,g}", "verdict": "not measured"}
    is_met = {
        "at least": figure >= target,
        "above": figure > target,
        "at most": figure <= target,
        "under": figure < target,
    }
    return {"measured": figure, "target": f"{relation} {target:,g}", "verdict": "met" if is_met[relation] else "MISSED"}


if __name__ == "__main__":  # the other end of `call`
    function, arguments, answer = sys.argv[1:]
    Path(answer).write_text(json.dumps(pkgutil.resolve_name(function)(*json.loads(arguments))))
