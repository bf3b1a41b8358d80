"""Enough of the W&B service, on loopback, for the real client to start, resume and upload a run."""

import gzip
import json
import struct
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from wandb.proto.wandb_internal_pb2 import Record

API_KEY = "5ec7e7" + "0" * 34


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": API_KEY}
        self.history, self.summary, self.uploads, self.config = defaultdict(list), {}, [], {}
        self.is_failing = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, query, variables):
        project = {"name": "imago", "entity": {"name": "team"}}
        if "upsertBucket" in query:
            self.config |= json.loads(variables.get("config") or "{}")
            bucket = {"id": "1", "name": variables.get("name"), "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "historyTail" in query:
            rows = self.history.get(variables["name"])
            bucket = rows and {
                "id": "1",
                "name": variables["name"],
                "summaryMetrics": json.dumps(self.summary),
                "historyLineCount": len(rows),
                "historyTail": json.dumps([json.dumps(rows[-1])]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"id": "1", "bucket": bucket or None}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user"}, "serverInfo": {"features": []}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.path.endswith(("graphql", "file_stream")):
            return self.reply({})  # the client's telemetry
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.server.is_failing:
            return self.reply({}, 503)
        if self.path.endswith("file_stream"):
            files = request.get("files", {})
            lines = files.get("wandb-history.jsonl", {}).get("content", [])
            self.server.history[self.path.split("/")[-2]] += map(json.loads, lines)
            for line in files.get("wandb-summary.json", {}).get("content", []):
                self.server.summary = json.loads(line)
            return self.reply({})
        return self.reply({"data": self.server.answer(request["query"], request.get("variables") or {})})

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.uploads.append(self.path.removeprefix("/upload/"))
        self.reply({})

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
