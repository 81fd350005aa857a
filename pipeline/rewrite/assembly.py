"""A row's completion from the replies to its pieces: what is taken of each, how they are joined, and the flags."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain

import regex

from ..config.fields import PromptTemplates
from ..config.job import EngineSettings
from ..documents.checks import FLAGS, Checker
from ..documents.comparison import Comparison
from ..documents.edits import apply_edits
from ..documents.markup import Span
from ..documents.original import Original
from ..documents.wrapping import has_fence, unwrapped, with_edges_of
from ..errors import counted
from .completion import CUT, Completion, add_up
from .pieces import SplitRow

_WORST_FIRST = ("error", "invalid_input", "too_long", "looping", "truncated")
_PATTERN_SECONDS = 2.0


class RowAssembler:
    """On the way, a piece is a `Completion` too. Where its `text` is None, the output has the piece's source."""

    def __init__(
        self, settings: EngineSettings, templates: PromptTemplates, can_express: Callable[[str], bool]
    ) -> None:
        self._editing = settings.editing
        self._extract = regex.compile(settings.output.extract, regex.DOTALL) if settings.output.extract else None
        self._checker = Checker(settings.checks, templates, can_express)
        self._keeps_flagged = settings.checks.on_flag == "keep_source"
        self._keeps_failed = settings.chunking.on_failure == "keep_source"
        matches_edges = settings.editing.match_edges and not settings.sampling.shape_key
        self._restores_edges = matches_edges and templates.texts_are_files
        # In a table's cell, a fence may be what the prompt asks for. In a document, it would make code of the prose.
        is_document = templates.texts_are_files or bool(settings.chunking.max_tokens)
        asks_for_fence = has_fence(f"{settings.prompt.system or ''}\n{settings.prompt.user}")
        self._unwraps = matches_edges and (is_document or not asks_for_fence)

    def assemble(self, row: SplitRow, replies: Sequence[Completion]) -> Completion:
        if row.refusal:
            return row.refusal
        if self._extract:
            replies = [_extracted(reply, self._extract) for reply in replies]
        take = self._edited if self._editing.minimal else self._rewritten
        whole = take(row, replies)
        if whole.text is not None:
            whole = self._checked_whole(row, whole)
        if row.is_shortened or any(piece.is_shortened for piece in row.pieces):
            whole = _flagged(whole, ["input_truncated"])
        return whole

    def _rewritten(self, row: SplitRow, replies: Sequence[Completion]) -> Completion:
        """Each reply takes its piece's place."""
        texts = [self._rewrite_of(row, at, reply) for at, reply in enumerate(replies)]
        pieces = self._checked(row, [replace(reply, text=text) for reply, text in zip(replies, texts, strict=True)])
        whole = self._outcome(row, pieces)
        if whole.text is None:
            return whole
        if None in texts:
            whole = _flagged(whole, ["source_kept"])
        sources = row.document.pieces if row.document else [row.text]
        parts = [source if piece.text is None else piece.text for source, piece in zip(sources, pieces, strict=True)]
        return replace(whole, text=row.document.join(parts) if row.document else parts[0])

    def _rewrite_of(self, row: SplitRow, at: int, reply: Completion) -> str | None:
        if reply.status != "ok":
            return None if row.document else reply.text
        text = reply.text or ""
        if self._unwraps:
            text = unwrapped(text, row.pieces[at].source)
        if row.document:
            return row.document.mended(row.pieces[at].source, text)
        return with_edges_of(row.text, text) if self._restores_edges else text

    def _edited(self, row: SplitRow, replies: Sequence[Completion]) -> Completion:
        """The source stays, and takes the replies' small corrections. The checks judge that, and not the replies."""
        original = Original(row.text, self._editing)
        pairs = zip(row.spans, replies, strict=True)
        pieces = self._checked(row, [self._edited_piece(original, span, reply) for span, reply in pairs])
        whole = self._outcome(row, pieces)
        if whole.text is None:
            return whole
        edits = original.harmless([edit for piece in pieces for edit in piece.edits or ()])
        whole = replace(whole, text=apply_edits(row.text, edits), edits=tuple(edits))
        return _flagged(whole, ["unchecked"]) if original.has_unchecked_pattern else whole

    def _edited_piece(self, original: Original, span: Span, reply: Completion) -> Completion:
        if reply.text is None:
            return reply
        start, stop = span
        source = original.text[start:stop]
        is_cut = reply.status in CUT
        comparison = Comparison(original, span, unwrapped(reply.text, source), self._editing, is_cut=is_cut)
        if is_cut and comparison.reaches_end:  # only what the model added after the text was cut
            reply = replace(reply, status="ok", error=None)
        edits = comparison.edits()
        return replace(reply, text=apply_edits(source, edits, start), edits=tuple(edits))

    def _checked(self, row: SplitRow, pieces: Sequence[Completion]) -> list[Completion]:
        checked = []
        for asked, piece in zip(row.pieces, pieces, strict=True):
            if piece.text is not None:
                piece = _flagged(piece, self._checker.piece_flags(asked.source, piece.text, row.fields))
            checked.append(replace(piece, text=None, edits=None) if self._keeps_flagged and piece.flags else piece)
        return checked

    def _outcome(self, row: SplitRow, pieces: Sequence[Completion]) -> Completion:
        """The row's status, flags and counts. Its text is None if it gets no output, and is yet to be made if not."""
        whole = _joined(pieces) if row.document else pieces[0]
        is_kept = self._keeps_flagged and any(piece.flags for piece in pieces)
        if row.document and whole.status != "ok":
            if not self._keeps_failed:
                return replace(whole, text=None, flags=())
            whole = _flagged(whole, ["source_kept"])
        return _with_source_kept(whole, _flagged_pieces(row, pieces), row.text) if is_kept else whole

    def _checked_whole(self, row: SplitRow, whole: Completion) -> Completion:
        flags = list(dict.fromkeys(self._checker.document_flags(whole.text or "", row.fields)))
        whole = _flagged(whole, flags)
        faults = [flag for flag in flags if flag != "unchecked"]
        if not self._keeps_flagged or not faults:
            return whole
        whole = replace(whole, edits=() if self._editing.minimal else None)
        return _with_source_kept(whole, f"the whole text keeps its source ({', '.join(faults)})", row.text)


def _extracted(reply: Completion, pattern: regex.Pattern[str]) -> Completion:
    """Only the pattern's first group, or all of its match if it has none. A reply without a match stays whole."""
    if reply.text is None:
        return reply
    try:
        match = pattern.search(reply.text, timeout=_PATTERN_SECONDS)
    except TimeoutError:
        match = None
    found = match and match[min(1, pattern.groups)]
    return replace(reply, text=found) if found and found.strip() else _flagged(reply, ["not_extracted"])


def _flagged(completion: Completion, flags: Iterable[str]) -> Completion:
    new = set(flags)
    return replace(completion, flags=tuple(sorted(new.union(completion.flags), key=FLAGS.index))) if new else completion


def _with_source_kept(whole: Completion, note: str, source: str) -> Completion:
    error = f"{whole.error}; {note}" if whole.error else note
    return _flagged(replace(whole, text=source, error=error), ["source_kept"])


def _flagged_pieces(row: SplitRow, pieces: Sequence[Completion]) -> str:
    """Says which pieces keep their source, and why."""
    line_ends = [match.start() for match in re.finditer("\n", row.text)]
    notes = []
    for number, (piece, (start, stop)) in enumerate(zip(pieces, row.spans, strict=True), 1):
        first, last = (bisect_left(line_ends, offset) + 1 for offset in (start, stop - 1))
        lines = f"line {first}" if first == last else f"lines {first}-{last}"
        if piece.flags:
            notes.append(f"piece {number} of {len(pieces)}, {lines}, keeps its source ({', '.join(piece.flags)})")
    return "; ".join(notes)


def _joined(pieces: Sequence[Completion]) -> Completion:
    """A chunked document's counts and flags, with an empty text. It takes the status of its worst piece."""
    if not pieces:
        return Completion(text="", status="ok", flags=("passed_through",))
    whole = Completion(
        text="",
        status="ok",
        reasoning="\n\n".join(piece.reasoning for piece in pieces if piece.reasoning) or None,
        tokens=tuple(chain.from_iterable(piece.tokens for piece in pieces)),
        prompt_tokens=sum(piece.prompt_tokens for piece in pieces),
        prefill_tokens=sum(piece.prefill_tokens for piece in pieces),
        reused_prompt_tokens=sum(piece.reused_prompt_tokens for piece in pieces),
        reused_output_tokens=sum(piece.reused_output_tokens for piece in pieces),
        saved_seconds=add_up(piece.saved_seconds for piece in pieces),
        steps=sum(piece.steps for piece in pieces),
        # Pieces run side by side, so their times don't add up.
        first_token_seconds=min((piece.first_token_seconds for piece in pieces if piece.steps), default=0.0),
        generation_seconds=max(piece.generation_seconds for piece in pieces),
        drafted_by_strategy=add_up(piece.drafted_by_strategy for piece in pieces),
        accepted_by_strategy=add_up(piece.accepted_by_strategy for piece in pieces),
        drafted_by_level=add_up(piece.drafted_by_level for piece in pieces),
        accepted_by_level=add_up(piece.accepted_by_level for piece in pieces),
        seconds_by_phase=add_up(piece.seconds_by_phase for piece in pieces),
    )
    whole = _flagged(whole, (flag for piece in pieces for flag in piece.flags))
    failed = [at for at, piece in enumerate(pieces) if piece.status != "ok"]
    if not failed:
        return whole
    worst = min(failed, key=lambda at: _WORST_FIRST.index(pieces[at].status))
    error = f"{len(failed)} of {counted(len(pieces), 'piece')} failed; piece {worst + 1}: {pieces[worst].error}"
    return replace(whole, status=pieces[worst].status, error=error)
