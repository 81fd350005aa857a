"""Sending a job to a cluster, and following it there."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import yaml

from ..checkpoints.resolve import is_folder
from ..cluster.jobs import JobServer, Outcome
from ..config.job import Job, load_job
from ..errors import JobError, RedraftError, Unfinished, listing

log = logging.getLogger(__name__)

_MISSING_PACKAGE = re.compile(r"^(ModuleNotFoundError|ImportError): .*", re.MULTILINE)


def submit(
    job: Job | str | os.PathLike[str],
    address: str,
    *,
    cache_build: bool = False,
    runs: Sequence[str] = (),
    corpus: Sequence[str] = (),
    restart: bool = False,
    shared_paths: bool = False,
    detach: bool = False,
) -> dict[str, Any]:
    """Run a job on the cluster whose dashboard is at `address`, and return what `redraft submit --json` prints.

    `restart` discards the job's earlier results without asking. Raises as `run` does.
    """
    job = job if isinstance(job, Job) else load_job(job, None, ["input", "output", "prompt"] if cache_build else [])
    if (runs or corpus) and not cache_build:
        raise JobError("--from and --corpus are for a cache build. Add --cache-build.")
    if cache_build and (restart or not job.cache.url):
        raise JobError("--cache-build needs cache.url, and takes no --restart.")
    sources = [(flag, _absolute(path)) for flag, own in (("--from", runs), ("--corpus", corpus)) for path in own]
    local = [f"{key} ({path})" for key, path in [*_paths(job, cache_build), *sources] if _is_local(path)]
    if local and not shared_paths:
        raise JobError(
            f"The cluster's nodes can't see this machine's files: {listing(local)}. Put them in object storage, "
            "such as s3://. If every node has them at the same path, add --shared-paths."
        )
    command = ["cache", "build", *map("=".join, sources)] if cache_build else ["run", *["--restart", "--yes"] * restart]
    text = yaml.safe_dump(job.model_dump(mode="json", exclude_unset=True))
    server = JobServer(address)
    name = server.submit([*command, "--address=auto", "--json"], text)
    log.info(f"Submitted as {name}")
    return {"submission_id": name, "state": server.outcome(name).state} if detach else _follow(server, name)


def attach(name: str, address: str) -> dict[str, Any]:
    return _follow(JobServer(address), name)


def stop(name: str, address: str) -> dict[str, Any]:
    server = JobServer(address)
    server.stop(name)
    return {"submission_id": name, "state": server.follow(name, lambda _: None).state}


def how_to_return(name: str, address: str) -> str:
    return f"Follow it with `redraft submit --address {address} --attach {name}`, or end it with --stop {name}."


def _paths(job: Job, cache_build: bool) -> Iterator[tuple[str, str | None]]:
    yield from [("model.name", job.model.name)] * is_folder(job.model.name)
    yield "cache.url", job.cache.url
    if not cache_build:
        yield from (("input.paths", path) for path in job.input.paths)
        yield from ((part.name, part.model) for part in job.speculation.parts() if is_folder(part.model or ""))
        yield from ((f"cache.{key}", getattr(job.cache, key)) for key in ("lookup_static", "lookup_dynamic"))
        yield "output.path", job.output.path


def _is_local(path: str | None) -> bool:
    return bool(path and ("://" not in path or path.rpartition("::")[2].startswith(("file://", "local://"))))


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


class _Transcript:
    """The job's log has its JSON document at the end, which is kept rather than shown."""

    def __init__(self) -> None:
        self.document: dict[str, Any] = {}
        self.shown: list[str] = []
        self._held: list[str] = []

    def add(self, line: str) -> None:
        if self._held or line == "{" or line.startswith('{"error"'):
            self._held.append(line)
            with suppress(ValueError):
                self.document, self._held = json.loads("\n".join(self._held)), []
        else:
            self.shown = [*self.shown[-50:], line]
            log.info(line)


def _follow(server: JobServer, name: str) -> dict[str, Any]:
    transcript = _Transcript()
    try:
        outcome = server.follow(name, transcript.add)
    except KeyboardInterrupt:
        raise RedraftError(f"The job goes on without this command. {how_to_return(name, server.address)}") from None
    result = {"submission_id": name, "state": outcome.state, **transcript.document}
    if outcome.state == "succeeded":
        return result
    if outcome.exit_status == JobError.exit_status and "error" in result:
        raise JobError(f"The cluster refused the job: {result['error']}")
    raise Unfinished(_why(outcome, transcript, name), result)


def _why(outcome: Outcome, transcript: _Transcript, name: str) -> str:
    if outcome.state == "stopped":
        return f"The job {name} was stopped. Finished shards are kept; submit it again to go on from there."
    if missing := _MISSING_PACKAGE.search("\n".join(transcript.shown)):
        return (
            f"The cluster lacks one of Redraft's dependencies, or has another version of it ({missing[0]}). "
            "Install this version of Redraft on every node, as cluster.yaml does."
        )
    return f"The job {name} failed: {transcript.document.get('error') or outcome.message.partition(', last')[0]}"
