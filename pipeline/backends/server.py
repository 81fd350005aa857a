"""The backend for any model server: it keeps the server full, and decides what each failure means."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..config.job import Job
from ..engine.stopping import is_looping
from ..errors import JobError, RedraftError
from ..requests import Backend, FinishReason, Generation, Request
from ..rewrite.codec import RowCodec
from .api import Server, failed
from .client import CallFailed

log = logging.getLogger(__name__)

_ROW_AT_FAULT = (400, 413, 422)
_FIXES = {
    401: "Check the key, in the variable that backend.api_key_env names.",
    402: "Check the account's credit.",
    403: "Check that the key may use this model.",
    404: "Check backend.url, which usually ends in /v1, and the model's name in backend.model.",
}
_RETRIES = 5  # the client's, after 0.5, 1, 2, 4 and 8 seconds, or when the server's Retry-After says
# A round is one call of the client, with its retries.
_ROUNDS = 3
_RATE_LIMITED_ROUNDS = 20
_OUTAGE_SECONDS = 180  # without an answer to even a greeting
_CUT_WORD_TOKENS = 4  # a text that is cut within a word ends in other tokens than its repeats have
_STALL_SECONDS = 120  # for workers.stall_seconds: auto


class ServerLost(Exception):
    """A worker's own server has died or hangs. That counts as the worker's death."""


class _Running(NamedTuple):
    request: Request
    started_at: float
    earlier_share: float


class ServerBackend(Backend):
    def __init__(self, server: Server, job: Job, codec: RowCodec, cleanup: ExitStack) -> None:
        """Refuses a server that can't answer a greeting with the job's settings. `close` closes `cleanup`."""
        self.info = server.info
        self._server = server
        self._job = job
        self._waiting: deque[Request] = deque()
        self._running: dict[Future[Generation], _Running] = {}
        self._reserved_tokens = 0
        # The worker's time is divided evenly among the running requests. This is the sum of one request's shares.
        self._share = 0.0
        self._shared_at = time.monotonic()

        [hello] = codec.encoder.encode_text(["Hello"])
        self._greeting = Request(-1, np.array(hello, np.int32), 8, messages=[{"role": "user", "content": "Hello"}])
        self._greeting_lock = asyncio.Lock()
        try:
            server.client.submit(self._call(self._greeting)).result()
        except CallFailed as error:
            raise self._refusal(error) from None
        self._cleanup = cleanup.pop_all()

    def add(self, requests: Sequence[Request]) -> None:
        self._waiting += requests
        self._fill()

    def step(self) -> list[Generation]:
        done, _ = wait(self._running, timeout=1, return_when=FIRST_COMPLETED)
        process = self._server.process
        if process and (ending := process.how_it_ended()):
            raise ServerLost(": ".join(filter(None, [ending, process.last_error()])))
        self._share_time()
        generations = [self._finish(future) for future in done]
        self._fill()
        return generations

    def clear(self) -> None:
        for future in self._running:
            future.cancel()
        self._running.clear()
        self._waiting.clear()
        self._reserved_tokens = 0

    def close(self) -> None:
        self.clear()
        self._cleanup.close()

    def _fill(self) -> None:
        self._share_time()
        while self._waiting and len(self._running) < self.info.batch_size:
            tokens = _most_tokens(self._waiting[0])
            if self._running and self._reserved_tokens + tokens > self.info.kv_cache_tokens:
                break
            self._reserved_tokens += tokens
            request = self._waiting.popleft()
            future = self._server.client.submit(self._generate(request))
            self._running[future] = _Running(request, time.monotonic(), self._share)

    def _share_time(self) -> None:
        now = time.monotonic()
        self._share += (now - self._shared_at) / max(1, len(self._running))
        self._shared_at = now

    def _finish(self, future: Future[Generation]) -> Generation:
        request, started_at, earlier_share = self._running.pop(future)
        self._reserved_tokens -= _most_tokens(request)
        generation = future.result()
        reason = generation.finish_reason
        # A server can't be told to stop a loop, so that is only recognised once it has reached the limit.
        may_loop = reason == FinishReason.LIMIT and self._job.sampling.stop_loops
        if may_loop and is_looping(request.prompt, generation.tokens[:-_CUT_WORD_TOKENS]):
            reason = FinishReason.LOOP
        return replace(
            generation,
            finish_reason=reason,
            steps=len(generation.tokens) - sum(generation.accepted_by_strategy.values()),
            generation_seconds=time.monotonic() - started_at,
            seconds_by_phase={"forward": self._share - earlier_share},
        )

    # The rest runs on the client's event loop.

    async def _generate(self, request: Request) -> Generation:
        """A failure is the row's only if the server says so, or if it keeps coming while the server works."""
        rounds = 0
        while True:
            try:
                return await self._call(request)
            except CallFailed as error:
                if error.status in _ROW_AT_FAULT:
                    return failed(request, f"the server refused the row with {error}")
                await self._wait_until_it_works(error)
                rounds += 1
                if rounds >= (_RATE_LIMITED_ROUNDS if error.status == 429 else _ROUNDS):
                    return failed(request, f"the server kept failing on the row, with {error}")

    async def _wait_until_it_works(self, error: CallFailed) -> None:
        """Raises if the server doesn't answer a greeting for long."""
        try:
            async with self._greeting_lock, asyncio.timeout(_OUTAGE_SECONDS):
                while True:
                    try:
                        await self._call(self._greeting)
                        return
                    except CallFailed as latest:
                        error = latest
                    if error.status in _FIXES:
                        raise RedraftError(str(self._refusal(error)))
                    if not self._server.process:
                        log.warning(f"{self._server.client.url} fails, with {error}. Waiting for it.")
                    await asyncio.sleep(1)
        except TimeoutError:
            cause = f"has failed for {_OUTAGE_SECONDS} s, with {error}"
            if self._server.process:
                raise ServerLost(f"{self.info.name} {cause}") from None
            raise RedraftError(f"{self._server.client.url} {cause}. Run the job again once it works.") from None

    async def _call(self, request: Request) -> Generation:
        client, api = self._server.client, self._server.api
        retries = 0 if self._server.process else _RETRIES  # a worker's own server is neither shared nor far away
        reply = await client.call(api.path, api.body(request), self._seconds_for(request), retries)
        try:
            return api.generation(request, reply)
        except (LookupError, TypeError, AttributeError):
            raise CallFailed(f"a reply that holds no text: {client.quote(reply)}") from None

    def _seconds_for(self, request: Request) -> float:
        """A reply shows no progress until it is whole, so this allows for a slow server with a full batch."""
        stall_seconds = self._job.workers.stall_seconds
        working_seconds = len(request.prompt) / 4 + request.max_new_tokens
        return (_STALL_SECONDS if stall_seconds == "auto" else stall_seconds) + working_seconds

    def _refusal(self, error: CallFailed) -> JobError:
        if process := self._server.process:
            return JobError(f"{process.name} can't run the job, and gave {error}. Its log ends:\n{process.log_end()}")
        fix = _FIXES.get(error.status or 0, "Check backend.url, backend.model and the sampling section.")
        return JobError(f"The endpoint {self._server.client.url} can't run the job, and gave {error}. {fix}")


def _most_tokens(request: Request) -> int:
    return len(request.prompt) + request.max_new_tokens
