"""The real Hub client, against a Hub on the loopback address."""

import hashlib
import io
import json
import random
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import numpy as np
import pytest

import trainer
from tests.data.files import as_bytes, labels_by_shade, load, tarred, write, zipped
from tests.data.test_shards import table
from tests.support.autoencoders import write_autoencoder
from tests.support.runs import assert_same_end, imago, rewind, train
from trainer.data.sources import hub
from trainer.errors import UserError

pytestmark = pytest.mark.usefixtures("decoding_in_process")
COMMIT, LATER = "1" * 40, "2" * 40
README = b"""---
configs:
- config_name: pets
  data_files:
  - {split: train, path: a.parquet}
  - {split: test, path: b.parquet}
- config_name: wild
  data_files: b.parquet
---
"""


class Hub(BaseHTTPRequestHandler):
    @property
    def commit(self):
        """The one that is asked for, or else the newest."""
        return next((commit for commit in self.server.commits if commit in self.path), max(self.server.commits))

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers |= {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}
        headers["X-Repo-Commit"] = self.commit
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def do_GET(self):
        files, path = self.server.commits[self.commit], unquote(self.path.partition("?")[0])
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        listing = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
        if "someone/animals" not in path:
            self.reply({}, 404, **{"X-Error-Code": "RepoNotFound"})
        elif "/revision/typo" in path or (COMMIT in path and self.commit != COMMIT):
            self.reply({}, 404, **{"X-Error-Code": "RevisionNotFound"})
        elif "/paths-info/" in path:
            self.reply([entry for entry in listing if entry["path"] in asked])
        elif path.endswith(f"/tree/{self.commit}"):
            self.reply(listing)
        elif path.startswith("/api/") and "/tree/" not in path:
            self.reply(
                {"id": "someone/animals", "sha": self.commit, "siblings": [{"rfilename": name} for name in files]}
            )
        elif (name := path.partition("/resolve/")[2].partition("/")[2]) in files:
            self.server.downloaded.add(name)
            self.reply(files[name])
        else:
            self.reply({}, 404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def aim_at(monkeypatch, tmp_path):
    """The client reads its settings on import, so the environment comes too late."""

    def aim(port):
        endpoint, constants = f"http://127.0.0.1:{port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)

    for module, name, value in [
        (huggingface_hub.constants, "HF_HUB_OFFLINE", False),
        (huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        (huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    return aim


def data_files(shades):
    files = {"README.md": README}
    for name, rows in {"a.parquet": table(shades, [0, 1]), "b.parquet": table([3], [1])}.items():
        rows.to_parquet(stream := io.BytesIO())
        files[name] = stream.getvalue()
    return files


def model_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def server(aim_at):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.downloaded = {COMMIT: data_files([1, 2])}, set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        aim_at(server.server_port)
        yield server
        server.shutdown()


def test_configurations_splits_and_offline_reuse(server, monkeypatch):
    with pytest.raises(UserError, match=r"--dataset\.name.*pets.*wild"):
        load("someone/animals")
    assert labels_by_shade(load("someone/animals", name="pets")) == {1: "dog", 2: "cat"}
    assert labels_by_shade(load("hf://datasets/someone/animals", name="pets", split="test")) == {3: "cat"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert labels_by_shade(load("someone/animals", name="pets")) == {1: "dog", 2: "cat"}
    with pytest.raises(UserError, match="cannot be reached"):
        load("someone/animals", name="wild")


def read_from_hub(server, files, **options):
    commit = hashlib.sha1(repr(files).encode()).hexdigest()
    server.commits = {commit: {name: as_bytes(content) for name, content in files.items()}}
    return load("someone/animals", **options)


def random_source(seed):
    """The files of a data set in one of the usual layouts, and the class of each shade that it trains on."""
    chance, labelling = random.Random(seed), ("folders", "table", "sidecars", "none")[seed % 4]
    top, splits = chance.choice(["", "set/"]), chance.choice([[""], ["train/", "test/"], ["seg_train/", "seg_val/"]])
    classes = ["Käfer", *chance.sample(["a b", "owl", "7", "bus"], 2)]
    files, expected, rows = {"README.md": "# Pets", f"{top}.DS_Store": "x"}, {}, ["file_name,label"]
    for level in range(9):
        label, split = classes[level % 3], splits[-1 if level > 6 else 0]
        stem = chance.choice(["train_station", "test", "steam train", "é", "val.2"]) + f"-{level}"
        name = split + (f"{label}/{stem}" if labelling == "folders" else stem)
        files[top + name + (suffix := chance.choice([".png", ".JPG"]))] = level
        rows.append(f"{name}{suffix},{label}")
        if labelling == "sidecars":
            files[f"{top}{name}.cls"] = label
        if split == splits[0]:
            expected[level] = None if labelling == "none" else label
    if labelling == "table":
        files[f"{top}metadata.csv"] = "\n".join(rows)
    return dict(chance.sample(list(files.items()), len(files))), expected


@pytest.mark.parametrize("seed", range(8))
def test_a_folder_its_zip_its_tar_and_its_repository_give_the_same(server, tmp_path, seed):
    files, expected = random_source(seed)
    archives = {"a.zip": zipped(files), "a.tar.gz": tarred(files, "w:gz")}
    folder = load(write(tmp_path / "folder", files))
    assert labels_by_shade(folder) == expected
    name = list(archives)[seed // 4]
    others = [load(write(tmp_path, archives) / each) for each in archives]
    for other in *others, read_from_hub(server, files), read_from_hub(server, {name: archives[name]}):
        assert other.classes == folder.classes
        for field in ("pixels", "labels", "ids"):
            assert np.array_equal(getattr(other, field), getattr(folder, field))


@pytest.mark.parametrize(
    "files",
    [
        {"train/a.png": 1, "test/a.png": 2},
        {"train.zip": zipped({"a.png": 1}), "test.zip": zipped({"a.png": 2})},
        {"data/train-0000.tar": tarred({"a.png": 1}), "data/validation-0000.tar": tarred({"a.png": 2})},
    ],
    ids=["files", "zips", "shards"],
)
def test_only_the_split_that_is_used_is_downloaded(server, files):
    assert labels_by_shade(read_from_hub(server, files)) == {1: None}
    assert server.downloaded == {next(iter(files))}


def test_a_card_says_which_files_are_downloaded(server):
    load("someone/animals", name="pets")
    assert server.downloaded == {"README.md", "a.parquet"}


def test_a_webdataset_keeps_the_images_and_labels_that_its_first_samples_lack(server):
    samples = {f"{level}.jpg": level for level in range(6)} | {"6.png": 6, "6.cls": "owl"}
    images = read_from_hub(server, {"shard-000.tar": tarred(samples)})
    assert labels_by_shade(images) == dict.fromkeys(range(6)) | {6: "owl"}


def test_a_test_split_can_be_held_out(server, tmp_path, capsys):
    server.commits = {COMMIT: data_files([100, 200])}
    whole = train("someone/animals", tmp_path / "whole", "--dataset.name", "pets", "--held-out", "split:test")
    assert "2 images at 8 px, 1 held out" in capsys.readouterr().err
    imago("train", "--out", run := rewind(shutil.copytree(whole, tmp_path / "run"), 8))
    assert_same_end(run, whole)


def pins_of(run, out):
    imago("export", run, "--out", out)
    return json.loads((out / "config.json").read_text())["pins"]


def test_a_run_keeps_to_its_commit_of_a_data_set(server, tmp_path):
    whole = train("someone/animals", tmp_path / "whole", "--dataset.name", "pets")
    run = shutil.copytree(whole, tmp_path / "run")
    server.commits[LATER] = data_files([100, 200])
    for caches in ([], ["cache", "hub"]):
        for name in caches:
            shutil.rmtree(tmp_path / name)
        imago("train", "--out", rewind(run, 8))
        assert_same_end(run, whole)
    imago("evaluate", run, "--copies-only")
    assert pins_of(run, tmp_path / "model")["data"]["commit"] == COMMIT
    assert f"commit {COMMIT}" in (tmp_path / "model/README.md").read_text()


def test_a_model_keeps_to_its_commit_of_an_autoencoder(server, shapes, tmp_path, monkeypatch):
    server.commits = {COMMIT: model_files(write_autoencoder(tmp_path / "first"))}
    whole = train(shapes, tmp_path / "whole", network="--model.autoencoder someone/animals --model.widths 8")
    expected = trainer.load(whole).pixels(range(2), 0)
    server.commits[LATER] = model_files(write_autoencoder(tmp_path / "second", seed=1))
    shutil.rmtree(tmp_path / "hub")
    imago("train", "--out", run := rewind(shutil.copytree(whole, tmp_path / "run"), 8))
    assert_same_end(run, whole)
    assert pins_of(run, tmp_path / "model")["autoencoder"]["commit"] == COMMIT
    assert np.array_equal(trainer.load(tmp_path / "model").pixels(range(2), 0), expected)
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert np.array_equal(trainer.load(run).pixels(range(2), 0), expected)
    del server.commits[COMMIT]
    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(UserError, match=f"someone/animals is not the one .* commit {COMMIT}"):
        trainer.load(tmp_path / "model")


def test_a_fine_tune_records_the_commit_that_it_began_from(server, shapes, trained, tmp_path):
    imago("export", trained, "--out", tmp_path / "source")
    server.commits = {COMMIT: model_files(tmp_path / "source")}
    run = train(shapes, tmp_path / "run", "--steps", 1, network="--init someone/animals")
    server.commits[LATER] = {}
    train(shapes, run, "--steps", 2, network="--init someone/animals")
    assert pins_of(run, tmp_path / "model")["init"]["commit"] == COMMIT


def test_wrong_names(server):
    with pytest.raises(UserError, match="no such folder exists, and the Hub has no such data set"):
        load("someone/else")
    with pytest.raises(UserError, match="no revision 'typo'"):
        load("someone/animals", revision="typo")


def test_a_silent_hub_is_given_up_on(aim_at, monkeypatch):
    monkeypatch.setattr(hub, "PATIENCE_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        aim_at(silent.getsockname()[1])
        started = time.monotonic()
        with pytest.raises(UserError, match="no such folder exists, and the Hub cannot be reached"):
            load("someone/animals")
        assert time.monotonic() - started < 5
