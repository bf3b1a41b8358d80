"""The real Hub client and `datasets`, against a Hub on the loopback address."""

import hashlib
import io
import json
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import huggingface_hub
import numpy as np
import pytest

import trainer
from tests.data.files import labels_by_shade, load
from tests.data.test_shards import table
from tests.support.autoencoders import write_autoencoder
from tests.support.runs import assert_same_end, imago, rewind, train
from trainer.data.sources import hub
from trainer.errors import UserError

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
        files, path = self.server.commits[self.commit], self.path.partition("?")[0]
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
        elif (name := path.rpartition("/")[2]) in files:
            self.reply(files[name])
        else:
            self.reply({}, 404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def aim_at(monkeypatch, tmp_path):
    """Both libraries read their settings on import, so the environment comes too late."""

    def aim(port):
        endpoint, constants = f"http://127.0.0.1:{port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)

    for module, name, value in [
        (huggingface_hub.constants, "HF_HUB_OFFLINE", False),
        (huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        (huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
        (datasets.config, "HF_HUB_OFFLINE", False),
        (datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets"),
        (datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads"),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # these two would call other hosts
        (datasets.config, "USE_PARQUET_EXPORT", False),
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
        server.commits = {COMMIT: data_files([1, 2])}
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
    for caches in ([], ["cache", "hub", "datasets"]):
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
