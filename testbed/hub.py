"""A stand-in for the Hugging Face Hub on loopback. It serves datasets to the real client, by the Hub's own routes."""

import hashlib
import json
import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import fsspec.config
from werkzeug import Request, Response
from werkzeug.serving import make_server

from pipeline.cluster.start import environment

TOKEN = "hf_a_token_that_must_not_be_stored"

_PAGE_ENTRIES = 3  # so that listings have several pages
_API = re.compile(r"/api/datasets/(?P<name>[^/]+/[^/]+)(/(?P<verb>revision|tree)/(?P<revision>[^/]+)(/(?P<path>.*))?)?")
_FILE = re.compile(r"/datasets/(?P<name>[^/]+/[^/]+)/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")


@dataclass
class Dataset:
    revisions: dict[str, Mapping[str, bytes]]  # each one's files, by path
    is_private: bool = False  # without the token, it seems not to exist
    is_gated: bool = False  # without the token, its files are listed but not served


@dataclass
class Hub:
    datasets: dict[str, Dataset] = field(default_factory=dict)  # by OWNER/NAME

    def answer(self, request: Request) -> Response:
        raw_path = urlsplit(request.environ["RAW_URI"]).path  # a revision may hold %2F
        route = _API.fullmatch(raw_path) or _FILE.fullmatch(raw_path)
        if not route:
            return Response(status=404)
        has_token = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        dataset = self.datasets.get(route["name"])
        if dataset is None or (dataset.is_private and not has_token):
            return _error(404 if has_token else 401, "RepoNotFound")
        files = dataset.revisions.get(unquote(route["revision"] or "main"))
        if files is None:
            return _error(404, "RevisionNotFound")
        path = unquote(route["path"] or "")
        if route["verb"] == "tree":
            return _tree(request, files, path)
        if route["verb"] != "resolve":
            return _json({"id": route["name"], "private": dataset.is_private})
        if dataset.is_gated and not has_token:
            return _error(401, "GatedRepo")
        if path not in files:
            return _error(404, "EntryNotFound")
        return Response(files[path]).make_conditional(request, accept_ranges=True, complete_length=len(files[path]))


@contextmanager
def hub_server() -> Iterator[Hub]:
    """Ray must start after it, so that workers inherit its address. Meanwhile they can't reach the real Hub."""
    hub = Hub()
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, Request.application(hub.answer), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    fsspec.config.conf["hf"] = {"endpoint": address}  # this process has read HF_ENDPOINT already
    try:
        with environment({"HF_ENDPOINT": address, "HF_TOKEN": "hf_a_token_without_access"}):
            yield hub
    finally:
        del fsspec.config.conf["hf"]
        server.shutdown()


def _tree(request: Request, files: Mapping[str, bytes], folder: str) -> Response:
    entries: dict[str, dict[str, Any]] = {}
    for path, data in files.items():
        for parent in map(str, PurePosixPath(path).parents[:-1]):
            entries[parent] = {"type": "directory", "oid": hashlib.sha1(parent.encode()).hexdigest(), "size": 0}
        entries[path] = {"type": "file", "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
    prefix = f"{folder}/" if folder else ""
    paths = sorted(path for path in entries if path.startswith(prefix))
    if folder and not paths:
        return _error(404, "EntryNotFound")
    if request.args.get("recursive", "").lower() != "true":
        paths = [path for path in paths if "/" not in path.removeprefix(prefix)]
    start = int(request.args.get("cursor", 0))
    stop = start + _PAGE_ENTRIES
    response = _json([{"path": path, **entries[path]} for path in paths[start:stop]])
    if stop < len(paths):
        address = request.host_url.rstrip("/") + urlsplit(request.environ["RAW_URI"]).path
        response.headers["Link"] = f'<{address}?recursive={request.args.get("recursive")}&cursor={stop}>; rel="next"'
    return response


def _json(value: Any) -> Response:
    return Response(json.dumps(value), content_type="application/json")


def _error(status: int, code: str) -> Response:
    return Response(json.dumps({"error": code}), status, {"X-Error-Code": code}, content_type="application/json")
