"""A model hub on loopback, with as much of Hugging Face's API as downloading needs."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from harness.servers import free_port

_API = re.compile(
    r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<verb>revision|tree)/(?P<revision>[^/]+))?.*"
)
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class Hub:
    def __init__(self, cache):
        self.requests = []
        self._commits = {}
        self._heads = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", free_port()), _Handler)
        self._server.hub = self
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def push(self, repo, folder):
        commit = hashlib.sha1(f"{repo} {len(self._commits)}".encode()).hexdigest()
        self._commits[commit] = {file.name: file.read_bytes() for file in folder.iterdir()}
        self._heads[repo] = commit
        return commit

    def answer(self, path):
        """The status, headers and body."""
        self.requests.append(path)
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or match["repo"] not in self._heads:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revision = match["revision"] or "main"
        commit = self._heads[match["repo"]] if revision == "main" else revision
        files = self._commits[commit]
        if match.re is _API:
            return 200, {}, json.dumps(_describe(match, commit, files)).encode()
        if (content := files.get(match["name"])) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": _blob(content)}, content


def _blob(content):
    return hashlib.sha1(content).hexdigest()


def _describe(match, commit, files):
    if match["verb"] == "tree":
        return [
            {"type": "file", "path": name, "size": len(content), "oid": _blob(content)}
            for name, content in files.items()
        ]
    return {"id": match["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers, body = self.server.hub.answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass
