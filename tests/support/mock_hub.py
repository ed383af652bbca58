"""As much of the Hugging Face Hub as it takes to fetch a model, on localhost."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME, DATASET = "owner/name", "owner/data"
_FILE = re.compile(f"/{NAME}/resolve/([^/]+)/(.+)")
_API = re.compile(f"/api/models/{NAME}(?:/(revision|tree)/([^/]+).*)?")


def _answer(revisions, path):
    """A request's status, headers and body."""
    file, api = _FILE.fullmatch(path), _API.fullmatch(path)
    if not file and not api:
        return 404, {"X-Error-Code": "RepoNotFound"}, b""
    commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in revisions}
    folders = {commits[name]: folder for name, folder in revisions.items()}
    revision = unquote(file[1] if file else api[2] or "main")
    if (commit := commits.get(revision, revision)) not in folders:
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""
    names = sorted(path.name for path in folders[commit].iterdir())
    headers = {"X-Repo-Commit": commit}
    if api and api[1] == "tree":
        listing = [{"type": "file", "path": name, "size": 1, "oid": commit} for name in names]
        is_root = path.rstrip("/").endswith(api[2])
        return 200, headers, json.dumps(listing if is_root else []).encode()
    if api:
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in names]}
        return 200, headers, json.dumps(info).encode()
    if file[2] not in names:
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
    body = (folders[commit] / file[2]).read_bytes()
    return 200, headers | {"ETag": hashlib.sha1(body).hexdigest()}, body


@contextlib.contextmanager
def serving(revisions, cache, dataset=None):
    """Gives a client's environment. revisions: the folder of each revision of `NAME`.

    dataset: the same for `DATASET`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, served = urlsplit(self.path).path, revisions
            if dataset and f"/datasets/{DATASET}" in path:
                path, served = (
                    path.replace(f"/api/datasets/{DATASET}", f"/api/models/{NAME}"),
                    dataset,
                )
                path = path.replace(f"/datasets/{DATASET}", f"/{NAME}")
            status, headers, body = _answer(served, path)
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        others = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        try:
            yield others | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(cache),
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_HUB_DISABLE_XET": "1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()
