"""Draws races as quality against time, one panel each.

python -m benchmarks.plot docs/images/race.png RESULTS [RESULTS ...]
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

TITLES = {
    "imago": "Imago's defaults",
    "earlier": "the earlier release",
    "k-diffusion-tuned": "k-diffusion, tuned and guided",
    "blog": "the blog as written",
}


def draw(axes: Axes, results: dict) -> None:
    systems, course = defaultdict(list), results["course"]
    for figures in results.values():
        if "system" in figures:
            systems[figures["system"]].append((figures["seconds"], figures["kid"], figures["kid_std"]))
    for (system, points), marker in zip(sorted(systems.items()), "so^vDPX", strict=False):
        label = TITLES.get(system, f"{system}, as shipped")
        axes.errorbar(*zip(*sorted(points), strict=True), marker=marker, label=label)
    axes.set(xscale="log", xlabel="seconds, for the whole command", ylabel="KID (lower is better)")
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.set_title(f"{Path(course['data']).parent.name}, {course['size']} px")
    axes.xaxis.set_ticks((30, 100, 300, 1000), ("30", "100", "300", "1,000"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def main() -> None:
    picture, *races = map(Path, sys.argv[1:])
    figure = Figure(figsize=(4 * len(races), 3.8), layout="constrained")
    for axes, race in zip(figure.subplots(ncols=len(races), squeeze=False)[0], races, strict=True):
        draw(axes, json.loads((race / "results.json").read_bytes()))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture, dpi=120)


if __name__ == "__main__":
    main()
