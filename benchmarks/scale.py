"""The pipeline at size, with a stand-in for the model: time, memory, and the shards that one driver can deal."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline import Job
from pipeline.driver import computing
from pipeline.driver.plan import prepare
from pipeline.driver.run import execute
from testbed.stand_in import StandIn, model_folder

from .processes import alone

_MB = 2**20
_LARGE_ROW = 4096


def write_small_files(folder: Path, files: int, rows: int) -> None:
    folder.mkdir()
    for file in range(files):
        ids = pa.array(np.arange(rows * file // files, rows * (file + 1) // files))
        texts = pc.binary_join_element_wise("party", ids.cast(pa.string()), "shall pay within thirty days.", " ")
        pq.write_table(pa.table({"id": ids, "text": texts}), folder / f"{file:05d}.parquet")


def write_large_file(folder: Path, size: int) -> None:
    """One row group, uncompressed."""

    def chunks() -> Iterator[pa.Array]:
        for first in range(0, size // _LARGE_ROW, 1024):
            yield pa.array([f"{row} ".ljust(_LARGE_ROW, "x") for row in range(first, first + 1024)])

    folder.mkdir()
    table = pa.table({"text": pa.chunked_array(chunks())})
    pq.write_table(table, folder / "large.parquet", len(table), compression="none", use_dictionary=False)


def drive(folder: Path, workers: dict[str, Any]) -> dict[str, Any]:
    computing.make_decoder = StandIn
    values = {"input.paths": folder / "in", "output.path": folder / "out", "prompt.user": "{text}", "workers": workers}
    job, process = Job.load(None, values | {"model.name": model_folder(folder)}), psutil.Process()
    read, started = process.io_counters().read_chars, time.perf_counter()
    prepared = prepare(job, restart=False)
    planning = {"plan_seconds": time.perf_counter() - started, "plan_bytes": process.io_counters().read_chars - read}
    busy: list[float] = []

    def note(progress: Any) -> None:
        if progress.seconds is not None:
            busy[1:] = [time.process_time()]

    summary = execute(prepared, None, dry_run=False, on_progress=note)
    # Not getrusage, whose peak a process inherits from its parent.
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    stats = pq.read_table(folder / "out" / "_redraft" / "stats.parquet", columns=["peak_memory_bytes"])
    assert summary["complete"] and summary["rows_done"] == summary["rows"]
    sizes = {"driver_bytes": peak, "worker_bytes": pc.max(stats[0]).as_py(), "driver_seconds": busy[-1] - busy[0]}
    return summary | planning | sizes


def main() -> None:
    from .workloads import show, show_header  # imports torch, which the measured process must not

    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rows", nargs="*", type=int, default=[10**6, 10**7])
    options.add_argument("--files", type=int, default=10_000)
    options.add_argument("--large-mb", nargs="*", type=int, default=[256, 2048])
    arguments = options.parse_args()
    cases: list[tuple[str, Any, tuple[int, ...]]] = [
        *(
            (f"{rows:,} rows in {arguments.files:,} files", write_small_files, (arguments.files, rows))
            for rows in arguments.rows
        ),
        *((f"{size:,} MB in one row group", write_large_file, (size * _MB,)) for size in arguments.large_mb),
    ]
    titles = "input", "shards", "planning (s)", "read by it (MB)", "run (s)", "driver (MB)", "worker (MB)"
    show_header(*titles, "shards a second", "for each second of the driver's CPU")
    for label, write, sizes in cases:
        with tempfile.TemporaryDirectory() as scratch:
            alone(write, Path(scratch, "in"), *sizes)
            result = alone(drive, Path(scratch), {})
        figures = (
            result["shards"],
            result["plan_seconds"],
            result["plan_bytes"] / _MB,
            result["generate_seconds"],
            result["driver_bytes"] / _MB,
            result["worker_bytes"] / _MB,
            result["shards"] / result["generate_seconds"],
            result["shards"] / result["driver_seconds"],
        )
        show(label, *(f"{figure:,.{int(figure < 10)}f}" for figure in figures))


if __name__ == "__main__":
    main()
