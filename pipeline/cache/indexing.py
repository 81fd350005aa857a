"""Turning passages into a segment's bytes, with the sorting spread over tasks."""

import mmap

import numpy as np

from ..cluster.spreading import Spread
from ..ngram import arrays
from ..ngram.index import padded, plan_ranges, sort_range
from ..ngram.passages import Passages
from ..ngram.segment import encode_segment
from ..storage.files import locate
from .fetch import local_copy
from .store import Store
from .versions import StoredFile

PLACES_A_TASK = 4_000_000  # about a second of sorting; a task's result passes through Ray's small object store


def index(store: Store, passages: Passages, spread: Spread) -> bytearray:
    places = int((passages.sizes - passages.leads).sum())
    if places <= PLACES_A_TASK:
        return encode_segment(store.tokenizer, passages)
    tokens = padded(passages)
    ranges = plan_ranges(tokens, passages, -(-places // PLACES_A_TASK))
    # Tasks read the tokens from the store, once for each machine.
    staged = store.put(arrays.encode({"tokens": tokens, "sizes": passages.sizes, "leads": passages.leads}), "staged")
    del tokens
    order, filled = np.empty(places, np.uint32), 0
    try:
        for part in spread(_sort, [(store.segments.url, staged, low, high) for low, high in ranges]):
            order[filled : filled + len(part)] = part
            filled += len(part)
    finally:
        store.segments.join(staged.name).remove()
    return encode_segment(store.tokenizer, passages, order)


def _sort(folder: str, staged: StoredFile, low: int, high: int) -> np.ndarray:
    with local_copy(locate(folder).join(staged.name), staged) as path, path.open("rb") as file:
        _, parts = arrays.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return sort_range(parts["tokens"], parts["sizes"], parts["leads"], low, high)
