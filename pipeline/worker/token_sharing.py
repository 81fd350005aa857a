"""A worker's finished shards as tokens: out to the output folder, and in from the other workers."""

import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future

from ..errors import brief
from ..ngram.passages import KnownRow, Passages, decode_shard, encode_shard, join_shards, shard_passages
from ..output.folder import OutputFolder
from ..requests import SOUND_FINISHES, Backend
from ..rewrite.codec import RequestGroup

log = logging.getLogger(__name__)


class TokenSharing:
    """This only ever changes speed, so no failure of it stops a shard."""

    def __init__(self, folder: OutputFolder, run_id: str, backend: Backend, background: Executor) -> None:
        self._folder = folder
        self._run_id = run_id
        self._backend = backend
        self._background = background
        self._arriving: deque[Future[Passages]] = deque()
        backend.learn(Passages.of([]))  # so that compiling it counts as loading

    def publish(self, shard: int, group: RequestGroup) -> None:
        prefix_tokens = self._backend.info.prefix_tokens
        rows = [
            KnownRow(request.prompt, min(prefix_tokens, len(request.prompt)), generation.tokens)
            for request, generation in group.results()
            if generation.finish_reason in SOUND_FINISHES
        ]
        try:
            self._folder.tokens.of(shard).publish(encode_shard(shard_passages(rows), self._run_id))
        except Exception as error:  # each storage driver has its own
            log.warning(f"Can't store a shard's tokens for others to learn from: {brief(error)}")

    def fetch(self, shards: Sequence[int]) -> None:
        """Begin to read these shards of other workers."""
        if self._backend.info.learns:
            self._arriving += [self._background.submit(self._read, shard) for shard in shards]

    def learn_fetched(self) -> None:
        """Hand the shards that have been read to the backend. Call it between steps."""
        while self._arriving and self._arriving[0].done():
            arrived = self._arriving.popleft()
            if not arrived.exception():
                self._backend.learn(arrived.result())

    def _read(self, shard: int) -> Passages:
        return join_shards([decode_shard(self._folder.tokens.of(shard).read(), self._run_id)], most_held_out=0)
