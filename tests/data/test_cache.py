import errno
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.data.files import labels_by_shade, load, shade, write
from tests.support.runs import wait_until
from trainer import claim
from trainer.cli import main
from trainer.data.cache import cache_folder, cache_root, caching
from trainer.data.framing import Framing
from trainer.data.image_set import PIXELS, RECORDS, ImageSet
from trainer.data.worker import Worker
from trainer.errors import UserError

SCRIPT = """
import logging, sys
from trainer.data.prepare import DatasetConfig, prepare
logging.basicConfig(level="INFO")
images = prepare(sys.argv[1], (8, 8), DatasetConfig())
print(images.folder, {"torch", "datasets", "wandb", "tifffile"} & set(sys.modules))
"""
HANG_BEFORE_PUBLISHING = """
import time
from trainer.data.worker import Worker
Worker.stop = lambda self: (print("decoded", flush=True), time.sleep(60))
"""
ON_ANOTHER_NODE = """
import fcntl, sys
from trainer import claim
from trainer.data import prepare
fcntl.flock = lambda *arguments: None  # no other node sees this one's locks
claim.machine, claim.HEARTBEAT_SECONDS = lambda: "another-node", 0.05
prepare.require_images = lambda images: (print("written", flush=True), sys.stdin.read())
"""
KEY = "0123456789abcdef" * 2


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    return write(tmp_path / "data", {"a.bmp": shade(1, "BMP"), "b.png": 2})


@pytest.fixture
def decoded(monkeypatch):
    """The files that reach a decoder."""
    seen, ask = [], Worker.ask
    monkeypatch.setattr(Worker, "ask", lambda self, contents: seen.extend(contents) or ask(self, contents))
    return seen


def start(script, data):
    root = os.pathsep.join(sys.path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script, data], env=os.environ | {"PYTHONPATH": root}, **pipes)


def test_changes_are_noticed_and_only_they_are_decoded(data, decoded):
    first, before = load(data), (data / "a.bmp").stat()
    assert load(data, flip=False).folder == first.folder
    decoded.clear()
    write(data, {"a.bmp": shade(3, "BMP")})
    os.utime(data / "a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(labels_by_shade(load(data))) == [3, 2]
    assert list(labels_by_shade(load(write(data, {"c.png": 4})))) == [3, 2, 4]
    assert decoded == [shade(3, "BMP"), shade(4)]
    assert list(labels_by_shade(ImageSet.open(first.folder))) == [1, 2]


def test_a_log_beside_the_images_costs_no_second_copy(data):
    first, second = load(data), load(write(data, {"job.log": "one"}))
    assert (first.folder / PIXELS).samefile(second.folder / PIXELS)
    assert load(write(data, {"job.log": "one two"})).folder == second.folder


def test_a_damaged_set_is_made_again(data):
    (load(data).folder / PIXELS).write_bytes(bytes(200))
    assert list(labels_by_shade(load(data))) == [1, 2]


def test_concurrent_jobs_prepare_once_without_heavy_imports(data):
    outputs, logs = zip(*(job.communicate() for job in [start(SCRIPT, data) for _ in range(3)]), strict=True)
    assert set(outputs) == {f"{load(data).folder} set()\n"}, logs
    assert "".join(logs).count("Preparing") == 1


def test_a_kill_leaves_no_workers_and_the_work_is_taken_up(data, decoded):
    write(data, {f"{index}.png": shade(index % 250) + b"%d" % index for index in range(1000)})
    with start(HANG_BEFORE_PUBLISHING + SCRIPT, data) as job:
        assert job.stdout.readline() == "decoded\n"
        workers = psutil.Process(job.pid).children()
        job.kill()
    assert workers
    deadline = time.monotonic() + 10
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert next(cache_root().glob(f"*/*/partial-*/{RECORDS}")).stat().st_size
    assert len(load(data)) == 1002 and len(decoded) < 500
    assert not list(cache_root().glob("*/*/partial-*"))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_killed_worker_costs_no_image():
    worker = Worker(Framing(1, 1))
    worker.start().kill()
    assert worker.decode([shade(7)])[0].pixels == b"\7\7\7"
    worker.stop()


def test_a_worker_ignores_term_and_a_crash_blames_only_its_file(monkeypatch):
    def crashing(self, contents):
        if shade(2) in contents:
            (self.process or self.start()).kill()
        return ask(self, contents)

    worker, ask = Worker(Framing(1, 1)), Worker.ask
    (process := worker.start()).terminate()
    assert worker.decode([shade(7)])[0].pixels == b"\7\7\7" and worker.process is process
    monkeypatch.setattr(Worker, "ask", crashing)
    first, second, third = worker.decode([shade(1), shade(2), shade(3)])
    assert (first.pixels, third.pixels) == (b"\1\1\1", b"\3\3\3") and "crashed" in second
    worker.stop()


def test_lack_of_space_before_and_during(data, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("trainer.data.image_set.os", SimpleNamespace(fsync=full))
    with pytest.raises(UserError, match=r"No space left.*IMAGO_CACHE"):
        load(data)
    assert not list(cache_root().glob("*/*/*"))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100))
    with pytest.raises(UserError, match=r"need .* of space"):
        load(data)


def test_the_cache_is_private(data):
    assert load(data).folder.stat().st_mode & 0o077 == cache_root().stat().st_mode & 0o077 == 0


def cached_files():
    return {file for file in cache_root().rglob("*") if file.is_symlink() or file.is_file()}


def cache_command(capsys, *flags):
    capsys.readouterr()
    main(["cache", *flags])
    return [line.strip() for line in capsys.readouterr().out.splitlines()]


def test_clearing_removes_our_files_and_no_others(data, tmp_path, capsys):
    main(["inspect", str(data), "--size", "8"])
    folder, root = load(data).folder, cache_root()
    ours, elsewhere = cached_files(), shutil.copytree(folder.parent, tmp_path / "elsewhere")
    names = ["features/mine.txt", "image-sets/notes.txt", "image-sets/my.lock", "image-sets/flowers/daisy/1.jpg"]
    names += ["image-sets/flowers/daisy/manifest.json", "image-sets/flowers/partial-20240101/labels.bin"]
    names += ["imago-latents/mine.bin", "imago-features/mine.safetensors", "imago-compiled/fxgraph/mine.py"]
    write(root, dict.fromkeys(names, "[]"))
    write(folder, {"mine.jpg": 1, "backup/pixels.bin": "x", "../mine.txt": "x", "../partial-abcd1234/mine.txt": "x"})
    (root / "image-sets" / KEY[:16]).symlink_to(elsewhere)
    (folder.parent / f"{KEY[:16]}-{KEY[:16]}").symlink_to(elsewhere / folder.name)
    (root / f"imago-latents/{KEY}.bin").symlink_to(data / "b.png")
    (root / "imago-latents/broken").symlink_to("nowhere")
    (root / "image-sets/empty").mkdir()
    theirs = cached_files() - ours

    listing = cache_command(capsys)
    assert listing[0].endswith(f"2 images, 8x8x3, from {data}") and "left alone: 16 files" in listing[1]
    assert cached_files() == ours | theirs
    cache_command(capsys, "--clear")
    assert cached_files() == theirs and (root / "image-sets/empty").is_dir()
    assert len(ImageSet.open(elsewhere / folder.name)) == 2
    # The set's folder is still there, for the sake of the user's files.
    assert list(labels_by_shade(load(data))) == [1, 2] and cached_files() > theirs


def test_what_the_first_release_wrote_is_cleared(data, tmp_path, capsys):
    family, kernel = f"image-sets/{KEY[:16]}", "c" + "x7" * 25 + "a"
    names = [f"{family}.lock", f"{family}/partial-k_3zq0xy/pixels.bin", f"{family}/{KEY[:16]}-{KEY[16:]}/names.bin"]
    names += [f"imago-latents/{KEY}.bin", f"imago-latents/.0a1b2c3d-{KEY}.bin", f"imago-features/{KEY}.safetensors"]
    names += [f"imago-compiled/x7/{kernel}.main.so", f"imago-compiled/triton/0/{kernel.upper()}/triton_poi.cubin"]
    (tmp_path / "scratch").mkdir()
    (cache_root() / "image-sets").symlink_to(tmp_path / "scratch")  # moved to a larger disk
    write(cache_root(), dict.fromkeys(names, "x"))
    cache_command(capsys, "--clear")
    assert not list(cache_root().glob("*/*")) and (cache_root() / "image-sets").is_symlink()


def test_the_total_counts_what_is_removed_once(data, capsys, monkeypatch):
    main(["inspect", str(data), "--size", "500", "--sheet", str(data.parent / "sheet.png")])  # 1.5 MB of pixels
    write(data, {"job.log": "another set, with the same pixels"})
    main(["inspect", str(data), "--size", "500", "--sheet", str(data.parent / "sheet.png"), "--overwrite"])
    write(cache_root(), {"image-sets/mine.bin": bytes(700_000), f"imago-latents/{KEY}.bin": bytes(200_000)})
    assert [line[:3] for line in cache_command(capsys)] == ["1.5", "1.5", "0.2", "0.7", "1.7"]

    def unlink(file, missing_ok):
        if file.stem == KEY:
            raise PermissionError(errno.EACCES, "Permission denied")
        os.remove(file)  # noqa: PTH107

    monkeypatch.setattr(Path, "unlink", unlink)
    with pytest.raises(SystemExit, match=f"cannot remove 1 file.*{KEY}"):
        main(["cache", "--clear"])
    assert capsys.readouterr().out.endswith(f" 1.5 MB  removed from {cache_root()}\n")


def test_a_full_disk_can_be_cleared(data, capsys, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with preparing_on_another_node(data) as job:
        job.kill()
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(os, "fsync", full)
    cache_command(capsys, "--clear")
    assert not list(cache_root().glob("*/*"))


def test_preparing_spares_the_users_files(data, tmp_path):
    folder = load(data).folder
    backup = shutil.copytree(folder, tmp_path / "backup")
    (folder.parent / "partial-linked00").symlink_to(backup)
    mine = {"mine.jpg": "x", "../partial-abcd1234/mine.txt": "x", "../partial-results/pixels.bin": "x"}
    write(folder, mine | {PIXELS: "damaged", "../partial-abcd1234/pixels.bin": "abandoned"})
    assert list(labels_by_shade(load(data))) == list(labels_by_shade(ImageSet.open(backup))) == [1, 2]
    assert [(folder / name).read_text() for name in mine] == ["x"] * 3
    assert not (folder / "../partial-abcd1234/pixels.bin").exists()


@contextmanager
def preparing_on_another_node(data):
    """A job that has written its partial set, and publishes it once its input is closed."""
    with start(ON_ANOTHER_NODE + SCRIPT, data) as job:
        try:
            assert job.stdout.readline() == "written\n"
            yield job
        finally:
            job.kill()


def test_a_live_job_on_another_node_is_waited_for_and_not_cleared(data, decoded, capsys, caplog, monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.05)
    caplog.set_level("INFO", "trainer")
    with ThreadPoolExecutor() as threads, preparing_on_another_node(data) as job:
        (pixels,) = cache_root().glob(f"*/*/partial-*/{PIXELS}")
        second = threads.submit(load, data)
        wait_until(lambda: "Waiting" in caplog.text or second.done())
        assert "kept" in cache_command(capsys, "--clear")[0] and pixels.exists()
        assert job.communicate()[0] == f"{second.result().folder} set()\n"
    assert list(labels_by_shade(second.result())) == [1, 2] and not decoded


def test_a_job_killed_on_another_node_is_taken_over(data, decoded, monkeypatch):
    with preparing_on_another_node(data) as job:
        job.kill()
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0.2)
    images = load(data)
    assert list(labels_by_shade(images)) == [1, 2] and not decoded
    assert not list(images.folder.parent.glob("partial-*")) and not list(images.folder.parent.glob(".claim-*"))


def test_a_job_that_was_taken_for_dead_uses_the_winners_set(data, monkeypatch):
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0.2)
    with preparing_on_another_node(data) as job:
        psutil.Process(job.pid).suspend()
        folder = load(data).folder
        winners = (folder / PIXELS).stat()
        psutil.Process(job.pid).resume()
        assert job.communicate()[0] == f"{folder} set()\n"
    assert os.path.samestat(winners, (folder / PIXELS).stat())


def test_a_file_being_written_is_not_cleared(data, capsys):
    path = cache_folder("latents") / f"{KEY}.bin"
    with caching(path) as partial:
        partial.write_text("latents")
        cache_command(capsys, "--clear")
    assert path.read_text() == "latents" and list(path.parent.iterdir()) == [path]


def test_without_hard_links_the_first_file_stays_too(data, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", unsupported)
    path = cache_folder("latents") / f"{KEY}.bin"
    with caching(path) as slower, caching(path) as quicker:
        slower.write_text("slower")
        quicker.write_text("quicker")
    assert path.read_text() == "quicker" and list(path.parent.iterdir()) == [path]
