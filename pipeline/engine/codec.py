"""Rows into the loop's requests, and its results into completions. Every row gets a status; none raises."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..config.fields import PromptTemplates
from ..drafting.protocol import LEVELS
from ..model.outputs import OutputDecoder
from ..model.prompts import PromptEncoder
from .completion import Completion
from .rows import PHASES, Ending, Finished, Request

_AUTO_MARGIN = 128
_LONGEST_TOKEN = 64  # characters that a token averages at the very most; longer rows aren't tokenized


@dataclass(frozen=True)
class Limits:
    context: int
    cache_tokens: int  # the longest row that the KV cache can hold
    max_new_tokens: int | None  # None: from the row's length
    truncate: bool
    keep_reasoning: bool


@dataclass(frozen=True)
class Ticket:
    """A row that is ready to run."""

    request: Request
    limit_cause: str
    short_of_memory: bool
    flags: tuple[str, ...]


class _Unusable(Exception):
    def __init__(self, status: str, cause: str) -> None:
        self.completion = Completion(text=None, status=status, error=cause)


class RowCodec:
    def __init__(
        self,
        templates: PromptTemplates,
        encoder: PromptEncoder,
        decoder: OutputDecoder,
        limits: Limits,
        vocabulary: int,
    ) -> None:
        self._fields, self._text_field = templates.fields, templates.text_field
        self._encoder, self._decoder, self._limits, self._vocabulary = encoder, decoder, limits, vocabulary

    def prepare(
        self, rows: Sequence[Mapping[str, Any]], ids: Sequence[int], keys: Sequence[int]
    ) -> list[Ticket | Completion]:
        """A ticket for each row, or its completion if it can't run."""
        results: dict[int, Ticket | Completion] = {}
        usable: dict[int, dict[str, str]] = {}
        for at, row in enumerate(rows):
            try:
                usable[at] = self._values(row)
            except _Unusable as unusable:
                results[at] = unusable.completion
        prompts = self._encoder.encode(list(usable.values()))
        texts = [values[self._text_field] for values in usable.values()]
        sizes = [0] * len(texts) if self._limits.max_new_tokens else list(map(len, self._encoder.encode_text(texts)))
        for (at, values), prompt, size in zip(usable.items(), prompts, sizes, strict=True):
            try:
                results[at] = self._ticket(values, prompt, size, ids[at], keys[at])
            except _Unusable as unusable:
                results[at] = unusable.completion
        return [results[at] for at in range(len(rows))]

    def complete(self, ticket: Ticket, finished: Finished, strategies: Sequence[str]) -> Completion:
        tokens = finished.tokens.tolist()
        has_marker = finished.ending in (Ending.END_TOKEN, Ending.NOT_A_NUMBER)
        reply = self._decoder.decode(tokens[:-1] if has_marker else tokens)
        status, error = _status(ticket, finished.ending, reasoning_is_open=reply.text is None)
        drafted, accepted = Counter[str](), Counter[str]()
        for name, (sent, kept) in zip(strategies, finished.by_strategy, strict=True):
            drafted[name] += sent
            accepted[name] += kept
        return Completion(
            text=None if status == "error" else reply.text,
            status=status,
            error=error,
            reasoning=reply.reasoning if self._limits.keep_reasoning else None,
            flags=ticket.flags,
            tokens=tuple(tokens[:-1] if finished.ending == Ending.NOT_A_NUMBER else tokens),
            prompt_tokens=len(ticket.request.prompt),
            steps=finished.steps,
            first_token_seconds=finished.first_token_seconds,
            generation_seconds=finished.generation_seconds,
            drafted_by_strategy=dict(drafted),
            accepted_by_strategy=dict(accepted),
            drafted_by_level={level: counts[0] for level, counts in zip(LEVELS, finished.by_level, strict=True)},
            accepted_by_level={level: counts[1] for level, counts in zip(LEVELS, finished.by_level, strict=True)},
            seconds_by_phase=dict(zip(PHASES, finished.phase_seconds, strict=True)),
        )

    def _values(self, row: Mapping[str, Any]) -> dict[str, str]:
        values, longest = {}, self._limits.context * _LONGEST_TOKEN
        for name in self._fields:
            value, is_text = row.get(name), name == self._text_field
            if value is None:
                raise _Unusable("empty_input" if is_text else "invalid_input", f"'{name}' is null")
            text = _as_text(name, value)
            if is_text and (not text or text.isspace()):
                raise _Unusable("empty_input", f"'{name}' is blank")
            if len(text) > longest and not (is_text and self._limits.truncate):
                raise self._too_long(f"'{name}' has {len(text):,} characters")
            values[name] = text[:longest]
        return values

    def _ticket(self, values: dict[str, str], prompt: list[int], text_tokens: int, row_id: int, key: int) -> Ticket:
        limits, flags = self._limits, tuple[str, ...]()
        if len(prompt) >= limits.context and limits.truncate:
            prompt, flags = self._shortened(values) or prompt, ("input_truncated",)
        if len(prompt) >= limits.context:
            raise self._too_long(f"the prompt has {len(prompt):,} tokens")
        if len(prompt) >= limits.cache_tokens:
            raise _Unusable("error", _short_of_memory(limits.cache_tokens))
        tokens = np.array(prompt, np.int32)
        if not len(tokens) or tokens.max() >= self._vocabulary:
            raise _Unusable("invalid_input", "the model's vocabulary can't express this prompt")
        wanted = limits.max_new_tokens or 2 * text_tokens + _AUTO_MARGIN
        allowed = min(wanted, limits.context - len(prompt))
        possible = min(allowed, limits.cache_tokens - len(prompt))
        if possible < allowed:
            cause = _short_of_memory(limits.cache_tokens)
        elif allowed < wanted:
            cause = f"the row filled the context of {limits.context:,} tokens"
        else:
            cause = f"the output reached its limit of {wanted:,} tokens (sampling.max_new_tokens)"
        return Ticket(Request(row_id, tokens, possible, key), cause, possible < allowed, flags)

    def _shortened(self, values: dict[str, str]) -> list[int] | None:
        """The prompt with as much of the text as leaves room for an answer."""
        text, context = values[self._text_field], self._limits.context
        room = (context - self._encoder.overhead) // 2
        most = context - max(1, min(room, self._limits.max_new_tokens or room))
        best, fits, too_many = None, 0, len(text)
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            [prompt] = self._encoder.encode([{**values, self._text_field: text[:middle]}])
            if len(prompt) <= most:
                best, fits = prompt, middle
            else:
                too_many = middle
        return best

    def _too_long(self, size: str) -> _Unusable:
        return _Unusable(
            "too_long",
            f"{size}, too many for the context of {self._limits.context:,} tokens; "
            "split the document, or set input.on_too_long: truncate",
        )


def _as_text(name: str, value: Any) -> str:
    try:
        text = value.decode() if isinstance(value, bytes) else str(value)
        text.encode()
    except UnicodeError as error:
        raise _Unusable("invalid_input", f"'{name}' is not valid UTF-8: {error}") from None
    return text


def _short_of_memory(cache_tokens: int) -> str:
    return (
        f"the row alone outgrew the KV cache of {cache_tokens:,} tokens; raise workers.kv_cache_mb or use more memory"
    )


def _status(ticket: Ticket, ending: Ending, *, reasoning_is_open: bool) -> tuple[str, str | None]:
    if ending == Ending.NOT_A_NUMBER:
        return "error", "the model's scores overflowed; use model.dtype: bfloat16 or float32"
    if ending == Ending.LIMIT and ticket.short_of_memory:
        return "error", ticket.limit_cause
    if reasoning_is_open:
        return "truncated", "the reasoning block never closed" + (
            f": {ticket.limit_cause}" if ending == Ending.LIMIT else ""
        )
    if ending == Ending.LIMIT:
        return "truncated", ticket.limit_cause
    if ending == Ending.LOOP:
        return "looping", "the output repeated itself without end (sampling.stop_loops)"
    return "ok", None
