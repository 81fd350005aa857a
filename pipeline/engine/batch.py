"""The running batch: the rows in flight, as arrays indexed by slot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..drafting.protocol import LEVELS, NO_PLACE, History
from ..requests import FinishReason, Generation, Request

PHASES = ("draft", "forward", "verify")
DRAFTED, ACCEPTED = range(2)  # the last axis of the token counters
_FIRST_WIDTH = 256  # of the history, in tokens


class RowCounters(NamedTuple):
    """The statistics of each row, by slot."""

    steps: np.ndarray
    prefill_tokens: np.ndarray
    by_strategy: np.ndarray  # [slots, strategies, 2]
    by_level: np.ndarray  # [slots, levels, 2]
    phase_seconds: np.ndarray  # [slots, phases]
    saved_by_prefixes: np.ndarray  # seconds, estimated
    saved_by_drafts: np.ndarray  # the same; below 0 if they cost more than they gained
    admitted_at: np.ndarray
    first_token_at: np.ndarray


class RunningBatch:
    """For continuous batching: a row takes a free slot when it is admitted, and frees it when it finishes."""

    def __init__(self, slots: int, strategies: Sequence[str]) -> None:
        self._strategies = strategies
        self.history = History(
            tokens=np.zeros((slots, _FIRST_WIDTH), np.int32),
            lengths=np.zeros(slots, np.int32),
            prompt_lengths=np.zeros(slots, np.int32),
            source_starts=np.zeros(slots, np.int32),
            places=np.zeros(slots, np.int32),
        )
        self.limits = np.zeros(slots, np.int32)  # the length at which a row ends
        self.keys = np.zeros(slots, np.uint64)  # that seed each row's random draws
        self.counters = RowCounters(
            steps=np.zeros(slots, np.int32),
            prefill_tokens=np.zeros(slots, np.int64),
            by_strategy=np.zeros((slots, len(strategies), 2), np.int32),
            by_level=np.zeros((slots, len(LEVELS), 2), np.int32),
            phase_seconds=np.zeros((slots, len(PHASES))),
            saved_by_prefixes=np.zeros(slots),
            saved_by_drafts=np.zeros(slots),
            admitted_at=np.zeros(slots),
            first_token_at=np.zeros(slots),
        )
        self.live = np.zeros(0, np.int32)  # slots in use, in the order in which they are scheduled
        self._ids = np.zeros(slots, np.int64)
        self._free = list(reversed(range(slots)))

    def admit(self, requests: Sequence[Request], source_start: int, now: float) -> np.ndarray:
        """Give each request a slot, and return the slots."""
        slots = np.array([self._free.pop() for _ in requests], np.int32)
        lengths = np.array([len(request.prompt) for request in requests], np.int32)
        self.limits[slots] = lengths + [request.max_new_tokens for request in requests]
        self._widen_history(int(self.limits[slots].max()))
        for slot, request in zip(slots.tolist(), requests, strict=True):
            self.history.tokens[slot, : len(request.prompt)] = request.prompt
            self.keys[slot] = request.key
            self._ids[slot] = request.id
        self.history.lengths[slots] = lengths
        self.history.prompt_lengths[slots] = lengths
        self.history.source_starts[slots] = np.minimum(source_start, lengths)
        self.history.places[slots] = NO_PLACE
        for array in self.counters:
            array[slots] = 0
        self.counters.admitted_at[slots] = now
        self.live = np.concatenate([self.live, slots])
        return slots

    def retire(self, slots: np.ndarray, finish_reasons: np.ndarray, now: float) -> list[Generation]:
        """Free the slots, and return what their rows have generated."""
        staying = np.ones(len(self.limits), bool)
        staying[slots] = False
        self.live = self.live[staying[self.live]]
        self._free += slots.tolist()
        return [
            self._generation(slot, FinishReason(reason), now)
            for slot, reason in zip(slots.tolist(), finish_reasons.tolist(), strict=True)
        ]

    def _generation(self, slot: int, reason: FinishReason, now: float) -> Generation:
        counters = self.counters
        history = self.history
        drafted_by_strategy, accepted_by_strategy = _by_name(self._strategies, counters.by_strategy[slot])
        drafted_by_level, accepted_by_level = _by_name(LEVELS, counters.by_level[slot])
        admitted_at = counters.admitted_at.item(slot)
        return Generation(
            id=self._ids.item(slot),
            tokens=history.tokens[slot, history.prompt_lengths[slot] : history.lengths[slot]].copy(),
            finish_reason=reason,
            steps=counters.steps.item(slot),
            prefill_tokens=counters.prefill_tokens.item(slot),
            first_token_seconds=max(0.0, counters.first_token_at.item(slot) - admitted_at),
            generation_seconds=now - admitted_at,
            drafted_by_strategy=drafted_by_strategy,
            accepted_by_strategy=accepted_by_strategy,
            drafted_by_level=drafted_by_level,
            accepted_by_level=accepted_by_level,
            seconds_by_phase=dict(zip(PHASES, counters.phase_seconds[slot].tolist(), strict=True)),
            saved_seconds={
                "prefixes": counters.saved_by_prefixes.item(slot),
                "drafts": counters.saved_by_drafts.item(slot),
            },
        )

    def _widen_history(self, width: int) -> None:
        tokens = self.history.tokens
        if width > tokens.shape[1]:
            wider = np.zeros((len(tokens), width + width // 2), np.int32)
            wider[self.live, : tokens.shape[1]] = tokens[self.live]
            self.history = self.history._replace(tokens=wider)


def _by_name(names: Sequence[str], counts: np.ndarray) -> tuple[dict[str, int], dict[str, int]]:
    """The drafted and the accepted tokens, from `counts` [names, 2]. A chain may name a strategy twice."""
    drafted = dict.fromkeys(names, 0)
    accepted = dict.fromkeys(names, 0)
    for name, (drafted_count, accepted_count) in zip(names, counts.tolist(), strict=True):
        drafted[name] += drafted_count
        accepted[name] += accepted_count
    return drafted, accepted
