"""A stand-in for the Hugging Face hub on the loopback address, for the real client to talk to."""

import hashlib
import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support import mac

COMMIT_LENGTH = 40
# The groups are the repository, the action, the revision and the file.
ROUTE = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"


def files_of(folder, prefix=""):
    """Return the content of each file in the folder by name, as `Hub.publish` takes it."""
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


class Hub(ThreadingHTTPServer):
    """A hub that serves what a test publishes. `home` is the `HF_HOME` of the commands that it runs."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home = home
        self.repositories = {}  # name -> revision -> (commit, {file: content})
        self.gated = set()  # repositories whose files can be listed but not downloaded
        self.cut_short = set()  # files, as "owner/name/file", of which only half is sent
        self.listed_size = None  # If set, the listing gives this as the size of every file.
        self.requests = []  # the path of every request
        self.downloads = []  # every file that was asked for, as "owner/name/file"
        self.may_send_weights = threading.Event()  # Clear it to stall the download of safetensors files.
        self.may_send_weights.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, name, files, *revisions):
        """Serve the files under each revision, or under "main" if none is given, and under a commit hash."""
        given_commits = [revision for revision in revisions if len(revision) == COMMIT_LENGTH]
        commit = given_commits[0] if given_commits else _sha1(b"".join(files.values()))
        if not revisions:
            revisions = ("main",)
        repository = self.repositories.setdefault(name, {})
        for revision in (*revisions, commit):
            repository[revision] = (commit, files)

    def environment(self, **variables):
        """Return the environment for a process that uses only this hub and its cache."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        return {
            **inherited,
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            **variables,
        }

    def run(self, *arguments, stdin="", chip=None, **variables):
        """Run `mlx-spec` with these arguments in a new process that uses this hub."""
        command = [*mac.command(chip), *arguments]
        environment = self.environment(**variables)
        return subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True, timeout=300)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        match = re.fullmatch(ROUTE, path)
        if match is None or match[1] not in hub.repositories:
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        name, action, revision, file = match.groups()
        if revision is None:
            revision = "main"
        if revision not in hub.repositories[name]:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.repositories[name][revision]
        if action == "resolve":
            return self._send_file(name, commit, files, file)
        if action == "tree":
            return self._send_tree(files)
        return self._send_model_info(name, commit, files)

    def _send_tree(self, files):
        listing = [
            {"type": "file", "path": file, "size": len(content), "oid": _sha1(content)}
            for file, content in files.items()
        ]
        self._send(200, json.dumps(listing).encode(), {})

    def _send_model_info(self, name, commit, files):
        hub = self.server
        siblings = [{"rfilename": file, "size": hub.listed_size or len(content)} for file, content in files.items()]
        self._send(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode(), {})

    def _send_file(self, name, commit, files, file):
        hub = self.server
        if name in hub.gated:
            return self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self._send(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = files[file]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_sha1(body)}"'}
        if self.command == "GET":
            hub.downloads.append(f"{name}/{file}")
            if file.endswith(".safetensors"):
                hub.may_send_weights.wait(timeout=60)
            if f"{name}/{file}" in hub.cut_short:
                return self._send(200, body, headers, bytes_to_send=len(body) // 2)
        return self._send(200, body, headers)

    def _send(self, status, body, headers, bytes_to_send=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:bytes_to_send])


def _sha1(content):
    return hashlib.sha1(content).hexdigest()
