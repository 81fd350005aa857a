"""Seeded faults around the publishing of parts, on a head and two worker nodes with input and output on S3.

The S3 server sets each fault off as a part arrives: before it is stored (the write is lost), during (it is stored
late, after the fault), or after (it is stored, and the answer comes after the fault).
"""

import argparse
import io
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import Job, run, verify
from pipeline.driver import computing
from testbed.loopback import Application, Nodes, s3_server
from testbed.stand_in import StandIn, model_folder

from .workloads import show, show_header

KINDS, MOMENTS = ("driver", "actor", "node", "storage"), ("before", "during", "after")
_FAULTS_A_RUN, _SHARDS, _SHARD_ROWS = 5, 60, 8
_LATE_SECONDS = 4


class Saboteur:
    """Stands before the S3 server."""

    def __init__(self) -> None:
        self.due: dict[int, tuple[str, str]] = {}  # by how many parts have arrived
        self.arrived, self.fired = 0, Counter[tuple[str, str]]()
        self.driver: psutil.Popen | None = None
        self.nodes: Any = None
        self.workers: list[Any] = []
        self._cut_until, self._lock, self._chance = 0.0, threading.Lock(), random.Random(0)
        self.firing = threading.Lock()

    def wrap(self, application: Application) -> Application:
        return partial(self._serve, application)

    def _serve(self, application: Application, request: dict[str, Any], respond: Any) -> Iterable[bytes]:
        fault = None
        if time.monotonic() < self._cut_until:
            return _unavailable(respond)
        if request["REQUEST_METHOD"] == "PUT" and "/part-" in request["PATH_INFO"]:
            request["wsgi.input"] = io.BytesIO(request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or -1)))
            with self._lock:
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
        return _unavailable(respond)

    def _fire(self, kind: str, port: int) -> None:
        writer = _process_at(port)
        if kind == "storage":
            self._cut_until = time.monotonic() + self._chance.uniform(1, 4)
        elif kind == "node":
            while not self.workers:
                time.sleep(0.1)
            own = [node for node in self.workers if writer and _raylet(node) in [up.pid for up in writer.parents()]]
            self.workers.remove(node := (own or self.workers)[0])
            self.nodes.kill(node)
        elif victim := self.driver if kind == "driver" else writer:
            with suppress(psutil.NoSuchProcess):
                victim.kill()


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


def drive(file: str, address: str) -> None:
    computing.make_decoder = partial(StandIn, step_seconds=0.02)
    run(file, address=address)


def run_to_the_end(saboteur: Saboteur, job: Job, folder: Path) -> int:
    """Starts the driver again only if it was killed. Returns how often it was started."""
    file, starts = folder / "job.yaml", 0
    file.write_text(job.model_dump_json(exclude_unset=True))
    program = "import sys, benchmarks.faults as faults; faults.drive(*sys.argv[1:])"
    while True:
        command = [sys.executable, "-c", program, str(file), saboteur.nodes.address]
        with (folder / "log").open("w") as log:
            saboteur.driver, starts = psutil.Popen(command, stderr=log), starts + 1
        while saboteur.driver.poll() is None or saboteur.firing.locked():
            saboteur.workers.extend(saboteur.nodes.add() for _ in range(2 - len(saboteur.workers)))
            time.sleep(0.1)
        if saboteur.driver.returncode >= 0:
            if saboteur.driver.returncode:
                sys.exit(f"The driver failed by itself:\n{(folder / 'log').read_text()[-3000:]}")
            return starts


def rows_in(url: str) -> list[dict[str, Any]]:
    return pq.read_table(
        url.removeprefix("s3://"), filesystem=fsspec.filesystem("s3", use_listings_cache=False)
    ).to_pylist()


def measure(runs: int, seed: int) -> tuple[Counter[tuple[str, str]], int]:
    """The faults that were set off, and the runs that ended with a clean run's rows."""
    saboteur, chance, equal = Saboteur(), random.Random(seed), 0
    with tempfile.TemporaryDirectory() as scratch, s3_server(saboteur.wrap), Nodes() as nodes:
        saboteur.nodes, saboteur.workers = nodes, [nodes.add(), nodes.add()]
        storage = fsspec.filesystem("s3", skip_instance_cache=True)
        storage.mkdir("faults")
        for name, ids in enumerate(range(at, _SHARDS * _SHARD_ROWS, 7) for at in range(7)):
            table = pa.table({"id": ids, "text": [f"row {row}" for row in ids]})
            pq.write_table(table, f"faults/in/{name}.parquet", filesystem=storage)
        settings = {
            "input.paths": "s3://faults/in",
            "model.name": model_folder(Path(scratch)),
            "prompt.user": "{text}",
            "workers": {"shard_rows": _SHARD_ROWS, "batch_size": 4},
        }
        run_to_the_end(saboteur, Job.load(None, settings | {"output.path": "s3://faults/clean"}), Path(scratch))
        clean, deck = rows_in("s3://faults/clean"), list[tuple[str, str]]()
        for number in range(runs):
            while len(deck) < _FAULTS_A_RUN:
                deck += chance.sample(
                    [(kind, moment) for kind in KINDS for moment in MOMENTS], len(KINDS) * len(MOMENTS)
                )
            arrivals = chance.sample(range(1, _SHARDS + 1), _FAULTS_A_RUN)
            saboteur.arrived, saboteur.due = 0, {arrival: deck.pop() for arrival in arrivals}
            output = f"s3://faults/run-{number}"
            starts = run_to_the_end(saboteur, Job.load(None, settings | {"output.path": output}), Path(scratch))
            with saboteur.firing:
                is_equal = rows_in(output) == clean and verify(output)["ok"] and len(clean) == _SHARDS * _SHARD_ROWS
            equal += is_equal
            print(f"Run {number + 1}: {'equal' if is_equal else 'DIFFERENT'}, {starts} drivers", file=sys.stderr)
    return saboteur.fired, equal


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--runs", type=int, default=21, help=f"with {_FAULTS_A_RUN} faults each")
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    fired, equal = measure(arguments.runs, arguments.seed)
    show_header("fault", *MOMENTS)
    for kind in KINDS:
        show(kind, *(fired[kind, moment] for moment in MOMENTS))
    print(f"\n{fired.total()} faults; {equal} of {arguments.runs} runs ended with the rows of a clean one.")
    sys.exit(equal != arguments.runs)


if __name__ == "__main__":
    main()
