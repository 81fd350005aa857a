"""Rows into the loop's requests, and its results into completions. Every row gets a status; none raises."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from ..config.job import EngineSettings
from ..documents.checker import Checker
from ..drafting.protocol import LEVELS
from ..engine.batch import PHASES, Ending, Finished, Request
from ..engine.sampling import row_key
from ..errors import counted
from .completion import Completion
from .joining import row_completion
from .outputs import OutputDecoder
from .pieces import Piece, RowSplitter
from .rewriter import Ticket, Workset


@dataclass(frozen=True)
class Bounds:
    cache_tokens: int  # the longest row that the KV cache can hold
    vocabulary: int


class RowCodec:
    def __init__(self, settings: EngineSettings, splitter: RowSplitter, decoder: OutputDecoder, limits: Bounds) -> None:
        self.splitter, self._decoder, self._limits = splitter, decoder, limits
        self._seed, self._keeps_reasoning = settings.sampling.seed, settings.prompt.thinking
        self._chunking, self._checker = settings.chunking, Checker(settings.checks, splitter.templates)

    def prepare(
        self, rows: Sequence[Mapping[str, Any]], sources: Sequence[tuple[str, int]], first_id: int = 0
    ) -> Workset:
        """A row's source, its file's name and its place there, seeds its draws. Request ids count from `first_id`."""
        split, ids = self.splitter.split(rows), count(first_id)
        tickets = [
            [self._ticket(piece, next(ids), row_key(self._seed, *source, at)) for at, piece in enumerate(row.pieces)]
            for row, source in zip(split, sources, strict=True)
        ]
        return Workset(split, tickets)

    def complete(self, work: Workset, strategies: Sequence[str]) -> list[Completion]:
        """One for each row, once no request is running."""

        def result(ticket: Ticket | Completion) -> Completion:
            if isinstance(ticket, Completion):
                return ticket
            return self._decoded(ticket, work.finished[ticket.request.id], strategies)

        return [
            row_completion(row, list(map(result, tickets)), self._chunking, self._checker)
            for row, tickets in zip(work.rows, work.tickets, strict=True)
        ]

    def _decoded(self, ticket: Ticket, finished: Finished, strategies: Sequence[str]) -> Completion:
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
            reasoning=reply.reasoning if self._keeps_reasoning else None,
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

    def _ticket(self, piece: Piece, request_id: int, key: int) -> Ticket | Completion:
        limits, context, prompt, wanted = self._limits, self.splitter.context, piece.prompt, piece.wanted_tokens
        if piece.refusal:
            return piece.refusal
        if len(prompt) >= limits.cache_tokens:
            return Completion(text=None, status="error", error=_short_of_memory(limits.cache_tokens))
        if not len(prompt) or prompt.max() >= limits.vocabulary:
            return Completion(
                text=None, status="invalid_input", error="the model's vocabulary can't express this prompt"
            )
        allowed = min(wanted, context - len(prompt))
        possible = min(allowed, limits.cache_tokens - len(prompt))
        if possible < allowed:
            cause = _short_of_memory(limits.cache_tokens)
        elif allowed < wanted:
            cause = f"the row filled the context of {context:,} tokens"
        else:
            cause = f"the output reached its limit of {counted(wanted, 'token')} (sampling.max_new_tokens)"
        return Ticket(Request(request_id, prompt, possible, key), cause, possible < allowed)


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
