"""Rows into requests, and generations into completions. Every row gets a status; none raises."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain
from typing import Any

from .. import heartbeat
from ..config.fields import PromptTemplates
from ..config.job import EngineSettings
from ..errors import counted
from ..requests import BackendInfo, FinishReason, Generation, Request, row_key
from .assembly import RowAssembler
from .completion import Completion
from .outputs import OutputDecoder
from .pieces import Piece, RowSplitter, SplitRow
from .prompts import PromptEncoder

Row = Mapping[str, Any]  # the fields that the prompt and the checks use
RowSource = tuple[str, int]  # a file's name and a row's number there, which seed the row's random draws


@dataclass(frozen=True)
class PieceRequest:
    """A piece that can run, and what to say if it reaches its token limit."""

    request: Request
    limit_cause: str
    is_short_of_memory: bool


class RequestGroup:
    """The requests of some rows, usually a shard's, and their generations so far."""

    def __init__(self, rows: Sequence[SplitRow], pieces: Sequence[Sequence[PieceRequest | Completion]]) -> None:
        """`pieces` has a list for each row. A piece that can't run already has its completion there."""
        self.rows = rows
        self.pieces = pieces
        self.generations: dict[int, Generation] = {}  # by request id
        by_row = [self.requests_of(row) for row in range(len(rows))]
        self.requests = list(chain.from_iterable(by_row))
        self._row_of = {request.id: row for row, requests in enumerate(by_row) for request in requests}
        self._running_by_row = [len(requests) for requests in by_row]
        self.rows_done = self._running_by_row.count(0)

    @property
    def running(self) -> int:
        return len(self.requests) - len(self.generations)

    def requests_of(self, row: int) -> list[Request]:
        return [piece.request for piece in self.pieces[row] if isinstance(piece, PieceRequest)]

    def record(self, generation: Generation) -> None:
        self.generations[generation.id] = generation
        row = self._row_of[generation.id]
        self._running_by_row[row] -= 1
        if not self._running_by_row[row]:
            self.rows_done += 1

    def results(self) -> Iterator[tuple[Request, Generation]]:
        return ((request, self.generations[request.id]) for request in self.requests)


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
        self.splitter = RowSplitter(self.encoder, settings, context, truncate=truncate)
        self.decoder = OutputDecoder(tokenizer, settings.sampling.stop, self.encoder.reasoning)
        self._settings = settings
        self._assembler = RowAssembler(settings, templates, self.decoder.can_express)
        self._requests_made = 0

    def encode(self, rows: Sequence[Row], sources: Sequence[RowSource], backend: BackendInfo) -> RequestGroup:
        seed = self._settings.sampling.seed
        split = self.splitter.split(rows)
        pieces = [
            [self._request(piece, row_key(seed, *source, at), backend) for at, piece in enumerate(row.pieces)]
            for row, source in zip(split, sources, strict=True)
        ]
        return RequestGroup(split, pieces)

    def decode(self, group: RequestGroup) -> list[Completion]:
        """One completion for each row, once no request is running."""
        completions = []
        for row, pieces in zip(group.rows, group.pieces, strict=True):
            results = [self._piece_completion(piece, group) for piece in pieces]
            completions.append(self._assembler.assemble(row, results))
        return completions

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
        text = generation.text
        if text is None:
            text = self.decoder.text_of(tokens[:-1] if reason == FinishReason.END_TOKEN else tokens)
        prompt = "\n".join(message["content"] for message in piece.request.messages)
        reply = self.decoder.parse(
            text, prompt, is_cut=reason != FinishReason.END_TOKEN, reasoning=generation.reasoning
        )
        if reply.stopped and reason in (FinishReason.LIMIT, FinishReason.LOOP):  # a server has written on past it
            generation = replace(generation, finish_reason=FinishReason.STOP_STRING)
        status, error = _status(piece, generation, reasoning_is_open=reply.text is None)
        return Completion(
            text=None if status == "error" else reply.text,
            status=status,
            error=error,
            reasoning=reply.reasoning if self._settings.prompt.thinking else None,
            tokens=tuple(tokens),
            prompt_tokens=len(piece.request.prompt),
            steps=generation.steps,
            first_token_seconds=generation.first_token_seconds,
            generation_seconds=generation.generation_seconds,
            drafted_by_strategy=generation.drafted_by_strategy,
            accepted_by_strategy=generation.accepted_by_strategy,
            drafted_by_level=generation.drafted_by_level,
            accepted_by_level=generation.accepted_by_level,
            seconds_by_phase=generation.seconds_by_phase,
        )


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
