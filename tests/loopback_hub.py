"""A fake Hugging Face Hub server on the loopback interface, for the real `huggingface_hub` client.

It keeps model and dataset repositories in memory, with branches, private repositories and LFS.
Run `python -m tests.loopback_hub` and export the variables that it prints to use it manually.
"""

import argparse
import base64
import hashlib
import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_loopback"
USER = "tester"
LFS_SUFFIXES = (".safetensors", ".parquet", ".onnx", ".gz")


class HubErrorResponse(Exception):
    """An error response, with its HTTP status and `X-Error-Code` header."""

    def __init__(self, status, code):
        self.status, self.code = status, code


@dataclass
class MockRepository:
    private: bool
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)

    def __post_init__(self):
        self.create_commit({".gitattributes": b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"})

    def create_commit(self, files, branch="main"):
        digest = hashlib.sha1(str(len(self.commits)).encode())
        for path, content in files.items():
            digest.update(path.encode() + content)
        self.branches[branch] = digest.hexdigest()
        self.commits[digest.hexdigest()] = dict(files)
        return digest.hexdigest()

    def resolve_revision(self, revision):
        sha = self.branches.get(revision, revision)
        if sha not in self.commits:
            raise HubErrorResponse(404, "RevisionNotFound")
        return sha

    def get_files(self, revision="main"):
        return self.commits[self.resolve_revision(revision)]


class LoopbackHub(ThreadingHTTPServer):
    """The fake Hub. `repositories` is keyed by "owner/name", or "datasets/owner/name" for a dataset."""

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), HubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.repositories: dict[str, MockRepository] = {}
        self.lfs: dict[str, bytes] = {}
        self.requests: list[str] = []
        self.injected_errors: dict[str, HubErrorResponse] = {}
        """Errors to return instead of a route's response, by route name."""

    def start(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    @property
    def environment(self):
        """The environment variables to set before `huggingface_hub` is imported."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def add_files(self, repo_id, files: Mapping[str, bytes], repo_type="model", private=False):
        """Commit files without the client, creating the repository if necessary. Returns the commit."""
        repository = self.repositories.setdefault(
            _get_repository_key(repo_type, repo_id), MockRepository(private)
        )
        return repository.create_commit({**repository.get_files(), **files})


def _get_repository_key(repo_type, repo_id):
    return f"datasets/{repo_id}" if repo_type == "dataset" else repo_id


def _describe_file(path, content):
    entry = {"type": "file", "path": path, "size": len(content)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    if path.endswith(LFS_SUFFIXES):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry


def _list_tree_entries(files):
    directories = {str(parent) for path in files for parent in PurePosixPath(path).parents} - {"."}
    return [
        {"type": "directory", "path": directory, "oid": "0" * 40} for directory in sorted(directories)
    ] + [_describe_file(path, content) for path, content in files.items()]


API_PATTERN = r"/api/(?P<repo_type>model|dataset)s/(?P<repo>[^/]+/[^/]+)"
REPOSITORY_PATTERN = r"/(?:(?P<repo_type>dataset)s/)?(?P<repo>[^/]+/[^/]+)"
REVISION_PATTERN = r"(?P<revision>[^/]+)"
ROUTES = [
    ("POST", r"/api/repos/create", "create"),
    ("POST", r"/api/validate-yaml", "validate"),
    ("GET", rf"{API_PATTERN}(?:/revision/{REVISION_PATTERN})?", "info"),
    ("GET", rf"{API_PATTERN}/tree/{REVISION_PATTERN}(?:/(?P<directory>.*))?", "tree"),
    ("POST", rf"{API_PATTERN}/paths-info/{REVISION_PATTERN}", "paths_info"),
    ("POST", rf"{API_PATTERN}/branch/{REVISION_PATTERN}", "branch"),
    ("POST", rf"{API_PATTERN}/preupload/{REVISION_PATTERN}", "preupload"),
    ("POST", rf"{API_PATTERN}/commit/{REVISION_PATTERN}", "commit"),
    ("POST", rf"{REPOSITORY_PATTERN}\.git/info/lfs/objects/batch", "lfs_batch"),
    ("PUT", r"/lfs/(?P<oid>\w+)", "lfs_upload"),
    ("GET", rf"{REPOSITORY_PATTERN}/resolve/{REVISION_PATTERN}/(?P<path>.+)", "resolve"),
]
WRITE_ROUTES = {"create", "branch", "preupload", "commit", "lfs_batch"}


class HubRequestHandler(BaseHTTPRequestHandler):
    """Dispatches each route to `handle_<route name>`, which returns JSON or (status, headers, body)."""

    server: LoopbackHub

    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        try:
            response = self.dispatch_request()
        except HubErrorResponse as error:
            response = error.status, {"X-Error-Code": error.code}, {"error": error.code}
        status, headers, body = response if isinstance(response, tuple) else (200, {}, response)
        if not isinstance(body, bytes):
            headers, body = {**headers, "Content-Type": "application/json"}, json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = handle_request

    def log_message(self, *args):
        pass

    def dispatch_request(self):
        if not self.path.startswith("/"):  # A proxy request for another host.
            raise HubErrorResponse(403, "OtherHost")
        is_authenticated = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        for method, pattern, route_name in ROUTES:
            match = re.fullmatch(pattern, urlsplit(self.path).path)
            if not match or method != self.command.replace("HEAD", "GET"):
                continue
            if route_name in self.server.injected_errors:
                raise self.server.injected_errors[route_name]
            if route_name in WRITE_ROUTES and not is_authenticated:
                raise HubErrorResponse(401, "Unauthorized")
            route_arguments = {name: unquote(value) for name, value in match.groupdict().items() if value}
            if "repo" in route_arguments:
                self.repo_id = route_arguments.pop("repo")
                self.key = _get_repository_key(route_arguments.pop("repo_type", None), self.repo_id)
                self.repository = self.server.repositories.get(self.key)
                if self.repository is None or (self.repository.private and not is_authenticated):
                    raise HubErrorResponse(404, "RepoNotFound")
            return getattr(self, f"handle_{route_name}")(**route_arguments)
        raise HubErrorResponse(404, "NoSuchRoute")

    def handle_create(self):
        request = json.loads(self.body)
        key = _get_repository_key(request.get("type"), f"{request['organization'] or USER}/{request['name']}")
        response = {"url": f"{self.server.url}/{key}"}
        if key in self.server.repositories:
            return 409, {}, response
        private = request.get("private", False) or request.get("visibility") == "private"
        self.server.repositories[key] = MockRepository(private)
        return response

    def handle_validate(self):
        if re.search(r"^license: .* ", json.loads(self.body)["content"], re.MULTILINE):
            return 400, {}, {"errors": [{"message": '"license" must be one of the known identifiers'}]}
        return {}

    def handle_info(self, revision="main"):
        return {
            "id": self.repo_id,
            "sha": self.repository.resolve_revision(revision),
            "private": self.repository.private,
            "siblings": [{"rfilename": path} for path in self.repository.get_files(revision)],
        }

    def handle_tree(self, revision, directory=""):
        prefix = f"{directory}/" if directory else ""
        entries = [
            entry
            for entry in _list_tree_entries(self.repository.get_files(revision))
            if entry["path"].startswith(prefix)
        ]
        if not entries:
            raise HubErrorResponse(404, "EntryNotFound")
        recursive = "recursive=true" in self.path.lower()
        return [entry for entry in entries if recursive or "/" not in entry["path"].removeprefix(prefix)]

    def handle_paths_info(self, revision):
        paths = parse_qs(self.body.decode()).get("paths", [])
        return [
            entry
            for entry in _list_tree_entries(self.repository.get_files(revision))
            if entry["path"] in paths
        ]

    def handle_branch(self, revision):
        if revision in self.repository.branches:
            raise HubErrorResponse(409, "BranchExists")
        self.repository.branches[revision] = self.repository.resolve_revision("main")
        return {}

    def handle_preupload(self, revision):
        self.repository.resolve_revision(revision)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(LFS_SUFFIXES) else "regular" for path in paths}
        return {
            "files": [
                {"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()
            ]
        }

    def handle_lfs_batch(self):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.lfs:
                item["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{item['oid']}"}}
        return {"objects": objects}

    def handle_lfs_upload(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise HubErrorResponse(400, "WrongChecksum")
        self.server.lfs[oid] = self.body
        return {}

    def handle_commit(self, revision):
        files = dict(self.repository.get_files(revision))
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit") not in (
                None,
                self.repository.resolve_revision(revision),
            ):
                raise HubErrorResponse(412, "BranchMoved")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.lfs[value["oid"]]
            elif key == "deletedFile" and files.pop(value["path"], None) is None:
                raise HubErrorResponse(404, "EntryNotFound")
        sha = self.repository.create_commit(files, revision)
        return {"commitUrl": f"{self.server.url}/{self.key}/commit/{sha}", "commitOid": sha}

    def handle_resolve(self, revision, path):
        headers = {"X-Repo-Commit": self.repository.resolve_revision(revision)}
        content = self.repository.get_files(revision).get(path)
        if content is None:
            return 404, {**headers, "X-Error-Code": "EntryNotFound"}, {"error": "EntryNotFound"}
        entry = _describe_file(path, content)
        headers["ETag"] = '"{}"'.format(entry.get("lfs", entry)["oid"])
        if not (byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, headers, content
        start, stop = int(byte_range[1]), min(int(byte_range[2] or len(content)) + 1, len(content))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return 206, headers, content[start:stop]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="by default, any free port")
    with LoopbackHub(parser.parse_args().port) as hub:
        print("export", *(f"{name}={value}" for name, value in hub.environment.items()), flush=True)
        hub.serve_forever()
