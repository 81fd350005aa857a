"""The pipeline at size, with a stand-in for the model: time, memory, and the shards that one driver can deal."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline import Job, verify
from pipeline.driver.driver import Progress
from pipeline.driver.plan import plan_run
from pipeline.driver.run import execute
from testbed.stand_in import load_stand_in, model_folder

from .common import in_own_process, show, show_header

_MB = 2**20
_LARGE_ROW = 4096
_WIDE_ROW = 2_500_000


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


def write_wide_file(folder: Path, rows: int) -> None:
    """One row group, with a short text and an image's worth of bytes in each row."""
    images = pa.chunked_array(pa.array([os.urandom(_WIDE_ROW)]) for _ in range(rows))
    folder.mkdir()
    pq.write_table(pa.table({"text": [f"row {row}" for row in range(rows)], "image": images}), folder / "wide.parquet")


def verify_memory(folder: Path) -> float:
    verify(folder / "out")
    return peak_memory() / _MB


def peak_memory() -> int:
    """Not from getrusage, whose peak a process inherits from its parent."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def drive(folder: Path) -> dict[str, float]:
    """Run the job on `folder`/in, and return the figures by their titles."""
    values = {
        "input.paths": folder / "in",
        "output.path": folder / "out",
        "model.name": model_folder(folder),
        "prompt.user": "{text}",
        "sampling.max_new_tokens": _LARGE_ROW,  # the stand-in counts characters
        "speculation.strategies": "none",
        "cache.reuse": False,
        "checks": False,  # they would take most of a worker's time, and leave the driver idle
    }
    job = Job.load(None, values)
    read_before = psutil.Process().io_counters().read_chars
    started = time.perf_counter()
    plan = plan_run(job)
    plan_seconds = time.perf_counter() - started
    plan_bytes = psutil.Process().io_counters().read_chars - read_before

    cpu_times = []  # of the driver, from when the first worker is ready

    def note_cpu_time(progress: Progress) -> None:
        if progress.seconds is not None:
            cpu_times.append(time.process_time())

    summary = execute(plan, show_progress=note_cpu_time, load=load_stand_in)
    driver_bytes = peak_memory()
    assert summary["complete"] and summary["rows_by_status"]["ok"] == summary["rows"]
    stats = pq.read_table(folder / "out" / "_redraft" / "stats.parquet", columns=["peak_memory_bytes"])
    return {
        "shards": summary["shards"],
        "planning (s)": plan_seconds,
        "read by it (MB)": plan_bytes / _MB,
        "run (s)": summary["generate_seconds"],
        "driver (MB)": driver_bytes / _MB,
        "worker (MB)": pc.max(stats["peak_memory_bytes"]).as_py() / _MB,
        "shards a second": summary["shards"] / summary["generate_seconds"],
        "shards for each second of the driver's CPU": summary["shards"] / (cpu_times[-1] - cpu_times[0]),
    }


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rows", nargs="*", type=int, default=[10**6, 10**7], help="in small files")
    options.add_argument("--files", type=int, default=10_000)
    options.add_argument("--large-mb", nargs="*", type=int, default=[256, 2048], help="of one file")
    options.add_argument("--wide-rows", nargs="*", type=int, default=[1024], help="of 2.5 MB each")
    arguments = options.parse_args()
    inputs: dict[str, Callable[[Path], None]] = {}
    for rows in arguments.rows:
        label = f"{rows:,} rows in {arguments.files:,} files"
        inputs[label] = partial(write_small_files, files=arguments.files, rows=rows)
    for size in arguments.large_mb:
        inputs[f"{size:,} MB in one row group"] = partial(write_large_file, size=size * _MB)
    for rows in arguments.wide_rows:
        inputs[f"{rows:,} rows that keep 2.5 MB each"] = partial(write_wide_file, rows=rows)

    for number, (label, write) in enumerate(inputs.items()):
        with tempfile.TemporaryDirectory() as scratch:
            in_own_process(write, Path(scratch, "in"))
            figures = in_own_process(drive, Path(scratch))
            figures["verify (MB)"] = in_own_process(verify_memory, Path(scratch))
        if number == 0:
            show_header("input", *figures)
        show(label, *(f"{figure:.1f}" if figure < 10 else f"{figure:,.0f}" for figure in figures.values()))


if __name__ == "__main__":
    main()
