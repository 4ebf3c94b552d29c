"""A loopback server that stands in for a web server, NGC and the Hugging Face hub."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c" * 40


class FileServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # by path, with or without the query
        self.requests = []  # method, path, headers
        self.sent = 0
        self.cut_after = None  # bytes of a body after which the connection breaks
        self.honours_ranges = True
        self.delay = 0
        self.stalled = None  # an Event: each file stops half way, and sets it
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def gets(self):
        return [path for method, path, _ in self.requests if method == "GET"]

    def add_repository(self, name, files):
        tree = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]
        for entry, (path, data) in zip(tree, files.items(), strict=True):
            if path.endswith((".safetensors", ".bin", ".nemo")):
                entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
            self.files[f"/{name}/resolve/{COMMIT}/{path}"] = data
        self.files[f"/api/models/{name}/revision/main"] = json.dumps({"id": name, "sha": COMMIT}).encode()
        self.files[f"/api/models/{name}/tree/{COMMIT}"] = json.dumps(tree).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.do_HEAD()[: self.server.cut_after]
        time.sleep(self.server.delay)
        self.server.sent += len(body)
        if self.server.stalled and "/api/" not in self.path:
            self.wfile.write(body[: len(body) // 2])
            self.server.stalled.set()
            self.rfile.read(1)  # until the client has gone
        else:
            self.wfile.write(body)

    def do_HEAD(self):
        server, path = self.server, unquote(self.path)
        server.requests.append((self.command, path, self.headers))
        data = server.files.get(path, server.files.get(path.partition("?")[0]))
        if data is None:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        # Like some real servers, this one ignores If-Range.
        if server.honours_ranges and (asked := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))):
            start = int(asked[1])
            return self.answer(
                206, data[start:], headers | {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
            )
        return self.answer(200, data, headers)

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass
