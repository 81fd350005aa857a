"""`redraft run` at its default settings beside llama.cpp, transformers or OpenVINO, on the same rows and cores."""

import argparse
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from testbed.workloads import Workload

from . import common
from .common import in_own_process, show, show_header, spread
from .peer_engines import Task, Timed, make_task, run_llama_library, run_llama_server, run_openvino, run_transformers


class Requirement(NamedTuple):
    name: str  # of a module or a program
    remedy: str
    is_program: bool = False

    def is_met(self) -> bool:
        return bool(shutil.which(self.name) if self.is_program else importlib.util.find_spec(self.name))


GGUF = Requirement("gguf", "Run `pip install gguf`.")
LLAMA_LIBRARY = Requirement("llama_cpp", "Run `pip install llama-cpp-python`, which compiles it for this processor.")
LLAMA_SERVER = Requirement(
    "llama-server",
    "Put llama.cpp's programs on the PATH. Build them for this processor, since a generic build is far slower.",
    is_program=True,
)
OPENVINO = Requirement(
    "openvino_genai",
    "Run `pip install --no-deps openvino-genai==2026.4.1.0 openvino-tokenizers==2026.4.1.0 openvino==2026.4.1`. "
    "That leaves out openvino-telemetry, which reports each import to its makers.",
)


@dataclass(frozen=True)
class Peer:
    run: Callable[[Task, int], Timed]
    batch_size: int
    description: str
    needs: tuple[Requirement, ...] = ()


PEERS = {
    "llama.cpp": Peer(
        run_llama_library,
        8,  # its best on a CPU
        "its library with float16 weights and no speculation",
        (LLAMA_LIBRARY, GGUF),
    ),
    "llama-server": Peer(
        run_llama_server, 8, "llama.cpp's server with float16 weights and no speculation", (LLAMA_SERVER, GGUF)
    ),
    "llama-server-ngram": Peer(
        partial(run_llama_server, flags=["--spec-type", "ngram-simple"]),
        8,
        "llama.cpp's server with float16 weights and ngram-simple",
        (LLAMA_SERVER, GGUF),
    ),
    "hf": Peer(run_transformers, 32, "transformers' generate in float32 with no speculation"),
    "hf-pld": Peer(
        partial(run_transformers, prompt_lookup_num_tokens=10),
        1,  # it takes no more
        "transformers' generate in float32 with prompt lookup",
    ),
    "openvino": Peer(run_openvino, 64, "OpenVINO GenAI with float16 weights and no speculation", (OPENVINO, GGUF)),
    "openvino-lookup": Peer(
        partial(run_openvino, lookup=True),
        64,
        "OpenVINO GenAI with float16 weights and prompt lookup",
        (OPENVINO, GGUF),
    ),
}


class Measurement(NamedTuple):
    tokens_per_second: float
    rows_at_limit: int


def measure_redraft(arguments: argparse.Namespace, workload: Workload) -> Measurement:
    # No peer stops a row that repeats itself, so Redraft mustn't either, or they would write different tokens.
    overrides: dict[str, object] = {"sampling.stop_loops": False}
    if arguments.one_at_a_time:
        overrides |= {"workers.count": 1, "workers.batch_size": 1}
    with tempfile.TemporaryDirectory() as scratch:
        summary = common.run_job(common.make_job(workload, arguments.model, Path(scratch), overrides), Path(scratch))
    speed = summary["output_tokens"] / summary["generate_seconds"]
    return Measurement(speed, summary["rows_by_status"].get("truncated", 0))


def measure_peer(arguments: argparse.Namespace, peer: Peer, task: Task) -> Measurement:
    outputs, seconds = in_own_process(peer.run, task, rows_in_flight(arguments, peer))
    at_limit = sum(len(output) >= task.max_new_tokens and output[-1] != task.end_token for output in outputs)
    return Measurement(sum(map(len, outputs)) / seconds, at_limit)


def rows_in_flight(arguments: argparse.Namespace, peer: Peer) -> int:
    return 1 if arguments.one_at_a_time else peer.batch_size


def without_loops(workload: Workload, model: str) -> Workload:
    """Repetition is easy to draft, so rows on which the model loops favour an engine that speculates."""
    completions = common.make_engine(workload, model).generate(workload.rows)
    rows = [row for row, done in zip(workload.rows, completions, strict=True) if done.status != "looping"]
    if not rows:
        sys.exit(f"The model loops on every row of {workload.name}. Raise --rows.")
    return replace(workload, rows=rows)


def compare(arguments: argparse.Namespace, workload: Workload, gguf: Path) -> None:
    """Print a row of the table. The engines take turns, so that a machine that drifts favours none."""
    task = make_task(workload, arguments.model, gguf)
    ours = []
    theirs: dict[str, list[Measurement]] = {name: [] for name in arguments.peers}
    for _ in range(arguments.repeats):
        ours.append(measure_redraft(arguments, workload))
        for name, runs in theirs.items():
            runs.append(measure_peer(arguments, PEERS[name], task))

    cells = [spread(speeds(ours))]
    for runs in theirs.values():
        cells += [spread(speeds(runs)), f"{median(speeds(ours)) / median(speeds(runs)):.2f}"]
    at_limit = " / ".join(str(runs[0].rows_at_limit) for runs in (ours, *theirs.values()))
    show(f"`{workload.name}`", len(workload.rows), *cells, at_limit)


def speeds(runs: Sequence[Measurement]) -> list[float]:
    return [run.tokens_per_second for run in runs]


def describe(arguments: argparse.Namespace) -> None:
    print(f"Output tokens a second with {arguments.model}, greedy, without loading.")
    settings = "one worker with one row in flight" if arguments.one_at_a_time else "its default settings"
    print(f"Redraft: {settings}, but with sampling.stop_loops off, because no peer stops loops.")
    for name in arguments.peers:
        print(f"{name}: {PEERS[name].description}; rows in flight: {rows_in_flight(arguments, PEERS[name])}.")
    print()


def write_model(model: str, gguf: Path) -> None:
    from testbed.gguf_writer import write_gguf  # needs the gguf package

    try:
        write_gguf(model, gguf)
    except ValueError as error:
        sys.exit(str(error))


def main() -> None:
    options = common.parser(__doc__, common.SIX_WORKLOADS)
    options.add_argument("--peers", nargs="+", choices=PEERS, default=["llama.cpp"])
    options.add_argument("--rows", type=common.count, help="only the first so many of each workload")
    options.add_argument("--one-at-a-time", action="store_true", help="one row in flight, in every engine")
    options.add_argument("--without-loops", action="store_true", help="leave out the rows on which the model loops")
    arguments = options.parse_args()
    arguments.peers = list(dict.fromkeys(arguments.peers))
    for name in arguments.peers:
        for requirement in PEERS[name].needs:
            if not requirement.is_met():
                sys.exit(f"The peer {name} needs {requirement.name}. {requirement.remedy} Or compare with --peers hf.")
    workloads = common.chosen_workloads(arguments, arguments.rows)

    with tempfile.TemporaryDirectory() as scratch:
        gguf = Path(scratch, "model.gguf")
        if any(GGUF in PEERS[name].needs for name in arguments.peers):
            write_model(arguments.model, gguf)
        describe(arguments)
        beside = [title for name in arguments.peers for title in (name, "ratio")]
        show_header("workload", "rows", "Redraft", *beside, "rows at the limit, by engine")
        for workload in workloads:
            if arguments.without_loops:
                workload = in_own_process(without_loops, workload, arguments.model)
            compare(arguments, workload, gguf)


if __name__ == "__main__":
    main()
