"""A server on loopback that answers as the Hub does for a data set with folders, and fails when it is told to."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(r"(?:/api)?/datasets/[^/]+/([^/]+)(?:/([\w-]+)(?:/([^/]+)/?(.*))?)?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.api_calls = self.sent = 0
        self.faults = {}  # for a part of a path, the statuses of its next answers. 0 breaks off half way.
        self.fault_headers = {}

    def upload(self, files, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        posted = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        hub.api_calls += path.startswith("/api/")
        due = (left for part, left in hub.faults.items() if left and part in path and self.command == "GET")
        self.fault = next(due, [None]).pop(0)
        if self.fault or not (route := ROUTE.fullmatch(path)):
            return self.answer(self.fault or 404, {}, hub.fault_headers if self.fault else {})
        name, kind, revision, inside = (unquote(part or "") for part in route.groups())
        commit = hub.branches.get(revision or "main", revision)
        if name == "absent":
            return self.answer(404, {}, {"X-Error-Code": "RepoNotFound"})
        if kind == "auth-check":
            return self.answer(403, {}, {"X-Error-Code": "GatedRepo"})
        if commit not in hub.commits:
            return self.answer(404, {}, {"X-Error-Code": "RevisionNotFound"})
        if kind in ("", "revision"):
            return self.answer(200, {"id": f"owner/{name}", "sha": commit, "gated": name == "gated"})
        files = hub.commits[commit]
        entries = {file.rpartition("/")[0]: {"type": "directory"} for file in files if "/" in file}
        entries |= {file: {"type": "file", "size": len(content)} for file, content in files.items()}
        entries = [entry | {"path": file, "oid": commit} for file, entry in entries.items()]
        if kind == "paths-info":
            return self.answer(200, [entry for entry in entries if f"paths={entry['path']}" in posted.split("&")])
        is_all = "recursive=true" in self.path.lower() and not inside
        below = [entry for entry in entries if is_all or entry["path"].rpartition("/")[0] == inside]
        if kind == "tree" and below:
            return self.answer(200, below)
        if kind == "resolve" and inside in files:
            return self.send_file(files[inside], commit)
        return self.answer(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_HEAD = do_POST = do_GET

    def send_file(self, content, commit):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), int(wanted[2] or len(content))) if wanted else (0, len(content))
        body = content[start : end + 1]
        self.server.sent += len(body) * (self.command == "GET")
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": commit}
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        self.answer(206 if wanted else 200, body, headers)

    def answer(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2 if self.fault == 0 else None])

    def log_message(self, *_):
        pass
