"""A finished run's tokens as one more segment of its domain's cache."""

import logging

from ..cache.material import Material, lacking_shards, material_of
from ..cache.publish import Change, publish
from ..cache.store import Store
from ..cache.versions import Source, Version, as_ranges
from ..cluster.spreading import Spread
from ..errors import brief
from ..ngram.passages import Passages
from ..ngram.rows import decode_shard, join_shards
from ..ngram.segment import stored_bytes
from ..output.folder import OutputFolder

log = logging.getLogger(__name__)


def contribute(
    store: Store, folder: OutputFolder, run_id: str, shards: set[int], written_at: float, spread: Spread
) -> Version | None:
    """None if the cache lacks none of `shards`."""

    def gather(base: Version | None) -> list[Material]:
        read = read_tokens(folder, run_id, lacking_shards(base, run_id, shards), store.limits(base).most_bytes)
        passages = join_shards([read[shard] for shard in sorted(read)])
        source = Source(id=run_id, kind="run", label=folder.url, written_at=written_at, shards=as_ranges(read))
        return [material_of(source, passages)] if len(passages.sizes) else []

    return publish(store, Change(f"run {folder.url}", gather), spread, lambda draft: bool(draft.added))


def read_tokens(folder: OutputFolder, run_id: str, shards: list[int], room: float) -> dict[int, Passages]:
    read = {}
    for shard in reversed(shards):
        file = folder.tokens.of(shard)
        try:
            # What is past the size limit would be evicted at once, and counts as dealt with.
            read[shard] = decode_shard(file.read(), run_id) if room > 0 else Passages.of([])
            room -= stored_bytes(read[shard]).sum()
        except ValueError as error:
            log.warning(f"Left {file.url} out of the cache: {brief(error)}.")
    return read
