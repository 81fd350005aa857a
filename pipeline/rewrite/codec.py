"""Rows into requests, and generations into completions. Every row gets a status; none raises."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

from .. import heartbeat
from ..config.fields import PromptTemplates
from ..config.job import EngineSettings
from ..errors import counted
from ..requests import BackendInfo, FinishReason, Generation, Request, row_key
from .assembly import RowAssembler
from .completion import Completion
from .group import PieceRequest, RequestGroup, RewriteId
from .outputs import OutputDecoder
from .pieces import Piece, Row, RowSplitter, SplitRow
from .prompts import PromptEncoder

RowSource = tuple[str, int]  # a file's name and a row's number there, which seed the row's random draws


class _Variant(NamedTuple):
    name: str
    splitter: RowSplitter
    assembler: RowAssembler


class RowCodec:
    """Build it before the weights load: it refuses a prompt or chunking that doesn't suit the model."""

    def __init__(
        self,
        settings: EngineSettings,
        templates: PromptTemplates,
        tokenizer: Any,
        context: int,
        *,
        today: date,
        truncate: bool = False,
        sends_messages: bool = False,
    ) -> None:
        """`sends_messages` says that the backend reads `Request.messages`, and applies the chat template itself."""
        self.encoder = PromptEncoder(tokenizer, settings.prompt, templates, today, sends_messages=sends_messages)
        self.encoder.require_every_message()
        self.decoder = OutputDecoder(tokenizer, settings.sampling.stop, self.encoder.reasoning)
        self._variants = [
            _Variant(
                name,
                RowSplitter(encoder, settings, context, truncate=truncate),
                RowAssembler(settings, encoder.templates, self.decoder.can_express),
            )
            for name, encoder in zip(settings.prompt.users, self.encoder.variants(), strict=True)
        ]
        self.splitter = self._variants[0].splitter  # for what all variants have in common
        self._settings = settings
        self.shape = settings.sampling.shape()
        self._requests_made = 0

    def encode(
        self,
        rows: Sequence[Row],
        sources: Sequence[RowSource],
        backend: BackendInfo,
        chosen: Sequence[Collection[int]] | None = None,
    ) -> RequestGroup:
        """Each row gets all of the job's `rewrites`, or only those whose numbers are `chosen` for it."""
        sampling = self._settings.sampling
        every = range(len(self._variants) * sampling.n)
        ids = [
            RewriteId(row, *divmod(number, sampling.n))
            for row in range(len(rows))
            for number in (every if chosen is None else chosen[row])
        ]
        by_variant = [variant.splitter.split(rows) for variant in self._variants]
        split = [by_variant[variant][row] for row, variant, _ in ids]
        pieces = [
            [
                self._request(piece, row_key(sampling.seed, *sources[row], at, variant, sample), backend)
                for at, piece in enumerate(own.pieces)
            ]
            for own, (row, variant, sample) in zip(split, ids, strict=True)
        ]
        return RequestGroup(split, pieces, ids)

    def decode(self, group: RequestGroup) -> list[Completion]:
        """One completion for each rewrite, once no request is running."""
        completions = []
        is_labelled = self._settings.has_several_rewrites
        for row, pieces, own in zip(group.rows, group.pieces, group.ids, strict=True):
            variant = self._variants[own.variant]
            done = variant.assembler.assemble(row, [self._piece_completion(piece, group) for piece in pieces])
            completions.append(replace(done, prompt=variant.name, sample=own.sample) if is_labelled else done)
        return completions

    def prompt_texts(self, row: SplitRow, variant: int) -> list[str]:
        """The prompt of each piece as the model sees it, with the chat template."""
        return [self._variants[variant].splitter.prompt_text(row, piece) for piece in row.pieces]

    def _request(self, piece: Piece, key: int, backend: BackendInfo) -> PieceRequest | Completion:
        if piece.refusal:
            return piece.refusal
        prompt, wanted = piece.prompt, piece.wanted_tokens
        if len(prompt) >= backend.max_request_tokens:
            return Completion(text=None, status="error", error=_short_of_memory(backend))
        if not len(prompt) or prompt.max() >= backend.vocabulary:
            error = "the model's vocabulary can't express this prompt"
            return Completion(text=None, status="invalid_input", error=error)
        context = self.splitter.context
        allowed = min(wanted, context - len(prompt))
        possible = min(allowed, backend.max_request_tokens - len(prompt))
        if possible < allowed:
            cause = _short_of_memory(backend)
        elif allowed < wanted:
            cause = f"the row filled the context of {context:,} tokens"
        else:
            cause = f"the output reached its limit of {counted(wanted, 'token')} (sampling.max_new_tokens)"
        request = Request(self._requests_made, prompt, possible, key, piece.messages, piece.source_tokens)
        self._requests_made += 1
        return PieceRequest(request, cause, is_short_of_memory=possible < allowed)

    def _piece_completion(self, piece: PieceRequest | Completion, group: RequestGroup) -> Completion:
        if isinstance(piece, Completion):
            return piece
        heartbeat.beat()
        generation = group.generations[piece.request.id]
        reason = generation.finish_reason
        tokens = generation.tokens.tolist()
        if reason == FinishReason.NOT_A_NUMBER:
            tokens.pop()
        text = self._text_of(piece.request, tokens, reason) if generation.text is None else generation.text
        prefill = self._settings.prompt.prefill or ""
        prompt = "\n".join(message["content"] for message in piece.request.messages)
        reply = self.decoder.parse(
            text, prompt, is_cut=reason != FinishReason.END_TOKEN, reasoning=generation.reasoning
        )
        if reply.stopped and reason in (FinishReason.LIMIT, FinishReason.LOOP):  # a server has written on past it
            generation = replace(generation, finish_reason=FinishReason.STOP_STRING)
        status, error = _status(piece, generation, reasoning_is_open=reply.text is None)
        # A server may ignore a shape, or a part of it.
        if self.shape and status == "ok" and (misfit := self.shape.misfit(prefill + (reply.text or ""))):
            status, error = "error", f"the answer doesn't fit {self._settings.sampling.shape_key}: {misfit}"
        prompt_tokens = len(piece.request.prompt)
        return Completion(
            text=None if status == "error" or reply.text is None else prefill + reply.text,
            status=status,
            error=error,
            reasoning=reply.reasoning if self._settings.prompt.thinking else None,
            tokens=tuple(tokens),
            prompt_tokens=prompt_tokens,
            prefill_tokens=prompt_tokens if generation.prefill_tokens is None else generation.prefill_tokens,
            reused_prompt_tokens=prompt_tokens if generation.is_reused else 0,
            reused_output_tokens=len(tokens) if generation.is_reused else 0,
            steps=generation.steps,
            first_token_seconds=generation.first_token_seconds,
            generation_seconds=generation.generation_seconds,
            drafted_by_strategy=generation.drafted_by_strategy,
            accepted_by_strategy=generation.accepted_by_strategy,
            drafted_by_level=generation.drafted_by_level,
            accepted_by_level=generation.accepted_by_level,
            seconds_by_phase=generation.seconds_by_phase,
            saved_seconds=generation.saved_seconds,
        )

    def _text_of(self, request: Request, tokens: Sequence[int], reason: FinishReason) -> str:
        written = tokens[:-1] if reason == FinishReason.END_TOKEN else tokens
        if self._settings.prompt.prefill or self.shape:  # then a space at the start matters
            return self.decoder.continuation(request.prompt, written)
        return self.decoder.text_of(written)


def _short_of_memory(backend: BackendInfo) -> str:
    return f"the row alone outgrew the KV cache of {backend.max_request_tokens:,} tokens; {backend.how_to_get_room}"


def _status(piece: PieceRequest, generation: Generation, *, reasoning_is_open: bool) -> tuple[str, str | None]:
    """A piece's status, and its error."""
    reason = generation.finish_reason
    if reason == FinishReason.ERROR:
        return "error", generation.error
    if reason == FinishReason.NOT_A_NUMBER:
        return "error", "the model's scores overflowed; use model.dtype: bfloat16 or float32"
    if reason == FinishReason.LIMIT and piece.is_short_of_memory:
        return "error", piece.limit_cause
    if reason == FinishReason.LIMIT and reasoning_is_open:
        return "truncated", f"the reasoning block never closed: {piece.limit_cause}"
    if reasoning_is_open:
        return "truncated", "the reasoning block never closed"
    if reason == FinishReason.LIMIT:
        return "truncated", piece.limit_cause
    if reason == FinishReason.LOOP:
        return "looping", "the output repeated itself without end (sampling.stop_loops)"
    return "ok", None
