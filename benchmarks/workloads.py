"""The workloads: a folder with NAME.parquet files, and a prompts.json that gives each one's prompt and token limit."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow.parquet as pq

from pipeline import Engine, Job

SIX = ["proofread", "rename", "quote", "plain", "explain", "long"]


def parser(description: str | None, workloads: list[str]) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data", type=Path, default=Path("../shared"), help="holds workloads/ and peers/")
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--workloads", nargs="+", default=workloads)
    options.add_argument("--repeats", type=int, default=3)
    return options


@dataclass(frozen=True)
class Workload:
    name: str
    path: Path
    model: str
    prompt: str
    max_new_tokens: int

    def rows(self, limit: int | None = None) -> list[dict[str, Any]]:
        return pq.read_table(self.path).to_pylist()[:limit]

    def job(self, output: str | Path, overrides: dict[str, Any] | None = None) -> Job:
        values = {
            "input.paths": [self.path],
            "output.path": output,
            "model.name": self.model,
            "prompt.user": self.prompt,
            "sampling.max_new_tokens": self.max_new_tokens,
        }
        return Job.load(None, values | (overrides or {}))

    def engine(self, model: dict[str, Any] | None = None, **sections: Any) -> Engine:
        return Engine(
            {"name": self.model, **(model or {})},
            self.prompt,
            sampling={"max_new_tokens": self.max_new_tokens},
            fields=["text", *(name for name in pq.read_schema(self.path).names if name != "text")],
            **sections,
        )

    def run(self, overrides: dict[str, Any] | None = None, output: Path | None = None) -> dict[str, Any]:
        """The summary of a `redraft run` in a process of its own, with its `tokens_per_second` after loading."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "job.yaml")
            file.write_text(self.job(output or Path(folder, "out"), overrides).model_dump_json(exclude_unset=True))
            summary = json_from([sys.executable, "-m", "pipeline", "run", str(file), "--json"])
        seconds = summary["generate_seconds"]
        return summary | {"tokens_per_second": summary["output_tokens"] / seconds if seconds else None}


def workload(arguments: argparse.Namespace, name: str) -> Workload:
    folder = arguments.data.resolve() / "workloads"
    if not (folder / f"{name}.parquet").is_file():
        sys.exit(f"There is no {name}.parquet in {folder}. Name the folder that holds workloads/ with --data.")
    task = json.loads((folder / "prompts.json").read_text())["plain" if name == "history" else name]
    return Workload(name, folder / f"{name}.parquet", arguments.model, task["prompt"], task["max_new_tokens"])


def json_from(command: list[str]) -> Any:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout)


def spread(values: list[float]) -> str:
    return f"{median(values):.1f} ({min(values):.1f}-{max(values):.1f})"


def show(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def show_header(*titles: str) -> None:
    show(*titles)
    show(*["---"] * len(titles))
