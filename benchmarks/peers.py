"""`redraft run` at its default settings beside OpenVINO, llama.cpp or transformers, on the same rows and cores."""

import argparse
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pyarrow.parquet as pq

from testbed.workloads import Workload

from . import common
from .common import in_own_process, show, show_header, spread
from .limit import arithmetic_of, measure_peak
from .peer_engines import (
    Task,
    Timed,
    make_task,
    run_llama_library,
    run_llama_server,
    run_openvino,
    run_transformers,
    shared_prefix_length,
)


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
    run: Callable[..., Timed]
    batch_size: int
    description: str
    needs: tuple[Requirement, ...] = ()
    modes: dict[str, dict[str, bool]] = field(default_factory=lambda: {"": {}})  # by name, more arguments for `run`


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
    "openvino": Peer(
        run_openvino,
        64,
        "OpenVINO GenAI with float16 weights and continuous batching",
        (OPENVINO, GGUF),
        {"without lookup": {"lookup": False}, "with lookup": {"lookup": True}},
    ),
}
OTHER_VERSION = "other version"


class Measurement(NamedTuple):
    output_tokens: list[int]  # of each row
    seconds: float
    rows_at_limit: int

    @property
    def speed(self) -> float:
        return sum(self.output_tokens) / self.seconds


class Contender:
    """An engine's runs on one workload. Each mode gets one, and only the fastest mode gets more."""

    def __init__(self, modes: dict[str, Callable[[], Measurement]]) -> None:
        self._modes = modes
        self._runs: dict[str, list[Measurement]] = {mode: [] for mode in modes}

    def measure(self) -> None:
        for mode, measure in self._modes.items():
            self._runs[mode].append(measure())
        fastest = max(self._modes, key=lambda mode: self._runs[mode][0].speed)
        self._modes = {fastest: self._modes[fastest]}

    @property
    def runs(self) -> list[Measurement]:
        """Those of the mode with the best median, which may be one that was dropped."""
        return max(self._runs.values(), key=median_speed)

    def __str__(self) -> str:
        return "; ".join(f"{spread([run.speed for run in runs])} {mode}".strip() for mode, runs in self._runs.items())


def median_speed(runs: Sequence[Measurement]) -> float:
    return median(run.speed for run in runs)


def measure_redraft(arguments: argparse.Namespace, workload: Workload, checkout: Path | None = None) -> Measurement:
    # No peer stops a row that repeats itself, so Redraft mustn't either, or they would write different tokens.
    overrides: dict[str, object] = {"sampling.stop_loops": False}
    if checkout is None:  # nor does a peer reuse the result of an equal row
        overrides["cache.reuse"] = False
    if arguments.one_at_a_time:
        overrides |= {"workers.count": 1, "workers.batch_size": 1}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        summary = common.run_job(common.make_job(workload, arguments.model, folder, overrides), folder, checkout)
        stats = pq.read_table(folder / "run", columns=["output_stats"])["output_stats"].to_pylist()
    output_tokens = [row["output_tokens"] for row in stats]
    return Measurement(output_tokens, summary["generate_seconds"], summary["rows_by_status"].get("truncated", 0))


def measure_peer(arguments: argparse.Namespace, peer: Peer, task: Task, options: dict[str, bool]) -> Measurement:
    outputs, seconds = in_own_process(partial(peer.run, **options), task, rows_in_flight(arguments, peer))
    at_limit = sum(len(output) >= task.max_new_tokens and output[-1] != task.end_token for output in outputs)
    return Measurement([len(output) for output in outputs], seconds, at_limit)


def rows_in_flight(arguments: argparse.Namespace, peer: Peer) -> int:
    return 1 if arguments.one_at_a_time else peer.batch_size


def without_loops(workload: Workload, model: str) -> Workload:
    """Repetition is easy to draft, so rows on which the model loops favour an engine that speculates."""
    completions = common.make_engine(workload, model).generate(workload.rows)
    rows = [row for row, done in zip(workload.rows, completions, strict=True) if done.status != "looping"]
    if not rows:
        sys.exit(f"The model loops on every row of {workload.name}. Raise --rows.")
    return replace(workload, rows=rows)


def compare(arguments: argparse.Namespace, workload: Workload, gguf: Path, peak: float) -> None:
    """Print a row of the table. The engines take turns, so that a machine that drifts favours none."""
    task = make_task(workload, arguments.model, gguf)
    ours = Contender({"": partial(measure_redraft, arguments, workload)})
    others = [
        Contender({mode: partial(measure_peer, arguments, peer, task, own) for mode, own in peer.modes.items()})
        for peer in map(PEERS.__getitem__, arguments.peers)
    ]
    if arguments.checkout:
        others.append(Contender({"": partial(measure_redraft, arguments, workload, arguments.checkout)}))
    for _ in range(arguments.repeats):
        for contender in ours, *others:
            contender.measure()

    prompt_tokens = [len(prompt) for prompt in task.prompts]
    prefix = shared_prefix_length(task.prompts) if len(task.prompts) > 1 else 0
    arithmetic = arithmetic_of(arguments.model)
    rate = median(arithmetic.of_rows(prompt_tokens, run.output_tokens, prefix) / run.seconds for run in ours.runs)
    cells = [str(ours), f"{rate / peak:.0%}"]
    for other in others:
        cells += [str(other), f"{median_speed(ours.runs) / median_speed(other.runs):.2f}"]
    at_limit = " / ".join(str(contender.runs[0].rows_at_limit) for contender in (ours, *others))
    show(f"`{workload.name}`", len(workload.rows), *cells, at_limit)


def describe(arguments: argparse.Namespace, peak: float) -> None:
    print(f"Output tokens a second with {arguments.model}, greedy, without loading.")
    settings = "one worker with one row in flight" if arguments.one_at_a_time else "its default settings"
    print(f"Redraft: {settings}, but with sampling.stop_loops off, because no peer stops loops.")
    for name in arguments.peers:
        print(f"{name}: {PEERS[name].description}; rows in flight: {rows_in_flight(arguments, PEERS[name])}.")
    if arguments.checkout:
        print(f"{OTHER_VERSION}: the Redraft in {arguments.checkout}, with the same settings.")
    print("A ratio is to the peer's faster mode. Its slower mode runs only once.")
    print(f"The limit is plain decoding's arithmetic at the measured peak of {peak / 1e9:.0f} GFLOP/s.")
    print()


def write_model(model: str, gguf: Path) -> None:
    from testbed.gguf_writer import write_gguf  # needs the gguf package

    try:
        write_gguf(model, gguf)
    except ValueError as error:
        sys.exit(str(error))


def main() -> None:
    options = common.parser(__doc__, common.SIX_WORKLOADS)
    options.add_argument("--peers", nargs="*", choices=PEERS, default=["openvino"])
    options.add_argument("--checkout", type=Path, metavar="FOLDER", help="also time the version of Redraft in it")
    options.add_argument("--one-in", type=common.count, default=1, metavar="N", help="only every Nth row")
    options.add_argument("--rows", type=common.count, help="only the first so many of each workload")
    options.add_argument("--one-at-a-time", action="store_true", help="one row in flight, in every engine")
    options.add_argument("--without-loops", action="store_true", help="leave out the rows on which the model loops")
    arguments = options.parse_args()
    arguments.peers = list(dict.fromkeys(arguments.peers))
    for name in arguments.peers:
        for requirement in PEERS[name].needs:
            if not requirement.is_met():
                sys.exit(f"The peer {name} needs {requirement.name}. {requirement.remedy} Or compare with --peers hf.")
    if arguments.checkout and not (arguments.checkout / "pipeline" / "__main__.py").is_file():
        sys.exit(f"--checkout must be a clone of Redraft, but {arguments.checkout} has no pipeline/__main__.py.")
    workloads = common.chosen_workloads(arguments, arguments.rows)

    with tempfile.TemporaryDirectory() as scratch:
        gguf = Path(scratch, "model.gguf")
        if any(GGUF in PEERS[name].needs for name in arguments.peers):
            write_model(arguments.model, gguf)
        peak = in_own_process(measure_peak)
        describe(arguments, peak)
        names = [*arguments.peers, OTHER_VERSION] if arguments.checkout else arguments.peers
        beside = [title for name in names for title in (name, "ratio")]
        show_header("workload", "rows", "Redraft", "share of the limit", *beside, "rows cut off, by engine")
        for workload in workloads:
            workload = replace(workload, rows=workload.rows[:: arguments.one_in])
            if arguments.without_loops:
                workload = in_own_process(without_loops, workload, arguments.model)
            compare(arguments, workload, gguf, peak)


if __name__ == "__main__":
    main()
