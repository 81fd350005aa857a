"""Constrained decoding: follows each row through the job's grammar, and masks the tokens that it forbids next.

A mask depends only on the tokens before it, so the text is the same with any drafts and any batch. A draft token that
the grammar forbids is never drawn, and so never accepted.
"""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from llguidance import LLMatcher

from ..config.shapes import cause_of
from ..drafting.protocol import NO_LEVEL, DraftPrices, Drafts, History, TargetPass
from ..model.masks import WORD_BITS
from .planning import Plan

log = logging.getLogger(__name__)

ApplyMask = Callable[[torch.Tensor, np.ndarray], None]  # as in `model/masks.py`


class Constraint:
    """Every row begins with a copy of the matcher `start`. If a row's matcher gives up, it allows only the end."""

    def __init__(self, start: LLMatcher, apply_mask: ApplyMask, slots: int) -> None:
        self._start = start
        self._apply_mask = apply_mask
        self._matchers = [start] * slots
        self._followed = [0] * slots  # leading tokens of each row that its matcher accounts for
        self._mask = np.zeros((0, len(_next_mask(start.deep_copy()))), np.int32)
        self._has_warned = False

    def begin(self, history: History, slots: np.ndarray) -> None:
        for slot in slots.tolist():
            self._matchers[slot] = self._start.deep_copy()
            self._followed[slot] = history.prompt_lengths.item(slot)

    def apply(self, logits: torch.Tensor, plan: Plan, history: History) -> None:
        """Mask the logits of each of the plan's samples, in place. A GPU computes them while the masks are made."""
        step = plan.step
        if len(logits) > len(self._mask):
            self._mask = np.zeros((2 * len(logits), self._mask.shape[1]), np.int32)
        tokens = step.tokens[step.sampled].tolist()
        depths = (step.positions[step.sampled] + 1 - history.lengths[plan.sample_slots]).tolist()
        starts = plan.sample_starts.tolist()
        for slot, first, end in zip(plan.slots.tolist(), starts, starts[1:], strict=False):
            if first == end:  # in mid-prefill
                continue
            matcher = self._matcher_of(history, slot)
            self._mask_tree(matcher, first, tokens[first:end], depths[first:end])
            if matcher.is_error():  # it never recovers, although a wrong draft may have been the cause
                self._warn(matcher)
                self.begin(history, np.array([slot]))
        self._apply_mask(logits, self._mask[: len(logits)])

    def apply_to_row(self, logits: torch.Tensor, history: History, slot: int) -> None:
        """The same for the logits [1, vocabulary] of the row's next token."""
        self._apply_mask(logits, np.array([_next_mask(self._matcher_of(history, slot))]))

    def forced_tokens(self, history: History, slot: int) -> list[int]:
        """The row's next tokens, as far as the masks will leave no choice."""
        return self._matcher_of(history, slot).compute_ff_tokens()

    def _matcher_of(self, history: History, slot: int) -> LLMatcher:
        """Brought up to the row's end."""
        length = history.lengths.item(slot)
        if self._followed[slot] < length:
            self._matchers[slot].consume_tokens(history.tokens[slot, self._followed[slot] : length].tolist())
            self._followed[slot] = length
        return self._matchers[slot]

    def _mask_tree(self, matcher: LLMatcher, first: int, tokens: Sequence[int], depths: Sequence[int]) -> None:
        """Fill in the masks from `first` on, for a row's root and its draft nodes. The matcher ends where it began."""
        self._mask[first] = _next_mask(matcher)
        branch = [first]  # the samples from the root down to where the matcher stands
        for sample, (token, depth) in enumerate(zip(tokens[1:], depths[1:], strict=True), first + 1):
            _climb(matcher, branch, depth)
            if depth > len(branch) or not self._allows(branch[-1], token):
                self._mask[sample] = -1  # no path leads here, so any draw will do
                continue
            matcher.consume_token(token)
            self._mask[sample] = _next_mask(matcher)
            branch.append(sample)
        _climb(matcher, branch, 1)

    def _allows(self, sample: int, token: int) -> bool:
        word, bit = divmod(token, WORD_BITS)
        return word < self._mask.shape[1] and bool(self._mask.item(sample, word) >> bit & 1)

    def _warn(self, matcher: LLMatcher) -> None:
        if not self._has_warned:
            log.warning(f"The answer's shape is too complex for some rows: {cause_of(matcher)}. Simplify it.")
        self._has_warned = True


def _next_mask(matcher: LLMatcher) -> np.ndarray:
    return np.frombuffer(matcher.compute_bitmask(), np.int32)


def _climb(matcher: LLMatcher, branch: list[int], depth: int) -> None:
    """Go back up to the parent of a node at `depth`."""
    if len(branch) > depth:
        matcher.rollback(len(branch) - depth)
        del branch[depth:]


class ForcedDrafter:
    """Drafts the tokens that the grammar forces, such as a field's name. They are certain to be accepted."""

    max_nodes = 32

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint

    def begin(self, history: History, slots: np.ndarray) -> None:
        """The constraint keeps all the state."""

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, prices: DraftPrices, drafts: Drafts
    ) -> None:
        for row, (slot, depth) in enumerate(zip(slots.tolist(), depths.tolist(), strict=True)):
            if depth and (forced := self._constraint.forced_tokens(history, slot)):
                count = drafts.counts[row] = min(len(forced), depth, self.max_nodes)
                drafts.tokens[row, :count] = forced[:count]
                drafts.depths[row, :count] = range(1, count + 1)
                drafts.accept_probs[row, :count] = 1
                drafts.levels[row, :count] = NO_LEVEL

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        """There is nothing to learn."""
