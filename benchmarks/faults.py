"""Seeded faults around the publishing of parts, on a head and two worker nodes with input and output on S3.

The S3 server sets each fault off as a part arrives: before it is stored (the write is lost), during (it is stored
late, after the fault), or after (it is stored, and the answer comes after the fault).

A fault kills the driver, an actor or a node; makes the store answer 503 ("storage") or nothing ("silence"); or
rewrites the input. Changed input may stop a run, which is then resumed on the restored input.
"""

import argparse
import io
import itertools
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import Job, verify
from pipeline.cluster.placement import WorkerResources
from pipeline.driver.plan import plan_run
from pipeline.driver.run import execute
from pipeline.rewrite.rewriter import Rewriter
from pipeline.storage import timeouts
from pipeline.storage.parquet import TAIL_BYTES
from pipeline.worker.config import ResolvedJob
from testbed.loopback import Application, Nodes, s3_server
from testbed.stand_in import StandIn, load_stand_in, model_folder

from .common import show, show_header

KINDS = "driver", "actor", "node", "storage", "silence", "input"
MOMENTS = "before", "during", "after"
_FAULTS_A_RUN = 10
_SHARDS = 60
_SHARD_ROWS = 8
_INPUT_FILES = 7
_LATE_SECONDS = 4
_OUTAGE_SECONDS = 1, 4
_PATIENCE_SECONDS = 1.5  # the workers' time limit for a silent store, shortened so that most silences outlast it

Fault = tuple[str, str]  # a kind and a moment


class Saboteur:
    """Stands before the S3 server."""

    def __init__(self) -> None:
        self.due: dict[int, Fault] = {}  # by how many parts have arrived
        self.arrived = 0
        self.fired = Counter[Fault]()
        self.driver: psutil.Popen | None = None
        self.nodes: Any = None
        self.workers: list[Any] = []
        self.firing = threading.Lock()
        self.has_changed_input = False
        self._counting = threading.Lock()
        self._cut_until = 0.0
        self._silent_until = 0.0
        self._chance = random.Random(0)

    def wrap(self, application: Application) -> Application:
        return partial(self._serve, application)

    def mend(self) -> None:
        """Wait for the store to be back, and restore the input."""
        with self.firing:
            _sleep_until(max(self._cut_until, self._silent_until))
            if self.has_changed_input:
                write_input()
                self.has_changed_input = False

    def _serve(self, application: Application, request: dict[str, Any], respond: Any) -> Iterable[bytes]:
        fault = None
        if request["REQUEST_METHOD"] == "PUT" and "/in/" in request["PATH_INFO"]:  # our own
            return application(request, respond)
        _sleep_until(self._silent_until)  # as a stopped server does, it then serves what has queued up
        if time.monotonic() < self._cut_until:
            return _unavailable(respond)
        if request["REQUEST_METHOD"] == "PUT" and "/part-" in request["PATH_INFO"]:
            request["wsgi.input"] = io.BytesIO(request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or -1)))
            with self._counting:
                self.arrived += 1
                fault = self.due.pop(self.arrived, None)
        if fault is None:
            return application(request, respond)
        kind, moment = fault
        if moment == "after":
            list(application(request, lambda *_: None))
        with self.firing:
            self._fire(kind, int(request["REMOTE_PORT"]))
            self.fired[fault] += 1
        if moment == "during":
            time.sleep(_LATE_SECONDS)
            list(application(request, lambda *_: None))
        _sleep_until(self._silent_until)
        return _unavailable(respond)

    def _fire(self, kind: str, port: int) -> None:
        writer = _process_at(port)
        if kind == "storage":
            self._cut_until = time.monotonic() + self._chance.uniform(*_OUTAGE_SECONDS)
        elif kind == "silence":
            self._silent_until = time.monotonic() + self._chance.uniform(*_OUTAGE_SECONDS)
        elif kind == "input":
            self.has_changed_input = True
            write_input(is_reversed=True)
        elif kind == "node":
            self._kill_node_of(writer)
        else:
            victim = self.driver if kind == "driver" else writer
            if victim:
                with suppress(psutil.NoSuchProcess):
                    victim.kill()

    def _kill_node_of(self, writer: psutil.Process | None) -> None:
        """Or another node, if the writer is gone already."""
        while not self.workers:
            time.sleep(0.1)
        ancestors = [parent.pid for parent in writer.parents()] if writer else []
        node = next((node for node in self.workers if _raylet(node) in ancestors), self.workers[0])
        self.workers.remove(node)
        self.nodes.kill(node)


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def _unavailable(respond: Any) -> list[bytes]:
    respond("503 Service Unavailable", [("Content-Length", "0"), ("Connection", "close")])
    return []


def _raylet(node: Any) -> int:
    return node.all_processes["raylet"][0].process.pid


def _process_at(port: int) -> psutil.Process | None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(connection.laddr.port == port for connection in child.net_connections("tcp")):
                return child
    return None


def load(resolved: ResolvedJob, resources: WorkerResources | None) -> Rewriter:
    timeouts.SILENCE_SECONDS = _PATIENCE_SECONDS
    return load_stand_in(resolved, resources, backend=partial(StandIn, step_seconds=0.02))


def drive(file: str, address: str) -> None:
    execute(plan_run(Job.load(file)), address, load=load)


def run_to_the_end(saboteur: Saboteur, output: str, folder: Path) -> int:
    """Starts the driver again only if it was killed or its input changed. Returns how often it was started."""
    values = {
        "input.paths": "s3://faults/in",
        "output.path": output,
        "output.keep_columns": ["id", "text"],
        "model.name": model_folder(folder),
        "prompt.user": "{text}",
        "speculation.strategies": "none",
        "workers": {"shard_rows": _SHARD_ROWS, "batch_size": 4},
    }
    file = folder / "job.yaml"
    file.write_text(Job.load(None, values).model_dump_json(exclude_unset=True))
    program = "import sys, benchmarks.faults as faults; faults.drive(*sys.argv[1:])"
    command = [sys.executable, "-c", program, str(file), saboteur.nodes.address]
    starts = 0
    while True:
        starts += 1
        with (folder / "log").open("w") as log:
            saboteur.driver = psutil.Popen(command, stderr=log)
        while saboteur.driver.poll() is None or saboteur.firing.locked():
            while len(saboteur.workers) < 2:
                saboteur.workers.append(saboteur.nodes.add())
            time.sleep(0.1)
        said = (folder / "log").read_text()[-3000:]
        if saboteur.driver.returncode > 0 and not (saboteur.has_changed_input and "has changed" in said):
            sys.exit(f"The driver failed by itself:\n{said}")
        saboteur.mend()
        if saboteur.driver.returncode == 0:
            return starts


def write_input(*, is_reversed: bool = False) -> None:
    """Reversed, a file keeps its size and, thanks to the padding, its whole tail. Only its ETag shows the change."""
    storage = fsspec.filesystem("s3")
    for file in range(_INPUT_FILES):
        ids = sorted(range(file, _SHARDS * _SHARD_ROWS, _INPUT_FILES), reverse=is_reversed)
        padding = ["x" * (TAIL_BYTES // len(ids) + 1)] * len(ids)
        table = pa.table({"id": ids, "text": [f"row {row}" for row in ids], "padding": padding})
        data = io.BytesIO()
        pq.write_table(table, data, compression="none", use_dictionary=False)
        storage.pipe_file(f"faults/in/{file}.parquet", data.getvalue())


def rows_in(url: str) -> list[dict[str, Any]]:
    storage = fsspec.filesystem("s3", use_listings_cache=False)
    return pq.read_table(url.removeprefix("s3://"), filesystem=storage).to_pylist()


def shuffled_faults(chance: random.Random) -> Iterator[Fault]:
    """Each fault comes once before any comes again."""
    faults = list(itertools.product(KINDS, MOMENTS))
    while True:
        yield from chance.sample(faults, len(faults))


def measure(runs: int, seed: int) -> tuple[Counter[Fault], int]:
    """The faults that were set off, and the runs that ended with a clean run's rows."""
    saboteur = Saboteur()
    chance = random.Random(seed)
    faults = shuffled_faults(chance)
    equal = 0
    with tempfile.TemporaryDirectory() as scratch, s3_server(saboteur.wrap), Nodes() as nodes:
        saboteur.nodes = nodes
        saboteur.workers = [nodes.add(), nodes.add()]
        fsspec.filesystem("s3").mkdir("faults")
        write_input()
        run_to_the_end(saboteur, "s3://faults/clean", Path(scratch))
        clean = rows_in("s3://faults/clean")
        assert len(clean) == _SHARDS * _SHARD_ROWS
        for number in range(runs):
            saboteur.arrived = 0
            saboteur.due = {arrival: next(faults) for arrival in chance.sample(range(1, _SHARDS + 1), _FAULTS_A_RUN)}
            output = f"s3://faults/run-{number}"
            starts = run_to_the_end(saboteur, output, Path(scratch))
            with saboteur.firing:
                is_equal = rows_in(output) == clean and verify(output)["ok"]
            equal += is_equal
            print(f"Run {number + 1}: {'equal' if is_equal else 'DIFFERENT'}, {starts} drivers", file=sys.stderr)
    return saboteur.fired, equal


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--runs", type=int, default=30, help=f"with {_FAULTS_A_RUN} faults each")
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    started = time.monotonic()
    fired, equal = measure(arguments.runs, arguments.seed)
    show_header("fault", *MOMENTS)
    for kind in KINDS:
        show(kind, *(fired[kind, moment] for moment in MOMENTS))
    print(f"\n{fired.total()} faults in {time.monotonic() - started:.0f} s.")
    print(f"{equal} of {arguments.runs} runs ended with the rows of a clean one.")
    sys.exit(equal != arguments.runs)


if __name__ == "__main__":
    main()
