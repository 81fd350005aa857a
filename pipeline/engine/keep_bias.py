"""`editing.keep_bias`: follows each row's place in its source, and favours the token that comes next there.

A place depends only on the row's tokens so far, so the text is the same with any drafts and any batch. These rules
decide the text of a resumed run, so they count as a stored format.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..compiling import hot, kernel
from ..drafting.protocol import NO_PLACE, History
from ..model.transfer import to_index
from ..requests import Request
from .planning import Plan

_SURE_MATCH = 3  # tokens. A match this long is believed anywhere in the source
_LONGEST_MATCH = 16  # a longer one is no more telling
_NEAR = 12  # tokens that an edit may have skipped. A shorter match is believed only that far past the last sure place

# A position is an int32 array of two indices into the source.
_PLACE = 0  # of the token to favour
_ANCHOR = 1  # the last place that was sure


class _Sources(NamedTuple):
    """By slot."""

    tokens: np.ndarray  # [slots, width] the source, and then the end token
    lengths: np.ndarray
    prompt_offsets: np.ndarray  # where the source begins in the prompt, or NO_PLACE
    positions: np.ndarray  # [slots, 2]
    followed: np.ndarray  # leading tokens of the row that its position accounts for


class KeepBias:
    """After a source's last token, it favours the end of the reply. Every request must have a `source`."""

    def __init__(self, bias: float, end_token: int, slots: int) -> None:
        self._bias = bias
        self._end_token = end_token
        self._sources = _Sources(
            tokens=np.zeros((slots, 0), np.int32),
            lengths=np.zeros(slots, np.int32),
            prompt_offsets=np.zeros(slots, np.int32),
            positions=np.zeros((slots, 2), np.int32),
            followed=np.zeros(slots, np.int32),
        )

    def begin(self, history: History, slots: np.ndarray, requests: Sequence[Request]) -> None:
        for slot, request in zip(slots.tolist(), requests, strict=True):
            assert request.source is not None
            self._store(slot, np.append(request.source, self._end_token))
            self._sources.prompt_offsets[slot] = _offset_in(request.prompt, request.source)
        self._sources.positions[slots] = 0
        self._sources.followed[slots] = history.prompt_lengths[slots]
        self.follow(history, slots)

    def follow(self, history: History, slots: np.ndarray) -> None:
        """Move the rows' places over their new tokens, and write them into `history.places` for the drafters."""
        _follow(self._sources, history, slots)

    @torch.inference_mode()
    def apply(self, logits: torch.Tensor, plan: Plan, history: History) -> None:
        """Add the bias to the logits of each of the plan's samples, in place."""
        step = plan.step
        favoured = _favoured(self._sources, history, step.tokens, step.positions, step.sampled, plan.sample_slots)
        self._add(logits, favoured)

    @torch.inference_mode()
    def apply_to_row(self, logits: torch.Tensor, slot: int) -> None:
        """The same for logits that all belong to the row's next token."""
        token = self._sources.tokens[slot, self._sources.positions[slot, _PLACE]]
        self._add(logits, np.full(len(logits), token))

    def _store(self, slot: int, tokens: np.ndarray) -> None:
        if len(tokens) > self._sources.tokens.shape[1]:
            self._sources = self._sources._replace(tokens=np.pad(self._sources.tokens, ((0, 0), (0, len(tokens)))))
        self._sources.tokens[slot, : len(tokens)] = tokens
        self._sources.lengths[slot] = len(tokens)

    def _add(self, logits: torch.Tensor, tokens: np.ndarray) -> None:
        tokens = np.where(tokens < logits.shape[1], tokens, self._end_token)  # a tokenizer may outgrow its model
        logits.scatter_add_(1, to_index(tokens, logits.device)[:, None], logits.new_full((len(tokens), 1), self._bias))


def _offset_in(prompt: np.ndarray, source: np.ndarray) -> int:
    """Only the source's middle is sought, since its ends may share tokens with the prompt around them."""
    margin = len(source) // 4
    found = prompt.tobytes().rfind(source[margin : len(source) - margin].tobytes())
    return NO_PLACE if found < 0 else max(0, found // prompt.itemsize - margin)


@hot
def _follow(sources: _Sources, history: History, slots: np.ndarray) -> None:
    for slot in slots:
        source = sources.tokens[slot, : sources.lengths[slot]]
        prompt_length = history.prompt_lengths[slot]
        for end in range(sources.followed[slot], history.lengths[slot]):
            _advance(sources.positions[slot], source, history.tokens[slot, prompt_length : end + 1])
        sources.followed[slot] = history.lengths[slot]
        if sources.prompt_offsets[slot] != NO_PLACE:
            history.places[slot] = min(sources.prompt_offsets[slot] + sources.positions[slot, _PLACE], prompt_length)


@kernel
def _favoured(
    sources: _Sources,
    history: History,
    tokens: np.ndarray,
    token_positions: np.ndarray,
    sampled: np.ndarray,
    sample_slots: np.ndarray,
) -> np.ndarray:
    """[samples] the token to favour at each, as if the draft tokens that lead to it had been accepted."""
    favoured = np.empty(len(sampled), np.int32)
    by_depth = np.empty((len(sampled), 2), np.int32)  # the positions along the current branch
    for sample in range(len(sampled)):
        slot = sample_slots[sample]
        source = sources.tokens[slot, : sources.lengths[slot]]
        end = token_positions[sampled[sample]] + 1
        depth = end - history.lengths[slot]
        before = by_depth[depth - 1] if depth else sources.positions[slot]
        by_depth[depth, _PLACE] = before[_PLACE]
        by_depth[depth, _ANCHOR] = before[_ANCHOR]
        if depth:
            # Nodes come depth first, so this node's ancestors stand before it, past the row's length.
            history.tokens[slot, end - 1] = tokens[sampled[sample]]
            _advance(by_depth[depth], source, history.tokens[slot, history.prompt_lengths[slot] : end])
        favoured[sample] = source[by_depth[depth, _PLACE]]
    return favoured


@hot
def _advance(position: np.ndarray, source: np.ndarray, reply: np.ndarray) -> None:
    """Move a position over the reply's last token. A new word leaves it where it is."""
    place = position[_PLACE]
    if source[place] == reply[-1]:
        place = min(place + 1, len(source) - 1)
    else:
        place = _find_again(source, reply, place, position[_ANCHOR])
    position[_PLACE] = place
    if _match_length(source, place, reply, _SURE_MATCH) == _SURE_MATCH:
        position[_ANCHOR] = place


@hot
def _find_again(source: np.ndarray, reply: np.ndarray, otherwise: int, anchor: int) -> int:
    """The place after the longest believable match of the reply's end. Of equal ones, the next past `anchor`."""
    best = otherwise
    longest = 0
    for distance in range(1, len(source) + 1):
        place = (anchor + distance) % len(source)
        length = _match_length(source, place, reply, _LONGEST_MATCH)
        if length > longest and (length >= _SURE_MATCH or anchor < place <= anchor + _NEAR):
            best = place
            longest = length
    return best


@hot
def _match_length(source: np.ndarray, place: int, reply: np.ndarray, most: int) -> int:
    """How many of the tokens before `place` equal the reply's last ones."""
    length = 0
    while length < min(most, place, len(reply)) and source[place - 1 - length] == reply[len(reply) - 1 - length]:
        length += 1
    return length
