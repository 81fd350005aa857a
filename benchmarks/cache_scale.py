"""A static level of 1, 10 and 100 million generated tokens: building it, opening it, sharing it, looking up in it."""

import argparse
import math
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numba
import numpy as np
import psutil

from pipeline.cache.fetch import open_segments
from pipeline.cache.material import material_of
from pipeline.cache.publish import Change, publish
from pipeline.cache.store import Store
from pipeline.cache.versions import PinnedVersion, Source
from pipeline.cluster.start import connect
from pipeline.config.sections import Cache
from pipeline.config.speculation import Speculation
from pipeline.drafting.protocol import DraftPrices, History
from pipeline.drafting.registry import make_chain
from pipeline.ngram.levels import Levels
from pipeline.ngram.matches import MOST_MATCHES
from pipeline.ngram.passages import BORDER, DEPTH, START, Passages
from pipeline.ngram.static import find_in_static

from .processes import alone
from .workloads import show, show_header

VOCABULARY, ROW, LEAD, BATCH = 50_000, 128, 8, 512


@numba.njit
def generate(rows: int, seed: int) -> np.ndarray:
    """[rows, ROW] passages of phrases. Words and phrases both follow Zipf's law, so n-grams repeat as in real text."""
    np.random.seed(seed)
    tokens = np.empty(rows * ROW + 16, np.int32)
    at = 0
    while at < rows * ROW:
        state = int(20_000_000 ** np.random.random())
        for _ in range(2 + state % 11):
            state = (state * 6364136223846793005 + 1442695040888963407) & (2**63 - 1)
            tokens[at] = int(VOCABULARY ** ((state >> 20) / 2**43))
            at += 1
    table = tokens[: rows * ROW].reshape(rows, ROW)
    table[:, 0], table[:, LEAD - 1] = BORDER, START
    return table


def build(folder: str, tokens: int) -> tuple[PinnedVersion, float, int]:
    """The version, the seconds that it took, and the builder's peak memory beyond what it began with."""
    store = Store(Cache(url=folder, domain=str(tokens), max_mb=4000), "0" * 16)
    with connect(None) as cluster:
        from pipeline.cluster.executor import map_on

        def add(store: Store, rows: int) -> Any:
            sizes, leads, counts = (np.full(rows, value, np.int32) for value in (ROW, LEAD, 0))
            source = Source(id="generated", kind="corpus", label="generated", written_at=time.time())
            material = material_of(source, Passages(generate(rows, 0).ravel(), sizes, leads, counts))
            started = time.perf_counter()
            version = publish(store, Change("build", lambda _: [material]), map_on(cluster))
            return version, time.perf_counter() - started

        add(Store(Cache(url=folder, domain=f"warm-up-{tokens}"), "0" * 16), 100)
        before = psutil.Process().memory_info().rss
        version, seconds = add(store, tokens // (ROW - LEAD))
    return store.pinned(version), seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


@numba.njit
def look_up(table: np.ndarray, patterns: np.ndarray) -> int:
    matches, found = np.zeros((MOST_MATCHES, 2), np.int64), 0
    for pattern in patterns:
        found += find_in_static(table, pattern, matches)
    return found


def lookup_times(levels: Levels, seed: int) -> tuple[float, float]:
    """Microseconds for one search, and for all of a row's drafting in a step. No row is looked up twice."""
    rows = generate(100 * BATCH, seed)
    patterns = np.ascontiguousarray(rows[:, 60 : 60 - DEPTH : -1])
    look_up(levels.static, patterns[:1])
    started = time.perf_counter()
    look_up(levels.static, patterns)
    search = (time.perf_counter() - started) / len(rows)

    chain, slots, seconds = make_chain(Speculation(), BATCH, levels), np.arange(BATCH, dtype=np.int32), []
    lengths, prompts, starts, depths = (np.full(BATCH, value, np.int32) for value in (80, 20, 0, 32))
    for batch in np.split(rows[:, LEAD:], 100):
        history = History(batch.copy(), lengths, prompts, starts)
        chain.begin(history, slots)
        started = time.perf_counter()
        chain.draft(history, slots, depths, DraftPrices())
        seconds.append(time.perf_counter() - started)
    return 1e6 * search, 1e6 * median(seconds) / BATCH


def touched(pinned: PinnedVersion) -> Levels:
    segments = open_segments(pinned)
    for array in segments[0].parts.values():
        array.ravel()[::1024].sum()
    return Levels(0, segments)


def hold(pinned: PinnedVersion, barrier: Any) -> None:
    levels = touched(pinned)
    barrier.wait()
    barrier.wait()
    del levels


def shared_bytes(pinned: PinnedVersion) -> int:
    """The memory that two processes take for the segment, once each has read all of it."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3)
    workers = [context.Process(target=hold, args=(pinned, barrier)) for _ in range(2)]
    for worker in workers:
        worker.start()
    barrier.wait()
    maps = [entry for worker in workers for entry in psutil.Process(worker.pid).memory_maps()]
    barrier.wait()
    return sum(entry.pss for entry in maps if entry.path.endswith(".segment"))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--millions", nargs="+", type=int, default=[1, 10, 100])
    sizes = [millions * 10**6 for millions in options.parse_args().millions]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = str(Path(folder, "node"))
        show_header(
            "tokens",
            "build",
            "for each n log2 n",
            "builder's memory",
            "bytes a token",
            "first open",
            "open",
            "two workers",
        )
        versions = []
        for tokens in sizes:
            pinned, seconds, memory = alone(build, folder, tokens)
            opens = []
            for _ in range(2):
                started = time.perf_counter()
                open_segments(pinned)
                opens.append(f"{time.perf_counter() - started:.3f} s")
            size, share = pinned.version.size, shared_bytes(pinned) / pinned.version.size
            pace = f"{1e9 * seconds / (tokens * math.log2(tokens)):.1f} ns"
            show(
                f"{tokens:,}",
                f"{seconds:.1f} s",
                pace,
                f"{memory / 2**20:,.0f} MB",
                f"{size / tokens:.2f}",
                *opens,
                f"{share:.2f} x the file",
            )
            versions.append(pinned)
        levels = [touched(pinned) for pinned in versions]
        times = np.median([[lookup_times(own, seed) for own in levels] for seed in range(1, 6)], 0)
        print()
        show_header("tokens", "one search", "ratio", "a row's whole draft", "ratio")
        for tokens, (search, draft) in zip(sizes, times, strict=True):
            show(
                f"{tokens:,}",
                f"{search:.2f} µs",
                f"{search / times[0, 0]:.2f}",
                f"{draft:.2f} µs",
                f"{draft / times[0, 1]:.2f}",
            )


if __name__ == "__main__":
    main()
