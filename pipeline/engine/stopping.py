"""Where a row ends. Each rule looks at one token and those before it, so drafts can't move the place."""

from collections.abc import Callable
from dataclasses import dataclass

import numba
import numpy as np

from ..drafting.protocol import History
from ..requests import FinishReason

_LOOP_CHECK_EVERY = 16  # output tokens
_LOOP_TOKENS = 64
_LOOP_REPEATS = 4
_LONGEST_PERIOD = 512


@dataclass(frozen=True)
class EndRules:
    is_end: np.ndarray  # [vocabulary] bool
    stop_suspects: np.ndarray  # [vocabulary] bool: tokens after which `has_stopped` is asked
    has_stopped: Callable[[np.ndarray], bool]  # takes the output so far
    stop_loops: bool

    def cut(self, history: History, limits: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Find each row's Ending among the `counts` tokens past its length, and lower `counts` to it."""
        endings, suspects = _cut(history, limits, slots, counts, self.is_end, self.stop_suspects, self.stop_loops)
        for row, count in suspects.tolist():
            slot = slots[row]
            output = history.tokens[slot, history.prompt_lengths[slot] : history.lengths[slot] + count]
            if endings[row] != FinishReason.STOP_STRING and self.has_stopped(output):
                counts[row], endings[row] = count, FinishReason.STOP_STRING
        return endings


@numba.njit(cache=True)
def _cut(
    history: History, limits: np.ndarray, slots: np.ndarray, counts: np.ndarray, is_end: np.ndarray,
    stop_suspects: np.ndarray, stop_loops: bool,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    endings = np.zeros(len(slots), np.int8)
    suspects, suspect_count = np.empty((counts.sum(), 2), np.int32), 0
    for row, slot in enumerate(slots):
        prompt_length = history.prompt_lengths[slot]
        for count in range(1, counts[row] + 1):
            length = history.lengths[slot] + count
            token = history.tokens[slot, length - 1]
            if token < 0:
                endings[row] = FinishReason.NOT_A_NUMBER
            elif is_end[token]:
                endings[row] = FinishReason.END_TOKEN
            else:
                if stop_suspects[token]:
                    suspects[suspect_count, 0], suspects[suspect_count, 1] = row, count
                    suspect_count += 1
                due = stop_loops and (length - prompt_length) % _LOOP_CHECK_EVERY == 0
                if due and is_looping(history.tokens[slot, :prompt_length], history.tokens[slot, prompt_length:length]):
                    endings[row] = FinishReason.LOOP
                elif length >= limits[slot]:
                    endings[row] = FinishReason.LIMIT
            if endings[row]:
                counts[row] = count
                break
    return endings, suspects[:suspect_count]


@numba.njit(cache=True)
def is_looping(prompt: np.ndarray, output: np.ndarray) -> bool:
    """Whether the output ends in a repetition far longer than any that the prompt holds.

    The prompt's is measured by its length alone, since a rewrite may change the words that repeat.
    """
    excess, last = -1, len(output) - 1
    for period in range(1, min(_LONGEST_PERIOD, len(output) // _LOOP_REPEATS) + 1):
        span = period
        while span <= last and output[last - span] == output[last - span + period]:
            span += 1
        excess = max(excess, span - max(_LOOP_TOKENS, _LOOP_REPEATS * period))
    return excess >= 0 and excess >= 2 * _longest_repetition(prompt)


@numba.njit(cache=True)
def _longest_repetition(tokens: np.ndarray) -> int:
    """The longest stretch in which something stands at least twice in a row."""
    longest = 0
    for period in range(1, min(_LONGEST_PERIOD, len(tokens) // 2) + 1):
        # Such a stretch must cover one of these probes, so most of the prompt is skipped.
        probe = 0
        while probe + period < len(tokens):
            start = end = probe
            while end + period < len(tokens) and tokens[end] == tokens[end + period]:
                end += 1
            while end > probe and start > 0 and tokens[start - 1] == tokens[start - 1 + period]:
                start -= 1
            if end - start >= period:
                longest = max(longest, end - start + period)
            probe = end + period
    return longest
