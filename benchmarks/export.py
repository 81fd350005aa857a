"""The peak memory of `redraft export` in each format, on a finished run that is generated without a model."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline import Job

from .common import count, in_own_process, show, show_header

_MB = 10**6
_DISTINCT_TEXTS = 200_000  # too many for compression to gain from their repeating
_EXPORTS = {
    "parquet folder": ["rows", "--format", "parquet", "--card"],
    "parquet file": ["rows.parquet"],
    "jsonl": ["rows.jsonl"],
    "jsonl.gz": ["rows.jsonl.gz"],
    "jsonl.zst": ["rows.jsonl.zst"],
    "csv": ["rows.csv"],
}


def make_run(folder: Path, rows: int, shard_rows: int, in_json: bool) -> None:
    """Texts of about 200 bytes. One row in fifty is flagged, and one in a thousand is cut off."""
    from pipeline.cluster.placement import WorkerLayout
    from pipeline.driver.plan import plan_run
    from pipeline.output.parts import footer_of, with_results
    from pipeline.output.stats import ShardStats
    from pipeline.rewrite.completion import Completion
    from pipeline.storage.parquet import ParquetBuffer
    from testbed.stand_in import model_folder

    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlucmfwyp", k=chance.randint(2, 9))) for _ in range(20_000)]
    texts = [" ".join(chance.choices(words, k=30)) for _ in range(_DISTINCT_TEXTS)]
    answers = [json.dumps({"title": text[:180], "tags": text.split()[-2:]}) for text in texts] if in_json else texts
    sources, outputs = pa.array(texts), pa.array(answers[::-1])

    def input_rows(start: int, stop: int) -> pa.Table:
        ids = np.arange(start, stop)
        return pa.table({"id": ids, "text": sources.take(ids % _DISTINCT_TEXTS)})

    with pq.ParquetWriter(folder / "in.parquet", input_rows(0, 0).schema) as writer:
        for start in range(0, rows, 100_000):
            writer.write_table(input_rows(start, min(rows, start + 100_000)))
    values = {"input.paths": [folder / "in.parquet"], "output.path": folder / "run", "workers.shard_rows": shard_rows}
    values |= {
        "model.name": model_folder(folder),
        "prompt.user": "{text}",
        "checks.parses": "json" if in_json else None,
    }
    plan = plan_run(Job.load(None, values))
    manifest = plan.manifest(WorkerLayout(1, 1, 0, 1))
    plan.folder.write_manifest(manifest)

    done = [
        Completion(text="", status="ok" if row % 1000 else "truncated", flags=() if row % 50 else ("numbers",))
        for row in range(1, shard_rows + 1)
    ]
    results = with_results(input_rows(0, shard_rows), done, [("", 0)] * shard_rows, "output", False)
    every = []
    for shard, [(_, start, stop)] in enumerate(manifest.shards):
        ids = np.arange(start, stop)
        places = [pa.repeat("in.parquet", len(ids)), ids, np.zeros(len(ids), np.int32)]
        columns = dict(zip(results.column_names, results[: len(ids)].columns, strict=True))
        columns |= {"id": ids, "text": input_rows(start, stop)["text"], "output": outputs.take(ids % _DISTINCT_TEXTS)}
        columns["output_source"] = pa.StructArray.from_arrays(places, ["file", "row", "settings"])
        stats = ShardStats(shard=shard, rows_by_status={"ok": len(ids)})
        data = ParquetBuffer(pa.table(columns)).finish(footer_of(manifest.run_id, stats))
        Path(plan.folder.part(shard).path).write_bytes(data)
        every.append(ShardStats.from_columns(stats.to_columns() | {"part_bytes": len(data)}))
    plan.folder.write_stats_table(manifest.run_id, every)
    plan.folder.mark_complete()


def measure(folder: Path, name: str, *options: str) -> tuple[int, float, float, float]:
    """The rows written, the command's peak memory in MB, its CPU seconds, and the MB on disk."""
    target = folder / "exported" / name
    command = [sys.executable, "-m", "pipeline", "export", str(folder / "run"), "--to", str(target), *options, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The export to {name} failed.")
    size = sum(file.stat().st_size for file in target.parent.rglob("*") if file.is_file())
    shutil.rmtree(target.parent)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(printed)["rows"], peak / _MB, usage.ru_utime + usage.ru_stime, size / _MB


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rows", type=count, default=10_000_000, help="at the default, it needs 15 GB in TMPDIR")
    options.add_argument("--shard-rows", type=count, default=16384, help="a GPU's shards have 16384, and a CPU's 256")
    options.add_argument("--formats", nargs="+", choices=_EXPORTS, default=list(_EXPORTS))
    options.add_argument("--json-answers", action="store_true", help="answers in JSON, whose fields become columns")
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # In another process, because a child's peak starts at its parent's.
        in_own_process(make_run, Path(folder), arguments.rows, arguments.shard_rows, arguments.json_answers)
        show_header("format", "rows", "peak memory (MB)", "CPU time (s)", "size (MB)")
        for format in arguments.formats:
            show(format, *(f"{figure:,.0f}" for figure in measure(Path(folder), *_EXPORTS[format])))


if __name__ == "__main__":
    main()
