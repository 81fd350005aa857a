"""How fast JSON Lines and CSV are read: the scan that plans a run and the staging that follows, in CPU time."""

import argparse
import csv
import io
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pipeline import Job
from pipeline.input.discovery import discover_input
from pipeline.input.sharding import match_input
from pipeline.input.staging import stage_input, with_packs
from pipeline.storage.files import locate

from .common import count, show, show_header, spread

Rows = list[dict[str, Any]]

_MB = 10**6
_DISTINCT_BYTES = 8 * _MB  # then a file repeats itself, too far apart for compression to gain from it


def make_rows(words_per_row: int) -> Rows:
    """Texts of made-up words, of which a few are frequent, with accents, quotes, commas and line breaks."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlucmfwyp", k=chance.randint(2, 9))) for _ in range(20_000)]
    words[20:24] = ["café,", '"so"', "end.\n", "it\u2019s"]
    stream = chance.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=_DISTINCT_BYTES // 6)
    texts = (" ".join(stream[at : at + words_per_row]) for at in range(0, len(stream), words_per_row))
    return [{"id": at, "day": "2024-05-17", "score": at % 97 / 8, "text": text} for at, text in enumerate(texts)]


def as_json_lines(rows: Rows) -> str:
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def as_csv(rows: Rows) -> str:
    csv.writer(text := io.StringIO()).writerows(row.values() for row in rows)
    return text.getvalue()


def inputs() -> Iterator[tuple[str, str, str, str]]:
    """For each file: its description, its name, its header and its rows."""
    long, short = make_rows(330), make_rows(16)
    header = ",".join(long[0]) + "\r\n"
    yield "JSON Lines, rows of 2 KB", "a.jsonl", "", as_json_lines(long)
    yield "JSON Lines, rows of 160 bytes", "a.jsonl", "", as_json_lines(short)
    yield "CSV, rows of 2 KB", "a.csv", header, as_csv(long)
    yield "CSV, rows of 120 bytes", "a.csv", header, as_csv(short)
    mixed = [row | {"id": str(row["id"])} if row["id"] % 2 else row for row in short]
    yield "JSON Lines, rows of 160 bytes, a key of mixed types", "a.jsonl", "", as_json_lines(mixed)


def cpu_seconds(work: Callable[[], Any]) -> tuple[Any, float]:
    """Of all threads."""
    started = time.process_time()
    return work(), time.process_time() - started


def measure(file: Path) -> tuple[float, float]:
    """The seconds of the scan, and of staging."""
    with tempfile.TemporaryDirectory() as output:
        values = {"input.paths": [file], "output.path": output, "model.name": "a/b", "prompt.user": "{text}"}
        job = Job.load(None, values)
        found, scan_seconds = cpu_seconds(lambda: discover_input(job))
        files = with_packs(match_input(job, None, found).files, {0}, locate(output))
        _, stage_seconds = cpu_seconds(lambda: stage_input(files, locate(output)))
    return scan_seconds, stage_seconds


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--megabytes", type=count, default=100, help="of each file, about")
    options.add_argument("--repeats", type=count, default=3)
    arguments = options.parse_args()
    show_header("input", "scan (MB/s)", "staging (MB/s)", "both (MB/s)")
    for description, name, header, text in inputs():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / name
            rows = text.encode()
            file.write_bytes(header.encode() + rows * max(1, round(arguments.megabytes * _MB / len(rows))))
            megabytes = file.stat().st_size / _MB
            runs = [measure(file) for _ in range(arguments.repeats)]
        columns = zip(*((scan, stage, scan + stage) for scan, stage in runs), strict=True)
        show(description, *(spread([megabytes / seconds for seconds in column]) for column in columns))


if __name__ == "__main__":
    main()
