"""Rows into the loop's requests, and its results into completions. Every row gets a status; none raises."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

from ..config.documents import Chunking
from ..config.job import EngineSettings
from ..documents.checker import FLAGS, Checker
from ..documents.splitting import SplitDocument
from ..drafting.protocol import LEVELS
from ..engine.batch import PHASES, FinishReason, Generation, Request
from ..engine.sampling import row_key
from ..errors import counted
from .completion import Completion, add_up
from .outputs import OutputDecoder
from .pieces import Piece, RowSplitter, SplitRow
from .rewriter import Ticket, Workset

_WORST_FIRST = ("error", "invalid_input", "too_long", "looping", "truncated")
_TALLIES = ("drafted_by_strategy", "accepted_by_strategy", "drafted_by_level", "accepted_by_level", "seconds_by_phase")


def row_completion(row: SplitRow, results: Sequence[Completion], chunking: Chunking, checker: Checker) -> Completion:
    if row.refusal:
        return row.refusal
    done = _joined(row.layout, results, keeps_source=chunking.on_failure == "keep_source") if row.layout else results[0]
    flags = set(done.flags)
    if row.is_shortened or any(piece.is_shortened for piece in row.pieces):
        flags.add("input_truncated")
    if done.text is not None:
        for piece, result in zip(row.pieces, results, strict=True):
            if result.status == "ok" or not row.layout:  # or its text isn't in the output
                flags.update(checker.piece_flags(piece.source, result.text or "", row.fields))
        flags.update(checker.document_flags(done.text, row.fields))
    return replace(done, flags=tuple(sorted(flags, key=FLAGS.index))) if flags else done


def _joined(layout: SplitDocument, results: Sequence[Completion], *, keeps_source: bool) -> Completion:
    if not results:
        return Completion(text=layout.join([]), status="ok", flags=("passed_through",))
    text = layout.join(
        [
            (result.text or "") if result.status == "ok" else source
            for source, result in zip(layout.pieces, results, strict=True)
        ]
    )
    tallies: dict[str, Any] = {name: add_up(getattr(result, name) for result in results) for name in _TALLIES}
    whole = Completion(
        text=text,
        status="ok",
        reasoning="\n\n".join(result.reasoning for result in results if result.reasoning) or None,
        tokens=tuple(chain.from_iterable(result.tokens for result in results)),
        prompt_tokens=sum(result.prompt_tokens for result in results),
        steps=sum(result.steps for result in results),
        # Pieces run side by side, so their times don't add up.
        first_token_seconds=min((result.first_token_seconds for result in results if result.steps), default=0.0),
        generation_seconds=max(result.generation_seconds for result in results),
        **tallies,
    )
    failed = [at for at, result in enumerate(results) if result.status != "ok"]
    if not failed:
        return whole
    worst = min(failed, key=lambda at: _WORST_FIRST.index(results[at].status))
    error = f"{len(failed)} of {counted(len(results), 'piece')} failed; piece {worst + 1}: {results[worst].error}"
    whole = replace(whole, status=results[worst].status, error=error)
    return replace(whole, flags=("source_kept",)) if keeps_source else replace(whole, text=None)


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

    def _decoded(self, ticket: Ticket, finished: Generation, strategies: Sequence[str]) -> Completion:
        tokens = finished.tokens.tolist()
        has_marker = finished.ending in (FinishReason.END_TOKEN, FinishReason.NOT_A_NUMBER)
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
            tokens=tuple(tokens[:-1] if finished.ending == FinishReason.NOT_A_NUMBER else tokens),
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


def _status(ticket: Ticket, ending: FinishReason, *, reasoning_is_open: bool) -> tuple[str, str | None]:
    if ending == FinishReason.NOT_A_NUMBER:
        return "error", "the model's scores overflowed; use model.dtype: bfloat16 or float32"
    if ending == FinishReason.LIMIT and ticket.short_of_memory:
        return "error", ticket.limit_cause
    if reasoning_is_open:
        return "truncated", "the reasoning block never closed" + (
            f": {ticket.limit_cause}" if ending == FinishReason.LIMIT else ""
        )
    if ending == FinishReason.LIMIT:
        return "truncated", ticket.limit_cause
    if ending == FinishReason.LOOP:
        return "looping", "the output repeated itself without end (sampling.stop_loops)"
    return "ok", None
