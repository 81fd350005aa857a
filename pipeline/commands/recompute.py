"""`redraft verify --recompute`: stored rows, generated again without speculation and with their own settings."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Literal, NamedTuple

from ..cluster.executor import call_once
from ..cluster.placement import WorkerResources
from ..config.job import Job
from ..config.sections import Cache
from ..config.speculation import Speculation
from ..errors import JobError
from ..input.reader import read_fields
from ..input.sharding import match_stored_input
from ..output.manifest import FileRange, Manifest
from ..requests import Request
from ..rewrite.group import RequestGroup
from ..rewrite.rewriter import Rewriter
from ..worker.config import Loader, ResolvedJob, resolve_stored_job
from ..worker.loading import load_rewriter

Verdict = Literal["equal", "near_tie", "different"]

_LOOK_BACK = 3  # two texts may have parted some tokens before one stops being the start of the other
_AROUND = 2  # tokens on each side of one, which show whether a text has that one in its place


class StoredRow(NamedTuple):
    shard: int
    file: int
    row: int
    settings: int
    text: str | None
    reasoning: str | None
    rewrite: int = 0  # its place in the manifest's `rewrites`


def recompute_rows(
    job: Job, manifest: Manifest, rows: Sequence[StoredRow], address: str | None, load: Loader = load_rewriter
) -> dict[StoredRow, Verdict]:
    input_plan, files = match_stored_input(job, manifest)
    readable = [row for row in rows if input_plan.is_readable(row.file)]
    if rows and not readable:
        raise JobError(
            "No row can be recomputed, since the input has changed. Name the old one with --set input.paths."
        )
    plain = {"speculation": Speculation.model_validate({"strategies": "none"}), "cache": Cache()}
    verdicts: dict[StoredRow, Verdict] = {}
    for index in sorted({row.settings for row in readable}):
        settings = manifest.settings[index]
        resolved = resolve_stored_job(settings.job_within(job).model_copy(update=plain), settings, files)
        own = [row for row in readable if row.settings == index]
        ranges = [(input_plan.files[row.file], row.row, row.row + 1) for row in own]
        judge = partial(_judge, resolved, load, own, ranges)
        judged = call_once(judge, address, resolved.workers, resolved.weight_bytes)
        verdicts.update(zip(own, judged, strict=True))
    return verdicts


def _judge(
    resolved: ResolvedJob,
    load: Loader,
    rows: Sequence[StoredRow],
    ranges: Sequence[FileRange],
    resources: WorkerResources | None,
) -> list[Verdict]:
    read = read_fields(ranges, resolved.templates.fields)
    rewriter = load(resolved, resources)
    takes_replies = not resolved.job.editing.minimal and resolved.job.checks.on_flag == "mark"
    verdicts: list[Verdict] = []
    with closing(rewriter.backend):
        group = rewriter.prepare(read.fields, read.sources, [[row.rewrite] for row in rows])
        for at, (stored, fresh) in enumerate(zip(rows, rewriter.run_alone(group), strict=True)):
            if (fresh.text, fresh.reasoning) == (stored.text, stored.reasoning):
                verdicts.append("equal")
                continue
            ties = TieCheck(rewriter, stored.text, stored.reasoning)
            is_reply = takes_replies and TieCheck(rewriter, fresh.text, fresh.reasoning).holds(group, at)
            is_explained = ties.explains(group, at) if is_reply else ties.may_explain(group, at)
            verdicts.append("near_tie" if is_explained else "different")
    return verdicts


def _replies(group: RequestGroup, row: int) -> list[tuple[Request, list[int]]]:
    return [(request, group.generations[request.id].tokens.tolist()) for request in group.requests_of(row)]


class TieCheck:
    """Whether rounding explains a difference: would slightly other logits have chosen the stored text's token?"""

    def __init__(self, rewriter: Rewriter, text: str | None, reasoning: str | None) -> None:
        """`text` and `reasoning` are the stored ones."""
        self._rewriter = rewriter
        self._text = text or ""
        self._reasoning = reasoning

    def holds(self, group: RequestGroup, row: int) -> bool:
        """Whether the text holds this row's replies as they were written."""
        is_chunked = group.rows[row].document is not None
        return all(self._is_stored(tokens, is_chunked) for _, tokens in _replies(group, row))

    def may_explain(self, group: RequestGroup, row: int) -> bool:
        """For a text that took only some of the replies. The rest is lost, so a tie at any difference must do."""
        stored = " ".join(self._text.split())
        for request, tokens in _replies(group, row):
            for at, token in enumerate(tokens):
                near = self._rewriter.codec.decoder.text_of(tokens[max(0, at - _AROUND) : at + _AROUND + 1])
                is_stored = " ".join(near.strip("\ufffd").split()) in stored
                if not is_stored and self._rewriter.backend.near_ties(request, tokens[:at]) - {token}:
                    return True
        return False

    def explains(self, group: RequestGroup, row: int) -> bool:
        """For each piece of this row of `group` that differs."""
        is_chunked = group.rows[row].document is not None
        pieces = _replies(group, row)
        differing = [(request, tokens) for request, tokens in pieces if not self._is_stored(tokens, is_chunked)]
        if differing:
            return all(self._parts_at_a_tie(request, tokens, is_chunked) for request, tokens in differing)
        # All that was written is stored, so the stored text goes on where some piece has ended.
        return any(self._parts_at_a_tie(request, tokens, is_chunked) for request, tokens in pieces)

    def _is_stored(self, tokens: Sequence[int], is_chunked: bool) -> bool:
        """Whether the stored text begins with these tokens or, for a piece of it, holds them anywhere."""
        reply = self._rewriter.codec.decoder.decode(tokens)
        text, reasoning = ((part or "").rstrip("\ufffd") for part in (reply.text, reply.reasoning))
        has_text = text.strip() in self._text if is_chunked else self._text.startswith(text)
        return has_text and (self._reasoning is None or reasoning in self._reasoning)

    def _parts_at_a_tie(self, request: Request, tokens: list[int], is_chunked: bool) -> bool:
        unstored = (at for at in range(len(tokens)) if not self._is_stored(tokens[: at + 1], is_chunked))
        parting = next(unstored, len(tokens) - 1)
        for at in range(parting, max(-1, parting - _LOOK_BACK), -1):
            others = self._rewriter.backend.near_ties(request, tokens[:at]) - {tokens[at]}
            if any(self._is_stored([*tokens[:at], other], is_chunked) for other in others):
                return True
        return False
