"""The time and size of a report on a very large run, whose folder is made up.

python -m benchmarks.report_scale FOLDER --rows 1000000 --shards 4000
"""

import argparse
import random
import resource
import time
from datetime import date
from pathlib import Path

import pyarrow as pa

from pipeline.commands.report.command import write_report
from pipeline.output.folder import OutputFolder
from pipeline.output.identity import Settings
from pipeline.output.manifest import Manifest, PlannedFile, Span, encode_schema
from pipeline.output.parts import footer_of, with_results
from pipeline.output.stats import shard_statistics
from pipeline.output.status import finished_statistics
from pipeline.rewrite.completion import Completion
from pipeline.storage.parquet import to_bytes

_WORDS = ["the", "party", "shall", "pay", "each", "invoice", "within", "thirty", "days", "of", "written", "notice"]
_FLAGS = ("length", "numbers", "preamble", "refusal")


def make_run(path: Path, rows: int, shards: int, workers: int) -> None:
    """Every part has the same rows, and times of its own. Without a table of statistics, as after a crash."""
    chance, size, folder = random.Random(0), rows // shards, OutputFolder(str(path))
    texts = [" ".join(chance.choices(_WORDS, k=100)) for _ in range(size)]
    completions = [
        Completion(
            text=text.replace("shall", "must"),
            status="ok" if row % 40 else "truncated",
            flags=() if row % 9 else (_FLAGS[row % len(_FLAGS)],),
            tokens=tuple(range(110)),
            prompt_tokens=130,
            steps=40,
            drafted_by_strategy={"suffix": 100},
            accepted_by_strategy={"suffix": 70},
            seconds_by_phase={"forward": 0.1},
        )
        for row, text in enumerate(texts)
    ]
    kept = pa.table({"text": texts})
    table = with_results(kept, completions, [("a.parquet", row) for row in range(size)], "output", False)
    facts = {"device": "cuda:0", "cache_version": None, "read_seconds": 0.1, "write_seconds": 0.1}
    common = shard_statistics(completions, 0.0, **facts)
    for shard in range(shards):
        started = time.time() + 25 * (shard // workers) + chance.uniform(0, 10)
        own = {"shard": shard, "worker": f"node/worker-{shard % workers}", "attempts": 1 + (chance.random() < 0.003)}
        own |= {"started_at": started, "finished_at": started + chance.uniform(25, 40)}
        folder.part(shard).publish(to_bytes(table, footer_of("run", common | own).copy))
    total = size * shards
    manifest = Manifest(
        run_id="run",
        job={"model": {"name": "a made-up model"}},
        settings=(Settings(decisive={"output.column": "output"}, date=date.today()),),
        fields=("text",),
        kept_columns=encode_schema(kept.schema),
        files=(PlannedFile(name="a.parquet", url="", rows=total, planned_rows=total, size=0, stamp="", digest=""),),
        shards=tuple((Span(0, start, start + size),) for start in range(0, total, size)),
    )
    folder.write_manifest(manifest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the run and the page")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--shards", type=int, default=4000)
    parser.add_argument("--workers", type=int, default=64)
    options = parser.parse_args()
    run = options.folder / "run"
    make_run(run, options.rows, options.shards, options.workers)

    def measure(label: str) -> None:
        started = time.perf_counter()
        result = write_report(run, options.folder / "report.html")
        print(f"{label}: {time.perf_counter() - started:.1f} s, {result['html_bytes'] / 1000:.0f} KB")

    print(f"{options.rows:,} rows in {options.shards:,} shards")
    measure("unfinished, from the parts' footers")
    folder = OutputFolder(str(run))
    manifest = folder.read_manifest()
    assert manifest
    folder.write_table(manifest.run_id, finished_statistics(folder, manifest).values())
    folder.mark_complete()
    measure("finished")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
