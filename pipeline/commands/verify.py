"""`redraft verify`: is each input row there, once and whole?"""

import heapq
import logging
import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple, get_args

import pyarrow as pa

from ..config.job import Job
from ..errors import JobError, RedraftError, Unfinished, listing, wrap_errors
from ..input.applied import applied_at
from ..input.discovery import discover_input
from ..input.sharding import pair_files
from ..output.folder import OutputFolder, UnsoundPart, open_run, part_name, stats_in_footer
from ..output.manifest import Manifest
from ..output.parts import identities_of, stored_result_fields
from ..output.pending import outdated, pending_work, rows_of
from ..output.status import take_inventory
from ..storage.files import map_in_threads
from .recompute import StoredRow, Verdict, recompute_rows

log = logging.getLogger(__name__)

_PARTS_AT_ONCE = 8
_BYTES_AT_ONCE = 64 << 20  # of parts as they are stored
_MENDS = {
    **dict.fromkeys(("missing", "damaged", "outdated"), "Run the job again to make it."),
    **dict.fromkeys(("duplicated", "foreign"), "Move it away, and run the job again."),
    "changed": "Run the job with input.on_changed: redo.",
    "different": "Check that the model, the input and the part are unchanged; deleting the part has it made again.",
}


class Problem(NamedTuple):
    kind: str
    name: str
    cause: str


def verify(
    output: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    recompute: int = 0,
    address: str | None = None,
) -> dict[str, Any]:
    """Read every part of a run, and return what `redraft verify --json` prints. Raises RedraftError for any problem.

    `recompute` rows are decoded again without speculation. `overrides` say where the input or the model has moved.
    """
    if not isinstance(recompute, int) or recompute < 0:
        raise JobError(f"--recompute takes a number of rows; got {recompute!r}.")
    folder, manifest = open_run(output)
    job = manifest.stored_job(folder.url, overrides or {})
    inventory = take_inventory(folder, manifest)
    present = inventory.finished.keys() | inventory.unsound.keys()
    missing = set(range(len(manifest.shards))) - present
    stale = outdated(manifest, inventory.finished)
    parts = _PartChecker(folder, manifest, recompute)
    largest = max((stats.part_bytes or 0 for stats in inventory.finished.values()), default=0)
    parts.read(sorted(present - stale), at_once=min(_PARTS_AT_ONCE, 1 + _BYTES_AT_ONCE // max(1, largest)))
    problems = [
        *(Problem("missing", part_name(shard), f"{folder.part(shard).url} is missing") for shard in sorted(missing)),
        *(Problem(error.kind, part_name(shard), str(error)) for shard, error in parts.unsound.items()),
        *(Problem("outdated", part_name(shard), f"{folder.part(shard).url} is of earlier input") for shard in stale),
        *(_stray(folder, name, manifest.run_id) for name in inventory.strays),
        *_changed_input(job, folder, manifest),
    ]
    work = pending_work(manifest.shards, manifest.amendments, inventory.finished)
    if awaiting := sum(1 for shard, pending in work.items() if pending.amends and shard not in stale):
        log.warning(f"Parts that still await a retry: {awaiting:,}. Run the job to finish it.")
    if missing and folder.has_driver():
        log.warning("A run may still be at work in this folder.")
    if parts.unsound:
        try:
            with wrap_errors(RedraftError, "note the damage for the next run"):
                folder.damage.note(parts.unsound)
        except RedraftError as error:
            log.warning(f"{error}. Delete the damaged parts before you run the job.")
    checked = recompute_rows(job, manifest, parts.sample(), address) if recompute else {}
    for row, verdict in checked.items():
        if verdict == "different":
            cause = f"row {row.row} of {manifest.files[row.file].name} comes out differently without speculation"
            if manifest.settings[0].has_several_rewrites:
                cause += ", in sample {1} of the prompt {0}".format(*manifest.rewrites[row.rewrite])
            if (backend := manifest.settings[row.settings].decisive["backend.name"]) != "native":
                cause += f"; with the backend {backend}, rounding or sampling alone can cause that"
            problems.append(Problem("different", part_name(row.shard), cause))
    verdicts = Counter(checked.values())
    result = {
        "output": folder.url,
        "ok": not problems,
        "parts_awaiting_retry": awaiting,
        "rows": manifest.rows,
        "rows_found": parts.rows,
        "shards": len(manifest.shards),
        "problems": [problem._asdict() for problem in problems],
        "recomputed": {"rows": len(checked), **{verdict: verdicts[verdict] for verdict in get_args(Verdict)}},
    }
    if problems:
        lines = [f"  {problem.kind}: {problem.cause}. {_MENDS[problem.kind]}" for problem in problems[:20]]
        raise Unfinished("\n".join([f"Problems in {folder.url} ({len(problems):,}):", *lines]), result)
    return result


class _PartChecker:
    """Checks parts against the plan, and draws an even sample of their decoded rows."""

    def __init__(self, folder: OutputFolder, manifest: Manifest, sample_rows: int) -> None:
        self._folder = folder
        self._manifest = manifest
        self._sample_rows = sample_rows
        self._column = manifest.settings[0].column
        self._names = [*manifest.kept.names, *(field.name for field in stored_result_fields(manifest.settings[0]))]
        self._drawn: list[tuple[float, StoredRow]] = []
        self.rows = 0
        self.unsound: dict[int, UnsoundPart] = {}

    def read(self, shards: list[int], *, at_once: int) -> None:
        for shard, part in zip(shards, map_in_threads(self._checked, shards, at_once=at_once), strict=True):
            if isinstance(part, UnsoundPart):
                self.unsound[shard] = part
            else:
                self.rows += len(part)
                self._draw(shard, part)

    def sample(self) -> list[StoredRow]:
        return sorted((row for _, row in self._drawn), key=lambda row: (row.file, row.row, row.rewrite))

    def _checked(self, shard: int) -> pa.Table | UnsoundPart:
        """The part without its kept columns, which may be wide."""
        manifest = self._manifest
        url = self._folder.part(shard).url
        try:
            with wrap_errors(RedraftError, f"read {url}"):
                self._folder.read_stats(shard, manifest.run_id)
            part = self._folder.read_part(shard)
        except UnsoundPart as error:
            return error
        if part.column_names != self._names:
            return UnsoundPart(f"{url} doesn't have the run's columns")
        rows = [(manifest.files[file].name, row) for file, row in rows_of(manifest.shards[shard])]
        planned = [row + rewrite for row, rewrite in product(rows, manifest.rewrites)]
        found = identities_of(part, self._column, several=manifest.settings[0].has_several_rewrites)
        if found != planned:
            lost = len(set(planned) - set(found))
            twice = len(found) - len(set(found))
            return UnsoundPart(f"{url} doesn't hold its {len(planned):,} rows in order: {lost} lack, {twice} repeat")
        return part.drop_columns(manifest.kept.names)

    def _draw(self, shard: int, part: pa.Table) -> None:
        if not self._sample_rows:
            return
        chance = random.Random(shard)
        column = self._column
        places = list(product(rows_of(self._manifest.shards[shard]), range(len(self._manifest.rewrites))))
        tokens = part.select([f"{column}_stats"]).flatten()[f"{column}_stats.output_tokens"].to_pylist()
        lots = heapq.nsmallest(self._sample_rows, ((chance.random(), at) for at, count in enumerate(tokens) if count))
        names = [name for name in self._names if name in (column, f"{column}_reasoning", f"{column}_source")]
        for lot, at in lots:
            [row] = part.select(names).slice(at, 1).to_pylist()
            texts = row[column], row.get(f"{column}_reasoning")
            place, rewrite = places[at]
            self._drawn.append((lot, StoredRow(shard, *place, row[f"{column}_source"]["settings"], *texts, rewrite)))
        self._drawn = heapq.nsmallest(self._sample_rows, self._drawn, key=lambda entry: entry[0])


def _stray(folder: OutputFolder, name: str, run_id: str) -> Problem:
    file = folder.root.join(name)
    with suppress(RedraftError, OSError):
        return Problem("duplicated", name, f"{file.url} is a copy of {part_name(stats_in_footer(file, run_id).shard)}")
    return Problem("foreign", name, f"{file.url} was not written by this run")


def _changed_input(job: Job, folder: OutputFolder, manifest: Manifest) -> Iterator[Problem]:
    """Input that is gone, or has taken its rewrite, is no fault of the output's."""
    try:
        known, new, stale = pair_files(manifest.files, discover_input(job, manifest.files))
    except JobError as error:
        log.warning(f"Checked against the stored plan alone, not the input. {error}")
        return
    if new:
        log.warning(f"The input has files that the run doesn't cover: {listing((file.name for file in new), 5)}.")
    if gone := [manifest.files[at].url for at in stale if known[at] is None]:
        log.warning(f"The input no longer has {listing(gone, 5)}.")
    if job.input.on_changed != "keep":
        changed = {at: now.url for at in stale if (now := known[at])}
        applied = applied_at(changed, folder, manifest)
        yield from (Problem("changed", manifest.files[at].name, stale[at]) for at in changed if at not in applied)
