"""What the benchmarks share: their options, running a workload, and printing tables.

This file must not import torch, because `scale` measures the memory of a driver that doesn't.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import Job
from testbed.workloads import Workload, built_in, from_folder

if TYPE_CHECKING:
    from pipeline import Engine
    from pipeline.backends.native import NativeBackend

Result = TypeVar("Result")

SIX_WORKLOADS = ["proofread", "rename", "quote", "plain", "explain", "long"]


def count(typed: str) -> int:
    if int(typed) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1; got {typed}")
    return int(typed)


def parser(description: str | None, workloads: Sequence[str], *, is_timed: bool = True) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--workloads", nargs="+", default=workloads, help=f"by default {' '.join(workloads)}")
    options.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="your own workloads: NAME.parquet files, and a prompts.json with each NAME's prompt and max_new_tokens",
    )
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    if is_timed:
        options.add_argument("--repeats", type=count, default=3)
    return options


def chosen_workload(arguments: argparse.Namespace, name: str) -> Workload:
    try:
        return from_folder(arguments.data, name) if arguments.data else built_in(name)
    except LookupError as error:
        sys.exit(str(error))


def chosen_workloads(arguments: argparse.Namespace, rows: int | None = None) -> list[Workload]:
    return [chosen_workload(arguments, name).first(rows) for name in arguments.workloads]


def make_job(workload: Workload, model: str, folder: Path, overrides: Mapping[str, Any] | None = None) -> Job:
    """Write the rows into `folder`, and return a job that rewrites them into `folder`/run."""
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(workload.rows), folder / f"{workload.name}.parquet")
    values = {
        "input.paths": [folder / f"{workload.name}.parquet"],
        "output.path": folder / "run",
        "model.name": model,
        "prompt.user": workload.prompt,
        "sampling.max_new_tokens": workload.max_new_tokens,
        "limits.max_cut_fraction": 1,  # a small model often runs into its limit
    }
    return Job.load(None, {**values, **(overrides or {})})


def run_job(job: Job, folder: Path, checkout: Path | None = None) -> dict[str, Any]:
    """Write `folder`/job.yaml, and return the summary of `redraft run` on it, in a process of its own.

    `checkout` is a folder with another version of Redraft, to run instead of this one.
    """
    file = folder / "job.yaml"
    file.write_text(job.model_dump_json(exclude_unset=True))
    command = [sys.executable, "-m", "pipeline", "run", str(file), "--json"]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "PYTHONSAFEPATH": "1"} if checkout else None
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        sys.exit(f"redraft run failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout)


def make_engine(
    workload: Workload, model: str | Mapping[str, Any], *, stop_loops: bool = True, **sections: Any
) -> "Engine":
    from pipeline import Engine

    sampling = {"max_new_tokens": workload.max_new_tokens, "stop_loops": stop_loops}
    return Engine(model, workload.prompt, sampling=sampling, fields=workload.fields, **sections)


def backend_of(engine: "Engine") -> "NativeBackend":
    """For the benchmarks that time a part of the engine."""
    from pipeline.backends.native import NativeBackend

    backend = engine._rewriter.backend
    assert isinstance(backend, NativeBackend)
    return backend


def in_own_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """There, nothing that ran earlier holds memory or threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def spread(values: Sequence[float]) -> str:
    """The median, with the range if there are several."""
    middle = f"{median(values):.0f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.0f}-{max(values):.0f})"


def show(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def show_header(*titles: str) -> None:
    show(*titles)
    show(*["---"] * len(titles))
