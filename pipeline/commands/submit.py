"""`redraft submit`: send a job to a cluster's Ray job server, and follow its log."""

import json
import logging
import os
import re
from collections import deque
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
_LINES_KEPT = 51  # of the job's log, to explain a failure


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
    if not isinstance(job, Job):
        job = load_job(job, None, ["input", "output", "prompt"] if cache_build else [])
    if (runs or corpus) and not cache_build:
        raise JobError("--from and --corpus are for a cache build. Add --cache-build.")
    if cache_build and (restart or not job.cache.url):
        raise JobError("--cache-build needs cache.url, and takes no --restart.")
    sources = [("--from", _absolute(path)) for path in runs]
    sources += [("--corpus", _absolute(path)) for path in corpus]
    local = [f"{key} ({path})" for key, path in [*_paths(job, cache_build), *sources] if _is_local(path)]
    if local and not shared_paths:
        raise JobError(
            f"The cluster's nodes can't see this machine's files: {listing(local)}. Put them in object storage, "
            "such as s3://. If every node has them at the same path, add --shared-paths."
        )
    if cache_build:
        command = ["cache", "build", *(f"{flag}={path}" for flag, path in sources)]
    elif restart:
        command = ["run", "--restart", "--yes"]
    else:
        command = ["run"]
    text = yaml.safe_dump(job.model_dump(mode="json", exclude_unset=True), sort_keys=False)
    server = JobServer(address)
    name = server.submit([*command, "--address=auto", "--json"], text)
    log.info(f"Submitted as {name}")
    if detach:
        return {"submission_id": name, "state": server.outcome(name).state}
    return _follow(server, name)


def attach(name: str, address: str) -> dict[str, Any]:
    return _follow(JobServer(address), name)


def stop(name: str, address: str) -> dict[str, Any]:
    server = JobServer(address)
    server.stop(name)
    return {"submission_id": name, "state": server.follow(name, lambda _: None).state}


def how_to_return(name: str, address: str) -> str:
    return f"Follow it with `redraft submit --address {address} --attach {name}`, or end it with --stop {name}."


def _paths(job: Job, cache_build: bool) -> Iterator[tuple[str, str | None]]:
    """The keys that name something which the cluster must read or write, with their values."""
    if is_folder(job.model.name):
        yield "model.name", job.model.name
    yield "cache.url", job.cache.url
    if cache_build:
        return
    for path in job.input.paths:
        yield "input.paths", path
    if job.backend.name != "endpoint" and is_folder(job.backend.model or ""):
        yield "backend.model", job.backend.model
    for part in job.speculation.parts():
        if is_folder(part.model or ""):
            yield part.name, part.model
    yield "cache.lookup_static", job.cache.lookup_static
    yield "cache.lookup_dynamic", job.cache.lookup_dynamic
    yield "output.path", job.output.path


def _is_local(path: str | None) -> bool:
    if not path:
        return False
    innermost = path.rpartition("::")[2]  # of a chained fsspec URL
    return "://" not in path or innermost.startswith(("file://", "local://"))


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


class _JobLog:
    """Shows the job's log line by line, except for the JSON result at its end, which is parsed."""

    def __init__(self) -> None:
        self.result: dict[str, Any] = {}
        self.last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._json_lines: list[str] = []

    def add(self, line: str) -> None:
        if self._json_lines or line == "{" or line.startswith('{"error"'):
            self._json_lines.append(line)
            with suppress(ValueError):  # more lines are to come
                self.result = json.loads("\n".join(self._json_lines))
                self._json_lines = []
        else:
            self.last_lines.append(line)
            log.info(line)


def _follow(server: JobServer, name: str) -> dict[str, Any]:
    job_log = _JobLog()
    try:
        outcome = server.follow(name, job_log.add)
    except KeyboardInterrupt:
        raise RedraftError(f"The job goes on without this command. {how_to_return(name, server.address)}") from None
    result = {"submission_id": name, "state": outcome.state, **job_log.result}
    if outcome.state == "succeeded":
        return result
    if outcome.exit_status == JobError.exit_status and "error" in result:
        raise JobError(f"The cluster refused the job: {result['error']}")
    raise Unfinished(_failure_message(outcome, job_log, name), result)


def _failure_message(outcome: Outcome, job_log: _JobLog, name: str) -> str:
    if outcome.state == "stopped":
        return f"The job {name} was stopped. Finished shards are kept; submit it again to go on from there."
    if missing := _MISSING_PACKAGE.search("\n".join(job_log.last_lines)):
        return (
            f"The cluster lacks one of Redraft's dependencies, or has another version of it ({missing[0]}). "
            "Install this version of Redraft on every node, as cluster.yaml does."
        )
    cause = job_log.result.get("error") or outcome.message.partition(", last")[0]  # Ray appends the last log lines
    return f"The job {name} failed: {cause}"
