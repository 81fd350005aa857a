"""The completions of a row's pieces as the row's own, with its flags."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from ..config.documents import Chunking
from ..documents.checker import FLAGS, Checker
from ..documents.splitting import Layout
from ..errors import counted
from .completion import Completion, add_up
from .pieces import SplitRow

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


def _joined(layout: Layout, results: Sequence[Completion], *, keeps_source: bool) -> Completion:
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
