"""Enough of the W&B service, on loopback, for the real client to start, resume, read, sync and sweep runs.

The answers follow the client's queries and what its source does with them.
"""

import gzip
import json
import re
import struct
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from ruamel.yaml import YAML
from wandb.proto.wandb_internal_pb2 import Record

API_KEY = "5ec7e7" + "0" * 34
ENTITY = "team"
ARTIFACT = (
    {"id": "1", "state": "COMMITTED", "digest": "1", "createdAt": "2020-01-01T00:00:00", "ttlIsInherited": False}
    | {"artifactSequence": {"name": "model", "project": None}, "artifactType": {"name": "model"}, "tags": []}
    | dict.fromkeys(["versionIndex", "ttlDurationSeconds", "size", "fileCount"], 0)
    | dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"])
)


@dataclass
class Run:
    fields: dict = field(default_factory=dict)
    """The variables of its upsertBucket requests. As on the service, a config replaces the one before it."""
    streams: dict = field(default_factory=lambda: defaultdict(dict))
    """The lines of each streamed file, by offset: one that is sent to a used offset replaces what was there."""
    files: dict = field(default_factory=dict)

    def lines(self, name):
        return [line for _, line in sorted(self.streams[name].items())]

    @property
    def history(self):
        """The service keeps one row for each of the client's own step numbers."""
        rows = {row["_step"]: row for row in map(json.loads, self.lines("wandb-history.jsonl"))}
        return [row for _, row in sorted(rows.items())]

    @property
    def summary(self):
        return json.loads((self.lines("wandb-summary.json") or ["{}"])[-1])

    @property
    def config(self):
        return {name: entry["value"] for name, entry in json.loads(self.fields.get("config", "{}")).items()}

    def described(self):
        history, internal = self.lines("wandb-history.jsonl"), self.config.get("_wandb", {})
        return {
            "id": "1",
            "name": self.fields["name"],
            "displayName": self.fields.get("displayName"),
            "state": "finished",
            "config": self.fields.get("config", "{}"),
            "wandbConfig": json.dumps({"t": internal["t"]} if "t" in internal else {}),
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "historyKeys": {"lastStep": max((row["_step"] for row in self.history), default=-1)},
            "eventsLineCount": len(self.lines("wandb-events.jsonl")),
            "eventsTail": json.dumps(self.lines("wandb-events.jsonl")[-1:]),
            "logLineCount": 0,
        }


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": API_KEY}
        self.runs = defaultdict(Run)  # by entity/project/id
        self.received = []  # every request, with its path and headers
        self.failures = {}  # the status for requests whose path holds the key
        self.artifact_files, self.sweep, self.trials = [], None, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, query, given):
        operation = re.search(r"(?:query|mutation) (\w+)", query)[1]
        entity = given.get("entity") or given.get("entityName") or ENTITY
        name = given.get("project") or given.get("projectName") or "uncategorized"
        project = {"id": "1", "name": name, "entity": {"id": "1", "name": entity}}
        path = f"{entity}/{name}/{given.get('name') or given.get('run') or given.get('runName')}"
        run = self.runs.get(path)
        if "upsertBucket" in query:  # the client streams history from the line count in this answer
            self.runs[path].fields |= {key: value for key, value in given.items() if value is not None}
            return {"upsertBucket": {"bucket": self.runs[path].described() | {"project": project}, "inserted": not run}}
        match operation:
            case "RunResumeStatus":
                return {"model": project | {"bucket": run and run.described()}}
            case "Run" | "RunHistoryKeys":
                return {"project": {"run": run and run.described()}}
            case "RunParquetHistory":  # rows stay "live" until the service has exported them
                live = [{key: row[key] for key in given["liveKeys"] if key in row} for row in run.history]
                return {"project": {"run": {"parquetHistory": {"parquetUrls": [], "liveData": live}}}}
            case "HistoryPage":
                rows = [row for row in run.history if given["minStep"] <= row["_step"] < given["maxStep"]]
                return {"project": {"run": {"history": [json.dumps(row) for row in rows[: given["pageSize"]]]}}}
            case "RunFiles":
                edges = [{"node": {"name": file, "sizeBytes": len(body)}} for file, body in run.files.items()]
                return {"project": {"run": {"fileCount": len(edges), "files": {"edges": edges}}}}
            case "CreateRunFiles":
                files = [{"name": file, "uploadUrl": f"{self.url}/upload/{path}/{file}"} for file in given["files"]]
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        viewer = {"id": "1", "entity": ENTITY, "username": "user", "name": "user", "teams": {"edges": []}}
        return (
            self.answer_on_artifacts(operation, given)
            or self.answer_on_sweeps(operation, given, project)
            or {"viewer": viewer, "serverInfo": {"features": []}}
        )

    def answer_on_artifacts(self, operation, given):
        upload = {"uploadUrl": f"{self.url}/artifact", "uploadHeaders": []}
        match operation:
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact":
                return {"createArtifact": {"artifact": {"id": "1", "state": "PENDING", "artifactSequence": {}}}}
            case "CreateArtifactManifest":
                return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": upload}}}
            case "CreateArtifactFiles":
                names = [file["name"] for file in given["input"]["artifactFiles"]]
                self.artifact_files += names
                edges = [{"node": upload | {"artifact": {"id": "1"}}} for _ in names]
                return {"createArtifactFiles": {"files": {"edges": edges}}}
            case "ArtifactByID":
                return {"artifact": ARTIFACT}
            case "CommitArtifact":
                return {"commitArtifact": {"artifact": {"id": "1", "digest": "1"}}}

    def answer_on_sweeps(self, operation, given, project):
        match operation:
            case "UpsertSweep":
                self.sweep = given["config"]
                return {"upsertSweep": {"sweep": {"name": "sweep1", "project": project}}}
            case "SweepWithRuns":
                return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "1"}}}
            case "Heartbeat":
                commands = [] if json.loads(given["runState"]) else [self.next_trial()]
                return {"agentHeartbeat": {"commands": json.dumps(commands)}}

    def next_trial(self):
        """Trial N takes the Nth of each parameter's values."""
        sweep, index = YAML(typ="safe").load(self.sweep), len(self.trials)
        values = {name: each.get("values") or [each["value"]] for name, each in sweep["parameters"].items()}
        self.trials.append(f"trial{index}")
        arguments = {name: {"value": each[index % len(each)]} for name, each in values.items()}
        return {"type": "run", "run_id": self.trials[-1], "program": sweep.get("program", ""), "args": arguments}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        path, server = unquote(self.path), self.server
        server.received.append(f"{path}\n{self.headers}".encode() + body)
        if codes := [code for part, code in server.failures.items() if part in path]:
            return self.reply({}, codes[0])
        if path.endswith("/graphql"):
            request = json.loads(body)
            return self.reply({"data": server.answer(request["query"], request.get("variables") or {})})
        if match := re.fullmatch("/files/(.*)/file_stream", path):
            for name, chunk in json.loads(body).get("files", {}).items():
                server.runs[match[1]].streams[name].update(enumerate(chunk["content"], chunk["offset"]))
        elif match := re.fullmatch("/upload/([^/]*/[^/]*/[^/]*)/(.*)", path):
            server.runs[match[1]].files[match[2]] = body
        return self.reply({})

    do_PUT = do_POST

    def reply(self, content, code=200):
        body = json.dumps(content).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def read_records(path):
    """A .wandb file is a 7-byte header, then protobufs in LevelDB's log format: 32 KiB blocks of fragments."""
    data, position, message = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        message += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(message)
            message = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
