"""From generated tokens back to text: the reasoning block and stop strings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .reasoning import ReasoningParser

_LEAD_TOKENS = 8


class Reply(NamedTuple):
    text: str | None  # None while the reasoning block is open
    reasoning: str | None
    stopped: bool


class OutputDecoder:
    def __init__(self, tokenizer: Any, stop: Sequence[str], reasoning: ReasoningParser) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._stop = stop
        self._reasoning = reasoning
        # Left out of the text, as by `skip_special_tokens`, but for the borders of a reasoning block.
        self._hidden = {
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in reasoning.special_tokens
        }
        # A token is at least a byte; the rest allows for a character cut at the window's start.
        self._stop_window = max((len(text.encode()) for text in stop), default=0) + 8

    def decode(self, tokens: Sequence[int]) -> Reply:
        return self.parse(self.text_of(tokens))

    def parse(
        self, text: str, prompt: str | None = None, *, is_cut: bool = False, reasoning: str | None = None
    ) -> Reply:
        """Take the reasoning off the model's text, and cut the rest at the first stop string.

        `is_cut` says that the model didn't end the reply itself. `reasoning` is what a server has taken off already.
        """
        answer: str | None
        if reasoning:
            answer = text.lstrip("\n") or None
            reasoning = reasoning.strip("\n")
        else:
            answer, reasoning = self._reasoning.split(text, prompt, is_cut=is_cut)
        if answer is None:
            return Reply(None, reasoning, False)
        cuts = [at for stop in self._stop if (at := answer.find(stop)) >= 0]
        return Reply(answer[: min(cuts, default=len(answer))], reasoning, bool(cuts))

    def stop_suspects(self, vocabulary: int) -> np.ndarray:
        """Marks each token that could complete a stop string, so that few rows need `has_stopped`."""
        if not self._stop:
            return np.zeros(vocabulary, bool)
        endings = {stop[-1] for stop in self._stop}
        if not all(ending.isascii() for ending in endings):
            endings.add("\ufffd")  # part of a character
        # Doubled, because a decoder may drop the first token's leading space.
        texts = self._backend.decode_batch([[token, token] for token in range(vocabulary)], skip_special_tokens=False)
        return np.array([not endings.isdisjoint(text) for text in texts])

    def has_stopped(self, tokens: np.ndarray) -> bool:
        """Whether the last of these output tokens completes a stop string."""
        tail = self.text_of(tokens[-self._stop_window :].tolist())
        return any(stop in tail for stop in self._stop) and self.decode(tokens.tolist()).stopped

    def can_express(self, character: str) -> bool:
        """Whether it survives the tokenizer."""
        return character in self.text_of(self._backend.encode(character, add_special_tokens=False).ids)

    def continuation(self, prompt: np.ndarray, tokens: Sequence[int]) -> str:
        """The text that `tokens` add to a prompt. At a text's start, a decoder may drop the first token's space."""
        last = prompt[-_LEAD_TOKENS:].tolist()
        return self.text_of([*last, *tokens]).removeprefix(self.text_of(last))

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._backend.decode([token for token in tokens if token not in self._hidden], skip_special_tokens=False)
