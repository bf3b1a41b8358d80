"""The checks and timings that need a GPU, each beside its target. A command ends by itself within 9 minutes.

python -m benchmarks.gpu blog --data FIT --out RESULTS
python -m benchmarks.gpu default minute correctness --data FIT --out RESULTS
python -m benchmarks.gpu reference --data FIT --out RESULTS

Parts run in the order given. RESULTS gets results.json and log.txt as they go, and the samples for benchmarks.score,
which needs a download and so may run on another machine. The runs themselves are in runs/gpu. The exit status is 1
if a row or a check failed, and not for a missed target.
"""

import argparse
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks import contenders, correctness, score
from benchmarks.contenders import against
from benchmarks.throughput import NO_EXTRAS, only_seconds, only_steps
from trainer import hardware
from trainer.storage.run_folder import RunFolder

PARTS = "blog", "default", "minute", "correctness", "reference", "rival"
SPEED_UPS, DEFAULT_RATE = {32: 2.0, 256: 1.3}, 15_000
REFERENCE_STEPS = 25_000  # 1,000 epochs of 800 images
# In seconds. No one job may have the whole command, or a hang would cost the rest theirs.
MOST_TO_COMPILE, MOST_FOR_A_ROW, TO_SAMPLE_REFERENCE, TO_END = 270, 180, 110, 10
CORES_TO_COMPILE = 3
Job = Callable[..., dict]


def has_failed(figures: dict) -> bool:
    return "error" in figures or figures.get("passed") is False


class Bench:
    def __init__(self, data: Path, out: Path, minutes: float, rehearse: bool, cuda_graphs: bool) -> None:
        self.data, self.out, self.rehearse, self.cuda_graphs = data, out, rehearse, cuda_graphs
        self.work = contenders.ROOT / "runs" / ("gpu-rehearsal" if rehearse else "gpu")
        self.end = psutil.Process().create_time() + 60 * minutes - TO_END
        self.results, self.names = contenders.Results(out, continues=True), []
        self.common = "--data", data, "--size", 16 if rehearse else 64
        self.on_gpu, device = torch.cuda.is_available(), hardware.default_device()
        self.bf16 = ["--bf16"] * hardware.has_native_bf16(device)
        cores = len(os.sched_getaffinity(0))
        self.at_once = max(1, cores // CORES_TO_COMPILE)
        self.record("machine", {"device": hardware.describe(device, 1), "cores": cores, "torch": torch.__version__})

    @property
    def seconds_left(self) -> float:
        return self.end - time.time()

    def record(self, name: str, figures: dict) -> None:
        self.names.append(name)
        self.results.record(name, figures)

    def folder(self, kind: str, name: str, empty: bool = False) -> Path:
        folder = self.work / kind / re.sub(r"\W+", "-", name)
        if empty:
            shutil.rmtree(folder, ignore_errors=True)
        return folder

    def cache(self, name: str, empty: bool = False) -> Path:
        """Each row has a compiler cache of its own, so that none gains from another. A rehearsal shares one."""
        return self.folder("compiled", "all") if self.rehearse else self.folder("compiled", name, empty)

    def outcome(self, name: str, job: Job, most: float = MOST_FOR_A_ROW) -> dict:
        """A failure is a result too, and the rest still run."""
        if (limit := min(self.seconds_left, np.inf if self.rehearse else most)) < 10:
            return {"error": "no time was left for it"}
        try:
            return job(limit=limit, log=self.out / "log.txt", TORCHINDUCTOR_CACHE_DIR=str(self.cache(name)))
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}

    def attempt(self, name: str, job: Job, most: float = MOST_FOR_A_ROW) -> dict:
        self.record(name, figures := self.outcome(name, job, most))
        return figures

    def imago(self, name: str, *options: object, **how: object) -> dict:
        out = self.folder("runs", name, empty=True)
        return contenders.imago(out, *self.common, "--wandb.mode", "disabled", *options, **how)

    def peer(self, name: str, peer: str, *options: object, **how: object) -> dict:
        return contenders.peer_figures(peer, self.folder("runs", name, empty=True), *self.common, *options, **how)

    def rates(self, rows: dict[str, tuple[partial, Sequence[str]]]) -> dict[str, float | None]:
        """Times each row's job alone, with its budget. Before that, all that compile do so side by side, from cold."""

        def warm_up(name: str, job: partial) -> dict:
            shortest = only_steps(1) if job.func == self.imago else only_seconds(0)
            self.cache(name, empty=True)
            return self.outcome(name, partial(job, *shortest), most=until - time.time())

        until = time.time() + min(MOST_TO_COMPILE, self.seconds_left * 0.6)
        with ThreadPoolExecutor(self.at_once) as pool:
            colds = {
                name: pool.submit(warm_up, name, job) for name, (job, _) in rows.items() if "--compile" in job.args
            }
        for name, cold in colds.items():
            figures = cold.result()
            # The row itself shows whether a failure here matters: it may only have been short of memory, in company.
            kept = {key: figures[key] for key in ("compile_seconds", "seconds", "fell_back") if key in figures}
            kept = kept or {"unfinished": figures["error"].splitlines()[0][:200]}
            self.record(f"{name}, cold start", kept | {"compiling_at_once": min(len(colds), self.at_once)})
        timed = {name: self.attempt(name, partial(job, *budget)) for name, (job, budget) in rows.items()}
        return {name: None if has_failed(figures) else figures["images_per_second"] for name, figures in timed.items()}

    def blog(self) -> None:
        """The blog's network at batches 32 and 256, against lucidrains' trainer, compiled. About 7 minutes."""
        # Compiling these networks would take a CPU longer than all the rest of a rehearsal.
        compiled, seconds = ["--compile"] * (not self.rehearse), only_seconds(0.5 if self.rehearse else 5)
        rows = {}

        def add(name: str, contender: Job, *options: object, budget: Sequence[str]) -> None:
            rows[name] = partial(contender, name, *options), budget

        for batch in SPEED_UPS:
            size = "--batch", max(16, batch // 8) if self.rehearse else batch
            ours, steps = ("--recipe", "blog", *size, *compiled), only_steps(4 if self.rehearse else 20_480 // batch)
            add(f"blog {batch}: imago", self.imago, *ours, budget=steps)
            add(f"blog {batch}: lucidrains", self.peer, "lucidrains", *size, *self.bf16, *compiled, budget=seconds)
            if batch == 32 and self.on_gpu:  # at 256 the device does not wait for launches
                add(f"blog {batch}: imago, CUDA graphs", self.imago, *ours, "--cuda-graphs", budget=steps)
        add("blog 32: as written", self.peer, "blog", "--batch", 32, budget=seconds)
        rates = self.rates(rows)
        for batch, target in SPEED_UPS.items():
            theirs = rates[f"blog {batch}: lucidrains"]
            for name, ours in rates.items():
                if name.startswith(f"blog {batch}: imago"):
                    ratio = ours / theirs if ours and theirs else None
                    self.record(f"{name}, over the peer", against(ratio, "at least", target))

    def default(self) -> None:
        """The default 64 px network at batch 128: eager and compiled, with and without CUDA graphs. About 4 minutes."""
        widths, batch, steps = ("32,96", 16, 8) if self.rehearse else ("96,128,192,256", 128, 320)
        network = "--model.widths", widths, "--model.depth", 1, "--model.attended", 2, "--batch", batch
        ways = {"default: eager": ["--compile=off"], "default: compiled": ["--compile"]}
        if self.on_gpu:
            ways["default: CUDA graphs"] = ["--compile=off", "--cuda-graphs"]
            ways["default: compiled CUDA graphs"] = ["--compile", "--cuda-graphs"]
        rows = {name: (partial(self.imago, name, *network, *way), only_steps(steps)) for name, way in ways.items()}
        for name, rate in self.rates(rows).items():
            if "--compile" in ways[name]:
                self.record(f"{name}, images a second", against(rate, "above", DEFAULT_RATE))

    def draw(self, name: str, count: int) -> dict:
        job = partial(contenders.call, score.draw, self.folder("runs", name), count, self.data, self.samples(name))
        return self.attempt(f"{name}: sampling", job)

    def samples(self, name: str) -> Path:
        """An earlier command's must not be scored as this one's."""
        (file := self.out / f"{name}.npz").unlink(missing_ok=True)
        return file

    def minute(self) -> None:
        """A default run of 60 seconds, then its samples, their speed and their copy rate. About 2 minutes."""
        self.samples("minute")
        self.cache("minute", empty=True)
        run = self.attempt("minute", partial(self.imago, "minute", "--minutes", 0.05 if self.rehearse else 1))
        drawn = {} if "error" in run else self.draw("minute", 16 if self.rehearse else 1024)
        self.record("minute: copy rate", against(drawn.get("copy_rate"), "under", score.MOST_COPIES))

    def correctness(self) -> None:
        """Exact resume; then accumulation, precisions, compiling, CUDA graphs and DDP against fp32. About 3 minutes."""

        def start(name: str, function: Job, *options: dict) -> Future:
            job = partial(contenders.call, function, self.data, self.folder("checks", name, empty=True), *options)
            return pool.submit(self.outcome, f"check: {name}", job, MOST_TO_COMPILE)

        # Nothing here is timed, so they share the device.
        with ThreadPoolExecutor(2 * self.at_once - 1) as pool:
            resume = start("exact resume", correctness.exact_resume)
            checks = {
                start(name, correctness.witnessed, options): (name, tolerance)
                for name, (options, tolerance) in correctness.CHECKS.items()
                if self.on_gpu or not correctness.needs_gpu(options)
            }
            reference = resume.result().pop("losses", None)
            self.record("check: exact resume", resume.result())
            for check in as_completed(checks):
                (name, tolerance), figures = checks[check], check.result()
                if "error" not in figures and len(figures["losses"]) != len(reference or ()):
                    figures["error"] = "its losses cannot be compared, since it or the fp32 run lacks some"
                is_lost = "error" in figures
                self.record(f"check: {name}", figures if is_lost else correctness.judged(figures, reference, tolerance))

    def reference(self) -> None:
        """The blog's 25,000 steps, and their samples. 8 minutes or more; if it runs out, the same command continues."""
        self.samples("reference")
        folder, steps = RunFolder(self.folder("runs", "reference")), 4 if self.rehearse else REFERENCE_STEPS
        way = ["--sampling.steps", 10] if self.rehearse else ["--compile", *["--cuda-graphs"] * self.cuda_graphs]
        options = *self.common, "--recipe", "blog", "--steps", steps, "--wandb.mode", "disabled", *NO_EXTRAS.split()
        if folder.status().get("state") == "finished":
            run = {"steps": folder.status()["step"], "seconds": sum(folder.status()["seconds"].values())}
        else:
            # It stops and saves in time for its samples, however far it has got.
            stop = "--stop.minutes", max(self.seconds_left - TO_SAMPLE_REFERENCE, 1) / 60
            job = partial(contenders.imago, folder.path, *options, *way, *stop)
            run = self.outcome("blog 32: imago" + ", CUDA graphs" * self.cuda_graphs, job, most=np.inf)
        is_finished = run.get("steps") == steps
        self.record("reference", run | {"finished": is_finished})
        self.record("reference: steps", against(run.get("steps"), "at least", steps))
        if run.get("steps") and "error" not in self.draw("reference", 16 if self.rehearse else 256) and is_finished:
            shutil.rmtree(folder.path)  # so that only a reference with work left is ever continued

    def rival(self) -> None:
        """Tuned k-diffusion for the same 60 seconds, and its samples. It has no target. About 2 minutes."""
        seconds, count = (1, 8) if self.rehearse else (60, 256)
        file, options = self.samples("rival"), ("--batch", 32, "--seconds", seconds, "--samples", count, *self.bf16)
        if "error" not in self.attempt("rival", partial(self.peer, "rival", "k-diffusion-tuned", *options)):
            folders = {each.name: sorted(each.iterdir()) for each in self.folder("runs", "rival").glob("*/samples/*")}
            np.savez_compressed(file, **{name: np.stack([*map(Image.open, paths)]) for name, paths in folders.items()})

    def summarise(self) -> bool:
        """Repeats this command's targets, checks and failures. Returns whether nothing failed."""
        print("\nIn short" + " (a rehearsal, so its figures mean nothing)" * self.rehearse)
        rows = {name: self.results[name] for name in self.names}
        failed = [name for name, figures in rows.items() if has_failed(figures)]
        for name, figures in rows.items():
            if name in failed:
                print(f"{name:42} FAILED", contenders.shown(figures).splitlines()[-1][-200:])
            elif "verdict" in figures or "passed" in figures:
                print(f"{name:42}", "passed" if "passed" in figures else contenders.shown(figures))
        return not failed


def main() -> None:
    parts = "\n".join(f"  {part:12} {getattr(Bench, part).__doc__}" for part in PARTS)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"parts, with times that are estimated for an H100 and 16 cores:\n{parts}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="a rehearsal takes all of them by default")
    for name in ("data", "out"):
        parser.add_argument(f"--{name}", type=contenders.path, required=True)
    parser.add_argument("--minutes", type=float, help="within which the command ends: 9, or 30 for a rehearsal")
    parser.add_argument("--cuda-graphs", action="store_true", help="for the reference, once they have passed")
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size, which a CPU can do")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS * arguments.rehearse
    if not parts or set(parts) - set(PARTS):
        parser.error(f"name some of the parts: {', '.join(PARTS)}")
    if not (torch.cuda.is_available() or arguments.rehearse):
        parser.error("there is no GPU; --rehearse runs on a CPU")
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    if {"blog", "rival"} & set(parts) and not contenders.PEER_PACKAGES.is_dir():
        parser.error("the peers are not installed; run `make peers`")
    minutes = arguments.minutes or (30 if arguments.rehearse else 9)
    bench = Bench(arguments.data, arguments.out, minutes, arguments.rehearse, arguments.cuda_graphs)
    for part in parts:
        try:
            getattr(bench, part)()
        except Exception as error:
            bench.record(f"{part}: the script", {"error": f"{type(error).__name__}: {error}"})
    sys.exit(not bench.summarise())


if __name__ == "__main__":
    main()
