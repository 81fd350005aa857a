"""Times the native engine on a GPU, with random weights in the shapes of published models.

It needs no network, Ray or data. Each result is printed as it comes. The parts run in a child process, so one that
fails, crashes or hangs costs only its own result.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

from pipeline.errors import RedraftError

from .task import SHAPES, Part, Task, show

_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # what Qwen3's makers recommend
_LOAD_SECONDS = 240  # the most for a part that compiles kernels or loads a model
_TIMED_SHARE = 0.4  # of a part's share of the time that is left; the rest is for loading and warming up


LOAD = Part("load", ".engine.describe_load")
PARTS = [
    Part("attention", ".attention.measure"),
    LOAD,
    Part("greedy", ".engine.throughput"),
    Part("sampled", ".engine.throughput", {"sampling": _SAMPLED}),
    Part("greedy, checks beside the step", ".engine.throughput", {"checks": True}),
    Part("greedy, drafts, 5% of tokens edited", ".engine.throughput", {"drafts": True, "edited": 0.05}),
    Part("greedy, drafts, 30% edited", ".engine.throughput", {"drafts": True}),
    Part(
        "sampled, drafts and checks, 30% edited",
        ".engine.throughput",
        {"drafts": True, "sampling": _SAMPLED, "checks": True},
    ),
    Part("step", ".engine.step_times"),
]


class Child:
    """A process that keeps its loaded model from one part to the next."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid).result()

    def run(self, part: Part, task: Task, seconds: float, timeout: float) -> None:
        self._pool.submit(part.run, task, seconds).result(timeout)

    def close(self) -> None:
        for process in multiprocessing.active_children():
            if process.pid == self._pid:
                process.kill()
        self._pool.shutdown()


def run_parts(tasks: list[Task], most_seconds: float, deadline: float) -> int:
    """Returns how many parts gave no result."""
    missing = 0
    for at, task in enumerate(tasks):
        print(f"\n{task.name}: {task.tokens_in} tokens in, {task.tokens_out} out", flush=True)
        child = None
        for done, part in enumerate(PARTS):
            left = deadline - time.monotonic()
            if left <= 0:
                show(part.label, "SKIPPED: the time is up; raise --minutes")
                missing += 1
                continue
            seconds = min(most_seconds, _TIMED_SHARE * left / (len(PARTS) * (len(tasks) - at) - done))
            timeout = min(left, 3 * seconds + (60 if child and part != LOAD else _LOAD_SECONDS))
            child = child or Child()
            try:
                child.run(part, task, seconds, timeout)
            except Exception as error:
                _report(part, error, timeout)
                child.close()  # after some of CUDA's errors, a process can't use the GPU again
                child = None
                missing += 1
                if part == LOAD:  # the later parts would each load again
                    missing += len(PARTS) - done - 1
                    break
        if child:
            child.close()
    return missing


def _report(part: Part, error: Exception, timeout: float) -> None:
    if isinstance(error, TimeoutError):
        show(part.label, f"FAILED: no result within {timeout:.0f} s")
    elif isinstance(error, ModuleNotFoundError):
        show(part.label, f"FAILED: it needs the package {error.name}; pip install it")
    else:
        show(part.label, f"FAILED: {type(error).__name__}: {error}")
        if not isinstance(error, RedraftError):
            traceback.print_exception(error.__cause__ or error)


def positive(typed: str) -> float:
    if not float(typed) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0; got {typed}")
    return float(typed)


def count(typed: str) -> int:
    return int(positive(str(int(typed))))


def main() -> None:
    started = time.monotonic()
    options = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    options.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-4b", "smollm2-1.7b"])
    options.add_argument("--tokens-in", type=count, default=500, help="of a prompt, on average")
    options.add_argument("--tokens-out", type=count, default=400)
    options.add_argument("--rows", type=count, help="in flight; by default as in a job")
    options.add_argument("--seconds", type=positive, default=10, help="that each throughput is timed for, at most")
    options.add_argument("--minutes", type=positive, default=7.8, help="after which the run ends")
    arguments = options.parse_args()
    tasks = [Task(name, arguments.tokens_in, arguments.tokens_out, arguments.rows) for name in arguments.shapes]
    missing = run_parts(tasks, arguments.seconds, started + 60 * arguments.minutes)
    total = len(tasks) * len(PARTS)
    print(f"\n{total - missing} of {total} parts gave a result, in {time.monotonic() - started:.0f} s.")
    sys.exit(bool(missing))


if __name__ == "__main__":
    main()
