"""A stand-in backend, which writes each prompt in capitals. With it, only the pipeline around the model runs."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline.cluster.placement import WorkerResources
from pipeline.config.job import Job
from pipeline.requests import Backend, BackendInfo, FinishReason, Generation, Request
from pipeline.rewrite.codec import RowCodec
from pipeline.rewrite.rewriter import Rewriter
from pipeline.worker.config import ResolvedJob

_CONTEXT = 2**20


def model_folder(parent: Path) -> Path:
    """Enough for a driver to pin."""
    folder = parent / "stand-in"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text('{"hidden_size": 8, "num_hidden_layers": 1}')
    (folder / "model.safetensors").write_text("none")
    return folder


class StandIn(Backend):
    """Like a model server, it reads messages and returns text. A step finishes a batch, in `step_seconds`.

    A request's limit counts characters, and each answer counts as one token.
    """

    def __init__(self, job: Job, step_seconds: float = 0.0) -> None:
        self.info = BackendInfo(
            batch_size=512 if job.workers.batch_size == "auto" else job.workers.batch_size,
            max_request_tokens=sys.maxsize,
            vocabulary=1,
            device=f"process {os.getpid()}",
        )
        self.step_seconds = step_seconds
        self._queue: deque[Request] = deque()

    def add(self, requests: Sequence[Request]) -> None:
        self._queue += requests

    def step(self) -> list[Generation]:
        time.sleep(self.step_seconds)
        batch = [self._queue.popleft() for _ in range(min(len(self._queue), self.info.batch_size))]
        return [self.answer(request) for request in batch]

    def clear(self) -> None:
        self._queue.clear()

    def answer(self, request: Request) -> Generation:
        text = request.messages[-1]["content"].upper()
        reason = FinishReason.LIMIT if len(text) > request.max_new_tokens else FinishReason.END_TOKEN
        return Generation(request.id, np.zeros(1, np.int32), reason, text[: request.max_new_tokens], steps=1)


def load_stand_in(
    resolved: ResolvedJob, resources: WorkerResources | None, backend: Callable[[Job], Backend] = StandIn
) -> Rewriter:
    """A `Loader`. Each word is a token. It does without transformers, whose import would slow each worker's start."""
    words = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = SimpleNamespace(backend_tokenizer=words, chat_template=None, bos_token=None, added_tokens_decoder={})
    codec = RowCodec(resolved.job, resolved.templates, tokenizer, _CONTEXT, today=resolved.today)
    return Rewriter(codec, backend(resolved.job))
