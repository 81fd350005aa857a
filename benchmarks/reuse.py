"""What reuse and shared prefixes save, from whole runs at default settings. Speeds leave out the loading."""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq

from pipeline import Job
from pipeline.cache.publish import Change, Contribution, publish
from pipeline.cache.results import Results, encode_record
from pipeline.cache.versions import PinnedVersion, Source
from pipeline.cluster.executor import map_here
from pipeline.commands.cache.manage import open_store
from pipeline.ngram.passages import Passages
from pipeline.requests import FinishReason, Generation
from pipeline.worker.reuse import KnownResults
from testbed.workloads import Workload

from . import common
from .common import show, show_header, spread

_CHANGED = 0.05  # of the paragraphs
_STORED_TOKENS = 24  # of each generated result
_VARIANTS = {
    "faq": "{text}\n\nWrite questions and answers about the text above.",
    "summary": "{text}\n\nSum up the text above.",
    "lesson": "{text}\n\nExplain the text above to a child.",
    "table": "{text}\n\nPut the facts of the text above in a table.",
}
Summary = dict[str, Any]


def run(workload: Workload, model: str, folder: Path, overrides: dict[str, Any]) -> Summary:
    """The run's summary, with its `texts` and the `seconds` of the whole command."""
    started = time.perf_counter()
    summary = common.run_job(common.make_job(workload, model, folder, overrides), folder)
    seconds = time.perf_counter() - started
    return summary | {"seconds": seconds, "texts": pq.read_table(folder / "run")["output"].to_pylist()}


def equal(first: list[str], second: list[str]) -> str:
    return f"{sum(one == other for one, other in zip(first, second, strict=True))} of {len(first)}"


def a_night_later(documents: list[list[str]]) -> list[list[str]]:
    """With some paragraphs edited, some inserted and some removed, a third each."""
    random = Random(0)
    places = [(number, at) for number, document in enumerate(documents) for at in range(len(document))]
    later = [[[paragraph] for paragraph in document] for document in documents]
    for turn, (number, at) in enumerate(random.sample(places, round(_CHANGED * len(places)))):
        paragraph = documents[number][at]
        edited = f"{paragraph} This was revised in week {turn}."
        inserted = f"From week {turn} on, this applies too. {random.choice(random.choice(documents))}"
        later[number][at] = [[edited], [paragraph, inserted], []][turn % 3]
    return [[paragraph for place in document for paragraph in place] for document in later]


def second_night(arguments: argparse.Namespace, scratch: Path) -> None:
    history = common.chosen_workload(arguments, "history").first(arguments.rows)
    by_source = defaultdict(list)
    for row in history.rows:
        by_source[row["source_doc"]].append(row["text"])
    documents = list(by_source.values())
    job = {"chunking.by": "paragraph", "cache.url": scratch / "cache", "limits.max_failed_fraction": 1}

    def night(name: str, paragraphs: list[list[str]], overrides: dict[str, Any]) -> Summary:
        rows = [{"text": "\n\n".join(document)} for document in paragraphs]
        return run(replace(history, rows=rows), arguments.model, scratch / name, job | overrides)

    first = night("first", documents, {})
    without = night("without", a_night_later(documents), {"cache.reuse": False, "cache.read_only": True})
    second = night("second", a_night_later(documents), {})
    print(f"{len(history.rows):,} paragraphs in {len(documents)} documents.\n")
    show_header("run", "seconds", "with loading", "tokens computed", "the second night is faster by")
    for name, own in ("first night", first), ("second, reuse off", without), ("second", second):
        computed = 1 - own["reused_tokens"] / (own["prompt_tokens"] + own["output_tokens"])
        gain = own["generate_seconds"] / second["generate_seconds"]
        show(name, f"{own['generate_seconds']:.1f}", f"{own['seconds']:.1f}", f"{computed:.1%}", f"{gain:.1f}")
    print(f"\nEqual texts: {equal(second['texts'], without['texts'])}.\n")


def fill_store(job: Job, count: int) -> PinnedVersion:
    generation = Generation(0, np.arange(_STORED_TOKENS, dtype=np.int32), FinishReason.END_TOKEN)
    sizes = [min(100_000, count - start) for start in range(0, count, 100_000)]
    results = Results.join([Results.of([encode_record(os.urandom(16), generation) for _ in range(n)]) for n in sizes])
    source = Source(id="generated", kind="import", label="generated", written_at=time.time())
    store, _ = open_store(job, writes=True)
    version = publish(store, Change("fill", lambda _: [Contribution.of(source, Passages.of([]), results)]), map_here)
    assert version and version.sources[0].results == count
    return store.pinned(version)


def open_and_search(pinned: PinnedVersion) -> tuple[float, float, float]:
    """The seconds until it is ready, those of a search, and the bytes that the process doesn't share afterwards."""

    def private_bytes() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before = private_bytes()
    started = time.perf_counter()
    known = KnownResults(pinned)
    opened = time.perf_counter()
    assert known.cache_version and not any(known.find(os.urandom(16), 0) for _ in range(10_000))
    return opened - started, (time.perf_counter() - opened) / 10_000, private_bytes() - before


def large_store(arguments: argparse.Namespace, scratch: Path) -> None:
    workload = common.chosen_workload(arguments, "plain").first(arguments.rows)
    cache = {"cache.url": scratch / "large", "cache.max_mb": 16000}
    job = common.make_job(workload, arguments.model, scratch / "fill", cache)
    pinned = common.in_own_process(fill_store, job, arguments.results)
    print(f"{arguments.results:,} results in {pinned.version.size / 2**20:,.0f} MB.\n")
    show_header("process on the node", "seconds until ready", "µs a search", "private MB")
    for name in "the first, which checks the file", "a later one":
        ready, search, private = common.in_own_process(open_and_search, pinned)
        show(name, f"{ready:.3f}", f"{1e6 * search:.0f}", f"{private / 2**20:.1f}")

    runs: dict[bool, list[Summary]] = {True: [], False: []}
    for repeat in range(arguments.repeats):
        for reuse in (True, False) if repeat % 2 else (False, True):
            overrides = cache | {"cache.read_only": True, "cache.reuse": reuse}
            runs[reuse].append(run(workload, arguments.model, scratch / f"{reuse}-{repeat}", overrides))
    on, off = ([own["output_tokens"] / own["generate_seconds"] for own in runs[reuse]] for reuse in (True, False))
    print(f"\nWith nothing to reuse: {spread(on)} tokens a second, and {spread(off)} with reuse off.")
    print(f"That is {median(on) / median(off):.3f} of the speed.")
    print(f"Equal texts: {equal(runs[True][0]['texts'], runs[False][0]['texts'])}.\n")


def several_rewrites(arguments: argparse.Namespace, scratch: Path) -> None:
    workload = replace(common.chosen_workload(arguments, "long").first(arguments.rows), max_new_tokens=64)
    job = {"sampling.temperature": 0.7}
    alone = [
        run(workload, arguments.model, scratch / f"{name}-{seed}", job | {"prompt.user": user, "sampling.seed": seed})
        for name, user in _VARIANTS.items()
        for seed in range(2)
    ]
    several = {"prompt.user": None, "prompt.variants": _VARIANTS, "sampling.n": 2}
    together = run(workload, arguments.model, scratch / "all", job | several)
    apart = sum(own["generate_seconds"] for own in alone)
    show_header("four variants, two samples", "prefill tokens", "seconds")
    show("one rewrite", f"{alone[0]['prefill_tokens']:,}", f"{alone[0]['generate_seconds']:.1f}")
    show("eight runs", f"{sum(own['prefill_tokens'] for own in alone):,}", f"{apart:.1f}")
    show("one run", f"{together['prefill_tokens']:,}", f"{together['generate_seconds']:.1f}")
    print(
        f"\n{together['prefill_tokens'] / alone[0]['prefill_tokens']:.2f} times the prefill of one rewrite, and "
        f"{apart / together['generate_seconds']:.1f} times the speed of eight runs. "
        f"First samples equal to the lone prompt's: {equal(together['texts'][:: len(alone)], alone[0]['texts'])}.\n"
    )


def main() -> None:
    parts = {"nights": second_night, "store": large_store, "variants": several_rewrites}
    options = common.parser(__doc__, [])
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options.add_argument("--rows", type=common.count, help="only the first so many of each workload")
    options.add_argument("--results", type=common.count, default=10_000_000, help="in the generated store")
    arguments = options.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](arguments, Path(scratch))


if __name__ == "__main__":
    main()
