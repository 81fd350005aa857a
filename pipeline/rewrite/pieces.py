"""A row as the pieces that the model is asked to rewrite, with their prompts. It needs a tokenizer, and no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from .. import heartbeat
from ..config.fields import MOST_ROW_BYTES, Unusable, oversized
from ..config.job import EngineSettings
from ..documents.splitting import SplitDocument, split
from ..errors import JobError
from ..requests import Message
from .completion import Completion
from .prompts import PromptEncoder

Row = Mapping[str, Any]  # the fields that the prompt and the checks use

_LONGEST_TOKEN = 64  # characters that a token averages at the very most; longer rows aren't tokenized
_AUTO_MARGIN = 128
_REASONING_MARGIN = 8192
_AT_ONCE = 256  # pieces in a call of the tokenizer, whose results take far more memory than their arrays


class Piece(NamedTuple):
    source: str
    prompt: np.ndarray  # int32
    messages: list[Message]
    wanted_tokens: int  # sampling.max_new_tokens, resolved
    is_shortened: bool
    refusal: Completion | None  # if it is too long to run
    source_tokens: np.ndarray | None  # int32; only for `editing.keep_bias`


@dataclass(frozen=True)
class SplitRow:
    fields: dict[str, str] = field(default_factory=dict)
    document: SplitDocument | None = None  # None without chunking: the text is the one piece
    text: str = ""  # whole, even where the prompt has only its start
    is_shortened: bool = False
    refusal: Completion | None = None  # if the row can't be used; it then has no pieces
    pieces: list[Piece] = field(default_factory=list)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Where each piece starts and stops in the text."""
        separators = self.document.separators if self.document else [""]
        pieces = self.document.pieces if self.document else [self.pieces[0].source]
        edges = list(accumulate(len(part) for pair in zip(separators, pieces, strict=False) for part in pair))
        return list(zip(edges[::2], edges[1::2], strict=True))


class RowSplitter:
    def __init__(
        self, encoder: PromptEncoder, settings: EngineSettings, context: int, *, truncate: bool = False
    ) -> None:
        self.context = context
        self._encoder = encoder
        self._chunking = settings.chunking
        self._truncate = truncate
        self._max_new_tokens = None if settings.sampling.max_new_tokens == "auto" else settings.sampling.max_new_tokens
        self._longest = context * _LONGEST_TOKEN
        self.templates = templates = encoder.templates
        prompted = [name for prompt in (templates.system, templates.user) if prompt for name in prompt.fields]
        self._text_field = templates.text_field
        self._needed = {self._text_field, *prompted}  # not those of the checks, which never stop a row
        # Reasoning quotes the text, so a bias would pull it into the text, or end it early.
        self.follows_source = bool(settings.editing.bias) and not encoder.expects_reasoning
        if encoder.expects_reasoning and settings.editing.keep_bias not in ("auto", 0):
            raise JobError("editing.keep_bias doesn't work with a model that reasons before it answers. Remove it.")
        most = self._chunking.max_tokens
        overhead = encoder.overhead
        if overhead >= context:
            raise JobError(
                f"The prompt alone has {overhead} tokens, but the context holds {context}. "
                "Shorten the prompt, or raise model.max_context."
            )
        if most and self._text_field not in prompted:
            raise JobError(f"chunking splits '{self._text_field}', so the prompt needs {{{self._text_field}}}.")
        if most and overhead + most >= context:
            raise JobError(
                f"chunking.max_tokens is {most:,}, but the context of {context:,} tokens must hold the prompt, a piece "
                f"and its rewrite. Set it to {max(1, (context - overhead) // 3):,} or less."
            )

    def split(self, rows: Sequence[Row]) -> list[SplitRow]:
        """Never raises: a row or piece that can't run has a `refusal`."""
        results = [self._laid_out(row) for row in rows]
        waiting = [
            (row, {**row.fields, self._text_field: source})
            for row in results
            if not row.refusal
            for source in (row.document.pieces if row.document else [row.fields[self._text_field]])
        ]
        for start in range(0, len(waiting), _AT_ONCE):
            owners, pieces = zip(*waiting[start : start + _AT_ONCE], strict=True)
            prompts = self._encoder.encode(pieces)
            limits = self._wanted(pieces)
            for row, fields, prompt, wanted in zip(owners, pieces, prompts, limits, strict=True):
                row.pieces.append(self._piece(fields, prompt, wanted))
                heartbeat.beat()
        return results

    def prompt_text(self, row: SplitRow, piece: Piece) -> str:
        """The piece's prompt as the model sees it, with the chat template."""
        return self._encoder.render({**row.fields, self._text_field: piece.source})

    def _laid_out(self, row: Row) -> SplitRow:
        heartbeat.beat()
        fields = {}
        for name in self.templates.fields:
            value = self._field(name, row.get(name))
            if not isinstance(value, Unusable):
                fields[name] = value
            elif name in self._needed:
                return SplitRow(refusal=_refusal(value))
        text = fields[self._text_field]
        if most := self._chunking.max_tokens:
            fit = partial(self._encoder.fitting, tokens=most)
            chunking = self._chunking
            document = split(text, fit, chunking.pass_through, markdown=chunking.markdown, by=chunking.by)
            return SplitRow(fields, document, text)
        fields[self._text_field] = text[: self._longest]
        return SplitRow(fields, text=text, is_shortened=len(text) > self._longest)

    def _field(self, name: str, value: Any) -> str | Unusable:
        is_text = name == self._text_field
        if isinstance(value, Unusable):
            return value
        if value is None or (isinstance(value, float | np.floating) and np.isnan(value)):  # pandas' missing value
            return Unusable("empty_input" if is_text else "invalid_input", f"'{name}' is null")
        if isinstance(value, bytes | str) and len(value) > MOST_ROW_BYTES:
            return oversized(f"'{name}'")
        try:
            text = value.decode() if isinstance(value, bytes) else str(value)
            text.encode()
        except UnicodeError as error:
            return Unusable("invalid_input", f"'{name}' is not valid UTF-8: {error}")
        if is_text and (not text or text.isspace()):
            return Unusable("empty_input", f"'{name}' is blank")
        if len(text) > self._longest and not (is_text and (self._truncate or self._chunking.max_tokens)):
            return self._too_long(f"'{name}' has {len(text):,} characters", name)
        return text

    def _wanted(self, pieces: Sequence[Mapping[str, str]]) -> list[int]:
        if self._max_new_tokens:
            return [self._max_new_tokens] * len(pieces)
        sources = self._encoder.encode_text([fields[self._text_field] for fields in pieces])
        limits = [2 * len(tokens) + _AUTO_MARGIN for tokens in sources]
        if self._encoder.expects_reasoning:  # reasoning quotes the text and drafts the answer, so it grows with them
            return [2 * limit + _REASONING_MARGIN for limit in limits]
        return limits

    def _piece(self, fields: dict[str, str], prompt: list[int], wanted: int) -> Piece:
        source = fields[self._text_field]
        refusal = None
        if self._truncate and len(prompt) + wanted > self.context:
            most = self._most_prompt_tokens(fields)
            if len(prompt) > most:
                source, prompt = self._shortened(fields, most) or (source, prompt)
        if len(prompt) >= self.context:
            refusal = _refusal(self._too_long(f"the prompt has {len(prompt):,} tokens", self._text_field))
        messages = self._encoder.messages({**fields, self._text_field: source})
        is_shortened = source != fields[self._text_field]
        source_tokens = None
        if self.follows_source and not refusal:
            source_tokens = np.array(self._encoder.encode_text([source.strip()])[0], np.int32)
        return Piece(source, np.array(prompt, np.int32), messages, wanted, is_shortened, refusal, source_tokens)

    def _most_prompt_tokens(self, fields: dict[str, str]) -> int:
        """The answer gets half of what the rest of the prompt leaves, or `max_new_tokens` if that is less."""
        [without_text] = self._encoder.encode([{**fields, self._text_field: ""}])
        room = (self.context - len(without_text)) // 2
        return self.context - max(1, min(room, self._max_new_tokens or room))

    def _shortened(self, fields: dict[str, str], most: int) -> tuple[str, list[int]] | None:
        """As much of the text as keeps its prompt within `most` tokens, and that prompt."""
        text = fields[self._text_field]
        best = None
        fits, too_many = 0, len(text)
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            [prompt] = self._encoder.encode([{**fields, self._text_field: text[:middle]}])
            if len(prompt) <= most:
                best = text[:middle], prompt
                fits = middle
            else:
                too_many = middle
        return best

    def _too_long(self, size: str, name: str) -> Unusable:
        verb = "lower" if self._chunking.max_tokens else "set"
        fix = f"{verb} chunking.max_tokens, or set input.on_too_long: truncate"
        if name != self._text_field:
            fix = f"shorten it, since chunking.max_tokens splits only '{self._text_field}'"
        return Unusable("too_long", f"{size}, too many for the context of {self.context:,} tokens; {fix}")


def _refusal(reason: Unusable) -> Completion:
    return Completion(text=None, status=reason.status, error=reason.cause)
