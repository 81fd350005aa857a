"""The shard plan: matching it to today's input, and cutting new shards. A shard never gains rows."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..config.job import Job
from ..errors import JobError, listing, wrap_errors
from ..output.manifest import Amendment, Manifest, PlannedFile, Span
from ..output.pending import count_rows
from ..storage.files import locate
from .columns import require_fit
from .discovery import InputFile, discover_input
from .sizes import RowSizes, even_out

# A few minutes of work for one worker: at most this many rows, and about this many bytes of text.
_CPU_SHARD = (256, 128 << 10)
_GPU_SHARD = (16384, 4 << 20)
_SHARDS_FOR_EACH_WORKER = 4
_FEWEST_ROWS = 8
_KEPT_BYTES = 16 << 20  # in a shard; writing or reading its part takes a few times as much memory


@dataclass(frozen=True)
class InputPlan:
    """The files of a plan as they now are, and the rows that it doesn't cover yet."""

    files: tuple[PlannedFile, ...]
    new_spans: tuple[Span, ...]
    text_bytes: float  # of the new rows
    kept_bytes: Mapping[int, Sequence[tuple[int, int]]]  # by file with new rows; see `InputFile`
    shards: tuple[tuple[Span, ...], ...]  # that are planned already, less the rows that are gone
    amendments: tuple[Amendment, ...]
    frozen: frozenset[int]  # files that have changed or vanished, and whose rows are kept as they are

    @property
    def new_rows(self) -> int:
        return count_rows(self.new_spans)

    def current(self, found: Sequence[InputFile]) -> list[InputFile]:
        """Those of `found` that the plan stands for."""
        planned = {file.url for at, file in enumerate(self.files) if at not in self.frozen}
        return [file for file in found if file.url in planned] or list(found)

    def is_readable(self, file: int) -> bool:
        return file not in self.frozen or self.files[file].staged is not None

    def require_readable(self, spans: Iterable[Span]) -> None:
        if lost := sorted({self.files[span.file].url for span in spans if not self.is_readable(span.file)}):
            raise JobError(
                f"Some rows of {listing(lost, 5)} are still to be rewritten, but the file has changed or vanished. "
                "Restore it, or set input.on_changed: redo."
            )


def match_input(
    job: Job, stored: Manifest | None, found: Sequence[InputFile], applied: Collection[int] = ()
) -> InputPlan:
    """The `applied` files have changed only by taking their own rewrites, so their rows stay as they are."""
    planned = stored.files if stored else ()
    known, new, stale = pair_files(planned, found)
    changed = {at: cause for at, cause in stale.items() if at not in applied}
    _refuse_unwanted(job, changed, new if stored else [])
    new = [] if stored and job.input.on_new == "ignore" else new
    redone = set(changed) if job.input.on_changed == "redo" else set()
    unfitted = [
        now
        for at, now in enumerate(known)
        if at in redone or (now and not planned[at].planned_rows and _changed(planned[at], now))
    ]
    for file in [*new, *unfitted]:
        if stored and file and file.rows:
            require_fit(file, stored.kept, keeps_all=job.output.keep_columns == "all")

    files = [
        _replanned(own, now, at in stale, at in redone)
        for at, (own, now) in enumerate(zip(planned, known, strict=True))
    ]
    names = {file.name for file in planned}
    files += [_planned(file, file.url if file.name in names else file.name) for file in new]
    done = sum(file.planned_rows for file in files)
    if job.input.limit is not None and job.input.limit < done:
        raise JobError(
            f"input.limit is {job.input.limit}, but this run already covers {done} rows. "
            "A limit can only be raised; use another output folder or --restart."
        )
    frozen = frozenset(stale.keys() - redone)
    _forget_deleted_packs(files, frozen)
    spans = []
    text_bytes = 0.0
    kept_bytes = {}
    for at, now in enumerate([*known, *new]):
        if now is None or at in frozen:
            continue
        start = files[at].planned_rows
        stop = now.rows if job.input.limit is None else min(now.rows, start + job.input.limit - done)
        if stop > start:
            spans.append(Span(at, start, stop))
            files[at] = files[at].model_copy(update={"planned_rows": stop})
            done += stop - start
            text_bytes += now.text_bytes * (stop - start) / now.rows
            kept_bytes[at] = now.kept_bytes
    return InputPlan(tuple(files), tuple(spans), text_bytes, kept_bytes, *_amended(stored, files, redone), frozen)


def match_stored_input(job: Job, stored: Manifest) -> tuple[InputPlan, list[InputFile]]:
    """For a command that adds no rows: the plan as it stands, and its files that are as they were."""
    unchanged = {"on_new": "ignore", "on_changed": "keep", "limit": stored.input_rows}
    job = job.model_copy(update={"input": job.input.model_copy(update=unchanged)})
    found = discover_input(job, stored.files)
    plan = match_input(job, stored, found)
    return plan, plan.current(found)


def _forget_deleted_packs(files: list[PlannedFile], frozen: Iterable[int]) -> None:
    """A frozen file can be read only from its staged copy, which the user is free to delete."""
    packs = {at: staged.url for at in frozen if (staged := files[at].staged)}
    with wrap_errors(JobError, "look for the staged copies of the input"):
        deleted = {url for url in set(packs.values()) if not locate(url).exists()}
    for at, url in packs.items():
        if url in deleted:
            files[at] = files[at].model_copy(update={"staged": None})


def _refuse_unwanted(job: Job, stale: dict[int, str], new: Sequence[InputFile]) -> None:
    if stale and job.input.on_changed == "refuse":
        raise JobError(
            f"The output folder belongs to a job with other input: {listing(stale.values(), 5)}.\n"
            "To rewrite only such files, add --set input.on_changed=redo; `keep` leaves their rows. Or else restore "
            "the input, choose another output folder, or discard the earlier results with --restart."
        )
    if new and job.input.on_new == "refuse":
        raise JobError(
            f"The input has new files since this run was planned: {listing((file.name for file in new), 5)}. "
            "Set input.on_new to add or ignore."
        )


def _planned(file: InputFile, name: str) -> PlannedFile:
    facts = {key: getattr(file, key) for key in ("url", "rows", "size", "stamp", "digest", "partitions", "source")}
    return PlannedFile(name=name, planned_rows=0, step=file.step, **facts)


def _replanned(earlier: PlannedFile, now: InputFile | None, is_stale: bool, is_redone: bool) -> PlannedFile:
    if is_stale and not is_redone:
        return earlier.model_copy(update={"url": now.url}) if now else earlier
    if now is None:
        return earlier.model_copy(update={"rows": 0, "planned_rows": 0, "staged": None})
    kept = {
        "planned_rows": min(earlier.planned_rows, now.rows),
        "partitions": earlier.partitions if earlier.planned_rows else now.partitions,
        "staged": earlier.staged if earlier.digest == now.digest else None,
    }
    return _planned(now, earlier.name).model_copy(update=kept)


def _amended(
    stored: Manifest | None, files: Sequence[PlannedFile], redone: set[int]
) -> tuple[tuple[tuple[Span, ...], ...], tuple[Amendment, ...]]:
    """A redone file's rows stay in their shards, as far as it still has them."""
    if not stored:
        return (), ()
    if not redone:
        return stored.shards, stored.amendments
    shards = list(stored.shards)
    rows = {}
    for shard, spans in enumerate(stored.shards):
        if any(span.file in redone for span in spans):
            clipped = (span._replace(stop=min(span.stop, files[span.file].planned_rows)) for span in spans)
            shards[shard] = tuple(span for span in clipped if span.stop > span.start)
            rows[shard] = tuple(span for span in shards[shard] if span.file in redone)
    return tuple(shards), (*stored.amendments, Amendment(cause="input", settings=0, rows=rows))


def auto_shards(
    plan: InputPlan, workers: int, sizes: RowSizes | None = None, *, on_gpu: bool, rewrites: int = 1
) -> Iterator[tuple[Span, ...]]:
    """The new rows in shards of a few minutes' work, and in smaller ones where their kept columns are wide.

    With `sizes`, they are also smaller where rows are long, and at the end of the run. A row with several
    `rewrites` counts as that many.
    """
    most_rows, most_bytes = _GPU_SHARD if on_gpu else _CPU_SHARD
    by_size = most_bytes * plan.new_rows / max(1.0, plan.text_bytes)
    spread = max(plan.new_rows / (_SHARDS_FOR_EACH_WORKER * workers), min(_FEWEST_ROWS, plan.new_rows / workers))
    shard_rows = max(1, math.ceil(min(most_rows / rewrites, by_size / rewrites, spread)))
    shards = _cut(((span, row_bytes * rewrites) for span, row_bytes in _by_row_group(plan)), shard_rows)
    return even_out(list(shards), sizes, workers, shard_rows) if sizes else shards


def cut_shards(spans: Sequence[Span], shard_rows: int) -> Iterator[tuple[Span, ...]]:
    """Shards of exactly `shard_rows`, but for the last."""
    return _cut(((span, 0) for span in spans), shard_rows)


def _by_row_group(plan: InputPlan) -> Iterator[tuple[Span, int]]:
    """The new rows, with the kept bytes of an average row of their group."""
    for file, start, stop in plan.new_spans:
        first = 0
        for rows, size in plan.kept_bytes[file]:
            span = Span(file, max(start, first), min(stop, first + rows))
            if span.start < span.stop:
                yield span, size // rows
            first += rows


def _cut(spans: Iterable[tuple[Span, int]], shard_rows: int) -> Iterator[tuple[Span, ...]]:
    """Each span comes with the bytes of one of its rows."""
    shard: list[Span] = []
    rows = size = 0
    for (file, start, stop), row_bytes in spans:
        while start < stop:
            if shard and (rows == shard_rows or size + row_bytes > _KEPT_BYTES):
                yield tuple(shard)
                shard = []
                rows = size = 0
            fitting = max(1, (_KEPT_BYTES - size) // row_bytes) if row_bytes else shard_rows
            count = min(shard_rows - rows, fitting, stop - start)
            goes_on = shard and (shard[-1].file, shard[-1].stop) == (file, start)
            shard.append(Span(file, shard.pop().start if goes_on else start, start + count))
            start += count
            rows += count
            size += count * row_bytes
    if shard:
        yield tuple(shard)


def pair_files(
    planned: Sequence[PlannedFile], found: Sequence[InputFile]
) -> tuple[list[InputFile | None], list[InputFile], dict[int, str]]:
    """Today's file for each planned one, by its place or, if the input has moved, by its name; the new files; and
    what has become of each planned one that is no longer as it was."""
    unclaimed = {file.url: file for file in found}
    known = [unclaimed.pop(file.url, None) for file in planned]
    missing = {at: file for at, file in enumerate(planned) if known[at] is None}
    for at, url in _likely_moves(missing, unclaimed.values()):
        known[at] = known[at] or unclaimed.pop(url, None)
    stale = {}
    for at, file in enumerate(planned):
        now = known[at]
        if not file.planned_rows:
            continue
        if now is None:
            stale[at] = f"{file.url} is no longer part of it"
        elif _changed(file, now):
            stale[at] = f"{now.url} has changed"
        elif file.source and now.source and file.source.dialect != now.source.dialect:
            keys = "sheet, header_row or text_column" if file.format == "xlsx" else "encoding, delimiter or quoting"
            raise JobError(
                f"{now.url} was read with another input.format, {keys}. "
                "Restore those, choose another output folder, or discard the earlier results with --restart."
            )
    return known, list(unclaimed.values()), stale


def _likely_moves(missing: Mapping[int, PlannedFile], found: Iterable[InputFile]) -> list[tuple[int, str]]:
    """Where each missing file may be now, the closest matches first.

    A name takes in more folders when two files share it, so one file may be `notes.md` in the plan and `a/notes.md`
    today. Two files match if each one's URL ends in the other's name.
    """
    by_name = {file.name: file.url for file in found}
    moves = []
    for at, file in missing.items():
        steps = file.url.split("/")
        endings = {file.name, *("/".join(steps[start:]) for start in range(len(steps)))}
        for url in (by_name[ending] for ending in endings if ending in by_name):
            # A file whose name was taken already is named by its URL.
            if file.name == file.url or url.endswith(f"/{file.name}") or url == by_name.get(file.name):
                shared = max((len(ending) for ending in endings if url.endswith(f"/{ending}")), default=0)
                moves.append((-shared, at, url))
    return [(at, url) for _, at, url in sorted(moves)]


def _changed(file: PlannedFile, now: InputFile) -> bool:
    return not file.matches(now.size, now.stamp, now.digest)
