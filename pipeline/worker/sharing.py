"""A worker's finished shards as tokens and results: out to the output folder, and in from the other workers."""

import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future

from ..cache.results import NO_RESULTS, Results, read_shard
from ..errors import brief
from ..ngram.passages import KnownRow, Passages, decode_shard, encode_shard, join_shards, shard_passages
from ..output.folder import OutputFolder
from ..requests import SOUND_FINISHES, Backend
from ..rewrite.group import RequestGroup
from .config import WorkerConfig
from .messages import ShardTask
from .reuse import ReusingBackend

log = logging.getLogger(__name__)


class Sharing:
    """This only ever changes speed, so no failure of it stops a shard."""

    def __init__(self, config: WorkerConfig, backend: Backend, background: Executor) -> None:
        self._folder = OutputFolder(config.resolved.job.output.path)
        self._run_id = config.run_id
        self._backend = backend
        self._background = background
        self._shares_tokens = config.shares_tokens
        self._reuse = backend if config.shares_results and isinstance(backend, ReusingBackend) else None
        self._arriving: deque[Future[Passages] | Future[Results]] = deque()
        if self._shares_tokens:
            backend.learn(Passages.of([]))  # so that compiling it counts as loading

    def publish(self, task: ShardTask, group: RequestGroup) -> None:
        try:
            if self._shares_tokens and task.whole_part is None:
                self._folder.tokens.of(task.shard).publish(encode_shard(self._passages(group), self._run_id))
            results = self._reuse.new_results(group.results()) if self._reuse else NO_RESULTS
            if len(results.sizes):
                self._folder.results.of(task.shard).publish(results.to_bytes())
        except Exception as error:  # each storage driver has its own
            log.warning(f"Can't store a shard's tokens for others to learn from: {brief(error)}")

    def fetch(self, shards: Sequence[int]) -> None:
        """Begin to read these shards of other workers."""
        if self._shares_tokens and self._backend.info.learns:
            self._arriving += [self._background.submit(self._read_tokens, shard) for shard in shards]
        if self._reuse:
            self._arriving += [self._background.submit(self._read_results, shard) for shard in shards]

    def learn_fetched(self) -> None:
        """Hand the shards that have been read to the backend. Call it between steps."""
        while self._arriving and self._arriving[0].done():
            arrived = self._arriving.popleft()
            content = None if arrived.exception() else arrived.result()
            if isinstance(content, Passages):
                self._backend.learn(content)
            elif isinstance(content, Results) and self._reuse:
                self._reuse.learn_results(content)

    def _passages(self, group: RequestGroup) -> Passages:
        prefix_tokens = self._backend.info.prefix_tokens
        rows = [
            KnownRow(request.prompt, min(prefix_tokens, len(request.prompt)), generation.tokens)
            for request, generation in group.results()
            if generation.finish_reason in SOUND_FINISHES and not generation.is_reused
        ]
        return shard_passages(rows)

    def _read_tokens(self, shard: int) -> Passages:
        return join_shards([decode_shard(self._folder.tokens.of(shard).read(), self._run_id)], most_held_out=0)

    def _read_results(self, shard: int) -> Results:
        return read_shard(self._folder.results.of(shard).read())
