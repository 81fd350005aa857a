"""A worker's finished shards as tokens, out to the output folder and in from the other workers."""

import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future

from ..engine.batch import SOUND_FINISHES
from ..engine.loop import DecodeLoop
from ..errors import brief
from ..ngram.dynamic import add_passages
from ..ngram.passages import Passages
from ..ngram.rows import KnownRow, decode_shard, encode_shard, join_shards, shard_passages
from ..output.folder import OutputFolder
from ..rewrite.rewriter import Workset
from .messages import WorkerConfig

log = logging.getLogger(__name__)


class TokenSharing:
    """This only ever changes speed, so no failure of it stops a shard."""

    def __init__(self, config: WorkerConfig, loop: DecodeLoop, background: Executor) -> None:
        self._folder, self._loop, self._background = OutputFolder(config.setup.job.output.path), loop, background
        self._is_on, self._run_id = config.shares_tokens, config.run_id
        self._arriving: deque[Future[Passages]] = deque()
        self._add(Passages.of([]))  # compiles

    def publish(self, shard: int, work: Workset) -> None:
        if not self._is_on:
            return
        rows = [
            KnownRow(request.prompt, min(self._loop.source_start, len(request.prompt)), done.tokens)
            for request, done in work.results()
            if done.ending in SOUND_FINISHES
        ]
        try:
            self._folder.tokens.of(shard).publish(encode_shard(shard_passages(rows), self._run_id))
        except Exception as error:  # each storage driver has its own
            log.warning(f"Can't store a shard's tokens for others to learn from: {brief(error)}")

    def ask_for(self, shards: Sequence[int]) -> None:
        if self._is_on and self._loop.strategies:
            self._arriving += [self._background.submit(self._read, shard) for shard in shards]

    def take_in(self) -> None:
        """Add the shards that have been read to the dynamic level. Call it between steps."""
        while self._arriving and self._arriving[0].done():
            if not (arrived := self._arriving.popleft()).exception():
                self._add(arrived.result())

    def _read(self, shard: int) -> Passages:
        return join_shards([decode_shard(self._folder.tokens.of(shard).read(), self._run_id)], most_held_out=0)

    def _add(self, passages: Passages) -> None:
        if self._loop.levels:
            add_passages(self._loop.levels.dynamic, passages)
