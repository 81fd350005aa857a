"""Which pages of a drafting model's own KV cache each row holds."""

from collections.abc import Sequence

import numpy as np

from ...model.step import PAGE, pages_for, runs
from ..protocol import History


class Pages:
    """The first pages hold the whole pages of `prefix`, which rows share. A row that finds no page goes without."""

    def __init__(self, slots: int, pool: int, prefix: Sequence[int] = ()) -> None:
        self._prefix = np.array(prefix[: len(prefix) // PAGE * PAGE], np.int32)
        self._table = np.zeros((slots, len(self._prefix) // PAGE + 1), np.int32)
        self._held, self._shared = np.zeros((2, slots), np.int64)
        self._free = list(range(pool - 1, len(self._prefix) // PAGE - 1, -1))
        self.filled = np.zeros(slots, np.int64)  # leading places that hold the row's own keys and values

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._release(slots)
        for slot in slots.tolist():
            start = history.tokens[slot, : min(len(self._prefix), history.lengths[slot] - 1)]
            shared = np.append(start != self._prefix[: len(start)], True).argmax() // PAGE
            self._table[slot, :shared] = np.arange(shared)
            self._held[slot], self._shared[slot], self.filled[slot] = shared, shared, shared * PAGE

    def reserve(self, slots: np.ndarray, tokens: np.ndarray, running: np.ndarray) -> np.ndarray:
        """Whether each row has room for `tokens`. Rows that aren't `running` give their pages up if need be."""
        wanted = np.maximum(pages_for(tokens) - self._held[slots], 0)
        if not wanted.any():
            return np.ones(len(slots), bool)
        if wanted.sum() > len(self._free):
            self._release(np.setdiff1d(np.flatnonzero(self._held > self._shared), running))
        fits = (np.cumsum(wanted) <= len(self._free)) | (wanted == 0)
        wanted *= fits
        if (missing := (self._held[slots] + wanted).max() - self._table.shape[1]) > 0:
            self._table = np.pad(self._table, [(0, 0), (0, 2 * missing)])
        left = len(self._free) - wanted.sum()
        self._table[np.repeat(slots, wanted), runs(self._held[slots], wanted)] = self._free[left:]
        del self._free[left:]
        self._held[slots] += wanted
        return fits

    def of(self, slots: np.ndarray) -> np.ndarray:
        """[rows, pages]"""
        return self._table[slots, : self._held[slots].max()]

    def _release(self, slots: np.ndarray) -> None:
        for slot in slots.tolist():
            self._free += self._table[slot, self._shared[slot] : self._held[slot]].tolist()
        self._held[slots], self.filled[slots] = self._shared[slots], self._shared[slots] * PAGE
