"""A stand-in for the model, which writes each text in capitals, so that only the pipeline around it is measured."""

import os
import resource
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.cluster.placement import WorkerResources
from pipeline.rewrite.completion import Completion
from pipeline.worker.messages import WorkerConfig


def model_folder(parent: Path) -> Path:
    """Enough for a driver to pin."""
    folder = parent / "stand-in"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text('{"hidden_size": 8, "num_hidden_layers": 1}')
    (folder / "model.safetensors").write_text("none")
    return folder


@dataclass
class Work:
    texts: list[str]
    rows_done: int = 0

    @property
    def running(self) -> int:
        return len(self.texts) - self.rows_done


class StandIn:
    """A character is a token. A step finishes a batch of rows, in `step_seconds`."""

    def __init__(
        self, config: WorkerConfig, resources: WorkerResources, background: Executor, step_seconds: float = 0.0
    ) -> None:
        job = config.setup.job
        self.batch_rows = 512 if job.workers.batch_size == "auto" else job.workers.batch_size
        self._limit = None if job.sampling.max_new_tokens == "auto" else job.sampling.max_new_tokens
        self._step_seconds, self._queue = step_seconds, deque[Work]()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def prepare(self, fields: Sequence[Mapping[str, Any]], sources: Sequence[tuple[str, int]]) -> Work:
        return Work([row["text"].decode() for row in fields])

    def start(self, work: Work) -> None:
        self._queue += [work] * bool(work.running)

    def step(self) -> int:
        time.sleep(self._step_seconds)
        room, tokens = self.batch_rows, 0
        while self._queue and room:
            work = self._queue[0]
            texts = work.texts[work.rows_done : work.rows_done + room]
            self.see(texts)
            work.rows_done, room, tokens = work.rows_done + len(texts), room - len(texts), tokens + len(texts)
            if not work.running:
                self._queue.popleft()
        return tokens

    def see(self, texts: list[str]) -> None:
        """For a subclass that misbehaves."""

    def complete(self, work: Work, shard: int | None) -> list[Completion]:
        written = [text.upper()[: self._limit] for text in work.texts]
        return [
            Completion(text=own, status="ok" if len(own) == len(text) else "truncated", tokens=(0,), steps=1)
            for own, text in zip(written, work.texts, strict=True)
        ]

    def learn_from(self, shards: Sequence[int]) -> None:
        pass

    def facts(self) -> dict[str, Any]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return {"device": f"process {os.getpid()}", "cache_version": None, "peak_memory_bytes": peak}
