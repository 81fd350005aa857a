"""The stopping criteria: end-of-text tokens, stop strings, repetition loops and the length limit.

Each looks only at one token and those before it, so a row finishes at the same token with and without drafts.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..compiling import kernel
from ..drafting.protocol import History
from ..requests import FinishReason

_LOOP_CHECK_EVERY = 16  # output tokens
# A repetition is a loop only if it has at least this many tokens and this many repeats.
_LOOP_TOKENS = 64
_LOOP_REPEATS = 4
_LONGEST_PERIOD = 512


@dataclass(frozen=True)
class StoppingCriteria:
    is_end: np.ndarray  # [vocabulary] bool: the end-of-text tokens
    stop_suspects: np.ndarray  # [vocabulary] bool: tokens that could complete a stop string
    has_stopped: Callable[[np.ndarray], bool]  # whether the output so far holds a stop string
    stop_loops: bool

    def apply(self, history: History, limits: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Check the `counts` new tokens past each row's length, and return the rows' finish reasons.

        Where a row finishes before the last of them, its count is lowered.
        """
        finish_reasons, suspects = _check_tokens(
            history, limits, slots, counts, self.is_end, self.stop_suspects, self.stop_loops
        )
        for row, count in suspects.tolist():
            slot = slots[row]
            output = history.tokens[slot, history.prompt_lengths[slot] : history.lengths[slot] + count]
            if finish_reasons[row] != FinishReason.STOP_STRING and self.has_stopped(output):
                counts[row] = count
                finish_reasons[row] = FinishReason.STOP_STRING
        return finish_reasons


@kernel
def _check_tokens(
    history: History,
    limits: np.ndarray,
    slots: np.ndarray,
    counts: np.ndarray,
    is_end: np.ndarray,
    stop_suspects: np.ndarray,
    stop_loops: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Apply all criteria but the stop strings. For those, return the (row, count) pairs that need decoding."""
    finish_reasons = np.zeros(len(slots), np.int8)
    suspects = np.empty((counts.sum(), 2), np.int32)
    suspect_count = 0
    for row, slot in enumerate(slots):
        prompt_length = history.prompt_lengths[slot]
        for count in range(1, counts[row] + 1):
            length = history.lengths[slot] + count
            token = history.tokens[slot, length - 1]
            if token < 0:
                finish_reasons[row] = FinishReason.NOT_A_NUMBER
            elif is_end[token]:
                finish_reasons[row] = FinishReason.END_TOKEN
            else:
                if stop_suspects[token]:
                    suspects[suspect_count, 0] = row
                    suspects[suspect_count, 1] = count
                    suspect_count += 1
                due = stop_loops and (length - prompt_length) % _LOOP_CHECK_EVERY == 0
                if due and is_looping(history.tokens[slot, :prompt_length], history.tokens[slot, prompt_length:length]):
                    finish_reasons[row] = FinishReason.LOOP
                elif length >= limits[slot]:
                    finish_reasons[row] = FinishReason.LIMIT
            if finish_reasons[row]:
                counts[row] = count
                break
    return finish_reasons, suspects[:suspect_count]


@kernel
def is_looping(prompt: np.ndarray, output: np.ndarray) -> bool:
    """Whether the output ends in a repetition far longer than any that the prompt holds.

    Only the lengths of the two are compared, since a rewrite may change the words that repeat.
    """
    last = len(output) - 1
    excess = -1  # tokens by which a repetition is longer than the shortest loop
    for period in range(1, min(_LONGEST_PERIOD, len(output) // _LOOP_REPEATS) + 1):
        span = period
        while span <= last and output[last - span] == output[last - span + period]:
            span += 1
        excess = max(excess, span - max(_LOOP_TOKENS, _LOOP_REPEATS * period))
    return excess >= 0 and excess >= 2 * _longest_repetition(prompt)


@kernel
def _longest_repetition(tokens: np.ndarray) -> int:
    """The length of the longest stretch that is one sequence repeated at least twice."""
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
