"""The rows in flight, as arrays indexed by slot, and what goes in and out of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ..drafting.protocol import LEVELS, History

PHASES = ("draft", "forward", "verify")


class FinishReason(IntEnum):
    RUNNING = 0
    END_TOKEN = 1
    STOP_STRING = 2
    LIMIT = 3
    LOOP = 4
    NOT_A_NUMBER = 5


SOUND_FINISHES = (
    FinishReason.END_TOKEN,
    FinishReason.STOP_STRING,
    FinishReason.LIMIT,
)  # of rows that others may learn from


@dataclass(frozen=True)
class Request:
    id: int
    prompt: np.ndarray  # int32
    max_new_tokens: int
    key: int = 0  # 64 bits that decide the row's random draws


class Generation(NamedTuple):
    id: int
    tokens: np.ndarray
    ending: FinishReason
    steps: int
    by_strategy: list[list[int]]  # [strategies, 2] drafted and accepted
    by_level: list[list[int]]  # [levels, 2]
    phase_seconds: list[float]  # the row's share of each of PHASES
    first_token_seconds: float
    generation_seconds: float


class Tally(NamedTuple):
    """By slot."""

    steps: np.ndarray
    by_strategy: np.ndarray  # [slots, strategies, 2]
    by_level: np.ndarray  # [slots, levels, 2]
    phase_seconds: np.ndarray  # [slots, phases]
    admitted_at: np.ndarray
    first_token_at: np.ndarray


class RunningBatch:
    def __init__(self, slots: int, strategies: int) -> None:
        self.history = History(np.zeros((slots, 256), np.int32), *np.zeros((3, slots), np.int32))
        self.limits = np.zeros(slots, np.int32)  # the length at which a row ends
        self.keys = np.zeros(slots, np.uint64)
        self.tally = Tally(
            steps=np.zeros(slots, np.int32),
            by_strategy=np.zeros((slots, strategies, 2), np.int32),
            by_level=np.zeros((slots, len(LEVELS), 2), np.int32),
            phase_seconds=np.zeros((slots, len(PHASES))),
            admitted_at=np.zeros(slots),
            first_token_at=np.zeros(slots),
        )
        self.live = np.zeros(0, np.int32)  # slots in use, oldest first
        self._ids = np.zeros(slots, np.int64)
        self._free = list(reversed(range(slots)))

    def admit(self, requests: Sequence[Request], source_start: int, now: float) -> np.ndarray:
        slots = np.array([self._free.pop() for _ in requests], np.int32)
        lengths = np.array([len(request.prompt) for request in requests], np.int32)
        self.limits[slots] = lengths + [request.max_new_tokens for request in requests]
        self._widen(int(self.limits[slots].max()))
        for slot, request in zip(slots.tolist(), requests, strict=True):
            self.history.tokens[slot, : len(request.prompt)] = request.prompt
            self.keys[slot], self._ids[slot] = request.key, request.id
        self.history.lengths[slots] = self.history.prompt_lengths[slots] = lengths
        self.history.source_starts[slots] = np.minimum(source_start, lengths)
        for array in self.tally:
            array[slots] = 0
        self.tally.admitted_at[slots] = now
        self.live = np.concatenate([self.live, slots])
        return slots

    def retire(self, slots: np.ndarray, endings: np.ndarray, now: float) -> list[Generation]:
        tally, history = self.tally, self.history
        columns = (
            self._ids[slots].tolist(),
            [
                history.tokens[slot, history.prompt_lengths[slot] : history.lengths[slot]].copy()
                for slot in slots.tolist()
            ],
            map(FinishReason, endings.tolist()),
            tally.steps[slots].tolist(),
            tally.by_strategy[slots].tolist(),
            tally.by_level[slots].tolist(),
            tally.phase_seconds[slots].tolist(),
            np.maximum(tally.first_token_at[slots] - tally.admitted_at[slots], 0).tolist(),
            (now - tally.admitted_at[slots]).tolist(),
        )
        staying = np.ones(len(self.limits), bool)
        staying[slots] = False
        self.live = self.live[staying[self.live]]
        self._free += slots.tolist()
        return list(map(Generation, *columns))

    def _widen(self, width: int) -> None:
        tokens = self.history.tokens
        if width > tokens.shape[1]:
            wider = np.zeros((len(tokens), width + width // 2), np.int32)
            wider[self.live, : tokens.shape[1]] = tokens[self.live]
            self.history = self.history._replace(tokens=wider)
