"""Packs what benchmarks.gpu needs on a machine without a network: the wheels that it lacks, the peers and the data.

python -m benchmarks.pack --data FIT --python 3.12 --has FILE

FILE lists that machine's packages, one a line, as `pip freeze` does. A name without a version is trusted only where
any version will do. The machine must have torch and torchvision, which are never packed. Copy the project there with
its pack/ folder, and run the line that this prints.
"""

import argparse
import hashlib
import platform
import shutil
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACK = ROOT / "pack"
BUILT_FOR_THE_GPU = {"torch", "torchvision"}
# These serve W&B, tables, TIFFs, Hub data sets and scoring. The benchmark reads a folder, and is scored later.
NEVER_IMPORTED = {"wandb", "datasets", "pyarrow", "transformers", "imagecodecs", "python-calamine"}
# What the peers import from Imago's development environment, besides their own requirements.txt.
FOR_THE_PEERS = "diffusers", "scipy", "requests", "regex", "imageio", "networkx", "tifffile"
SCRIPT = """#!/bin/sh
# Installs this pack beside the project, once, and runs benchmarks.gpu from it. PYTHON names another interpreter.
set -eu
pack=$(cd "$(dirname "$0")" && pwd)
root=$(dirname "$pack") python=${{PYTHON:-python3}}
site=$root/.venv-pack/{digest}
"$python" -c 'import sys; sys.exit(None if "%d.%d" % sys.version_info[:2] == "{python}" else "this pack is for Python {python}")'
if [ ! -e "$site/installed" ]; then
    for part in wheels peers; do
        mkdir -p "$site/$part"
        [ -z "$(ls "$pack/$part")" ] || "$python" -m pip install --quiet --disable-pip-version-check --no-index \\
            --no-deps --no-compile --upgrade --target "$site/$part" "$pack/$part"/*.whl
    done
    touch "$site/installed"
fi
export PYTHONPATH="$root:$site/wheels" IMAGO_PEERS="$site/peers" PYTHONUNBUFFERED=1
exec "$python" -m benchmarks.gpu --data "$pack/data" "$@"
"""  # noqa: E501


def listed(text: str) -> list[Requirement]:
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return [Requirement(line) for line in lines if line and not line.startswith("-")]


class Machine:
    def __init__(self, python: str, processor: str, glibc: str, packages: list[Requirement]) -> None:
        self.versions = {
            canonicalize_name(each.name): next((pin.version for pin in each.specifier if pin.operator == "=="), None)
            for each in packages
        }
        self.markers = {
            "python_version": python,
            "python_full_version": f"{python}.0",
            "platform_machine": processor,
            "platform_system": "Linux",
            "sys_platform": "linux",
            "extra": "",
        }
        # pip takes each platform by its exact name.
        names = [f"manylinux_2_{minor}" for minor in range(int(glibc.removeprefix("2.")), 16, -1)] + ["manylinux2014"]
        self.pip_options = [f"--python-version={python}", *(f"--platform={name}_{processor}" for name in names)]

    def lacks(self, wanted: Requirement) -> bool:
        name = canonicalize_name(wanted.name)
        if name in BUILT_FOR_THE_GPU | NEVER_IMPORTED or (wanted.marker and not wanted.marker.evaluate(self.markers)):
            return False
        if name not in self.versions:
            return True
        version = self.versions[name]
        return not wanted.specifier.contains(version, prereleases=True) if version else bool(wanted.specifier)

    def download(self, wanted: list[Requirement], folder: Path) -> None:
        """Anew, so that the folder holds one version of each."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if names := sorted({f"{each.name}{each.specifier}" for each in wanted}):
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *self.pip_options]
            if (done := subprocess.run([*pip, "--dest", folder, *names], capture_output=True, text=True)).returncode:
                sys.exit(f"error: pip could not get the wheels:\n{done.stderr[-1500:]}")

    def download_with_needs(self, wanted: list[Requirement], folder: Path) -> None:
        """pip cannot be told what another machine has, so this follows the wheels' requirements itself."""
        asked: set[Requirement] = set()
        folder.mkdir()
        while new := set(filter(self.lacks, wanted)) - asked:
            asked |= new
            self.download(list(asked), folder)
            wanted = [need for wheel in folder.iterdir() for need in needs_of(wheel)]


def needs_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.split("/")[1:] == ["METADATA"])
        return [Requirement(line) for line in message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])]


def mebibytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 2**20


def write(folder: Path, machine: Machine, data: Path) -> None:
    own = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    machine.download_with_needs([*map(Requirement, [*own, *FOR_THE_PEERS])], folder / "wheels")
    # Apart, as `make peers` has them, because they need older versions of some packages.
    peers = listed((ROOT / "benchmarks" / "peers" / "requirements.txt").read_text())
    machine.download(list(filter(machine.lacks, peers)), folder / "peers")
    for file in filter(Path.is_file, data.rglob("*")):
        (copy := folder / "data" / file.relative_to(data)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    digest = hashlib.sha256(" ".join(sorted(wheel.name for wheel in folder.glob("*/*.whl"))).encode()).hexdigest()
    (folder / "run").write_text(SCRIPT.format(digest=digest[:12], python=machine.markers["python_version"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of images")
    parser.add_argument("--has", type=Path, metavar="FILE", help="without it, all but torch and torchvision is packed")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="that machine's; by default ours")
    parser.add_argument("--processor", default=platform.machine(), help="x86_64 or aarch64; by default ours")
    parser.add_argument("--glibc", default="2.34", help="that machine has at least this version [2.34]")
    parser.add_argument("--most", type=float, metavar="MIB", help="fail if the pack is larger")
    arguments = parser.parse_args()
    if not (arguments.data.is_dir() and any(arguments.data.iterdir())):
        parser.error(f"{arguments.data} is not a folder of images")
    try:
        packages = listed(arguments.has.read_text()) if arguments.has else []
    except (OSError, InvalidRequirement) as error:
        parser.error(f"cannot read --has: {error}")
    python = ".".join(arguments.python.split(".")[:2])
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "pack").mkdir()
        write(folder, Machine(python, arguments.processor, arguments.glibc, packages), arguments.data)
        sizes = ", ".join(f"{part} {mebibytes(folder / part):.1f}" for part in ("wheels", "peers", "data"))
        size = f"{mebibytes(folder):.1f} MiB ({sizes})"
        if arguments.most and mebibytes(folder) > arguments.most:
            largest = sorted(folder.glob("*/*.whl"), key=lambda wheel: -wheel.stat().st_size)[:3]
            sys.exit(f"error: the pack would be {size}. Its largest are {', '.join(wheel.name for wheel in largest)}")
        shutil.rmtree(PACK, ignore_errors=True)
        shutil.move(folder, PACK)
    print(
        f"{PACK} is {size}. On the other machine, with any parts of benchmarks.gpu:\n\nsh pack/run blog --out results"
    )


if __name__ == "__main__":
    main()
