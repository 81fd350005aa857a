"""A run with the earlier runs whose output it read, so that its rows can be traced back to their first sources."""

import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..config.fields import normalize_name
from ..errors import JobError, RedraftError, counted, listing, wrap_errors
from ..input.edited import edited_files, url_now
from ..input.steps import place_in_run
from ..output.folder import OutputFolder, part_name
from ..output.manifest import Manifest
from ..output.parts import sources_of
from ..output.rewrites import Rewrite, rewrite_columns, rewrites_in

log = logging.getLogger(__name__)


class Run(NamedTuple):
    folder: OutputFolder
    manifest: Manifest

    @property
    def column(self) -> str:
        return self.manifest.settings[0].column


class TracedPart(NamedTuple):
    """Some rows of a run. For each step, from the first on, a table has the rows that they came from."""

    runs: Sequence[Run]
    tables: Sequence[pa.Table]

    def results(self, suffix: str) -> list[pa.ChunkedArray]:
        """Each step's column with this suffix, such as `_flags`."""
        return [table[run.column + suffix] for run, table in zip(self.runs, self.tables, strict=True)]

    def failed_earlier(self) -> np.ndarray:
        """Which rows the last step skipped, since an earlier one had failed or cut them off."""
        *earlier, last = self.results("_status")
        has_failed = np.zeros(len(last), bool)
        for statuses in earlier:
            has_failed |= ~pc.is_in(statuses, pa.array(["ok", "empty_input"])).to_numpy()
        return has_failed & pc.equal(last, "empty_input").to_numpy()

    def where(self, is_kept: np.ndarray) -> Self:
        return self if is_kept.all() else self._replace(tables=[_filtered(table, is_kept) for table in self.tables])

    def rows(self) -> pa.Table:
        """The last step's rows. Their source column names the first source."""
        part = self.tables[-1]
        if len(self.tables) == 1:
            return part
        first, *_, last = (column.combine_chunks() for column in self.results("_source"))
        values = [first.field("file"), first.field("row"), last.field("settings")]
        name = f"{self.runs[-1].column}_source"
        sources = pa.StructArray.from_arrays(values, fields=list(last.type))
        return part.set_column(part.schema.get_field_index(name), name, sources)

    def rewrites(self) -> list[Rewrite]:
        """The last step's texts, as rewrites of the first sources."""
        by_step = (rewrites_in(table, run.manifest) for run, table in zip(self.runs, self.tables, strict=True))
        return [reduce(lambda earlier, later: later.after(earlier), steps) for steps in zip(*by_step, strict=True)]


class Lineage:
    """`runs` has the first step first. Where an earlier one is gone or has changed, `lost` says so, and the fix."""

    def __init__(self, folder: OutputFolder, manifest: Manifest) -> None:
        self.runs = [Run(folder, manifest)]
        self.lost: str | None = None
        self._results = lru_cache(4)(self._read_results)  # neighbouring shards share a part
        self._shards: list[dict[str, int]] = []  # for each later step, the earlier shard of each of its input files
        try:
            with wrap_errors(JobError, f"read the earlier steps of {folder.url}"):
                while earlier := self._step_before(self.first):
                    self.runs.insert(0, earlier)
        except RedraftError as error:
            self.lost = str(error)

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def last(self) -> Run:
        return self.runs[-1]

    def parts(self, shards: Sequence[int]) -> Iterator[TracedPart]:
        return (self.trace(self.last.folder.read_part(shard)) for shard in shards)

    def trace(self, part: pa.Table) -> TracedPart:
        """Of the last step's columns, `part` needs only the source."""
        tables = [part]
        for step in reversed(range(len(self.runs) - 1)):
            by_file = groupby(sources_of(tables[0], self.runs[step + 1].column), lambda source: source[0])
            found = [
                self._results(step, self._shards[step][file]).take([row for _, row in own]) for file, own in by_file
            ]
            tables.insert(0, pa.concat_tables(found or [self._results(step, min(self._shards[step].values()))[:0]]))
        return TracedPart(self.runs, tables)

    def require_one_text(self) -> None:
        """Refuse to treat the last text as the first source's, if a step worked on something else."""
        for earlier, later in zip(self.runs, self.runs[1:], strict=False):
            field = normalize_name(later.manifest.fields[0])
            step = next(file.step for file in later.manifest.files if file.step)
            if field not in map(normalize_name, [*step.rewrite_fields, earlier.manifest.fields[0]]):
                raise JobError(
                    f"The run in {later.folder.url} rewrote the column '{later.manifest.fields[0]}', which can't take "
                    "the place of a document. Export it as a table or a folder."
                )

    def _read_results(self, step: int, shard: int) -> pa.Table:
        folder, manifest = self.runs[step]
        return folder.read_part(shard, rewrite_columns(manifest))

    def _step_before(self, run: Run) -> Run | None:
        """None unless all of the run's input is the output of one other run."""
        files = [file for file in run.manifest.files if file.planned_rows]
        places = {file.name: place for file in files if file.step and (place := place_in_run(file.url))}
        urls = {url for url, _ in places.values()}
        if len(urls) != 1 or len(places) < len(files):
            return None
        folder = OutputFolder(url_now(urls.pop(), run.manifest, run.folder.root))
        if any(folder.url == own.folder.url for own in self.runs):  # it was made anew, from a later step's output
            return None
        shards = {name: shard for name, (_, shard) in places.items()}
        manifest = folder.read_manifest()
        if manifest is None or not set(map(part_name, shards.values())).issubset(folder.root.names()):
            raise JobError(f"The earlier step in {folder.url} is gone, or lacks parts that this run read. Restore it.")
        if changed := edited_files(run.manifest, run.folder):
            raise JobError(
                f"The earlier step in {folder.url} has changed since this run read it: {listing(changed, 5)}. "
                f"Run the job of {run.folder.url} with --set input.on_changed=redo."
            )
        if unread := sum(1 for spans in manifest.shards if spans) - sum(1 for file in run.manifest.files if file.rows):
            log.warning(
                f"The run in {run.folder.url} lacks the rows of {counted(unread, 'shard')} of the earlier step in "
                f"{folder.url}. To add them, finish that step and then run this job again."
            )
        self._shards.insert(0, shards)
        return Run(folder, manifest)


def _filtered(table: pa.Table, is_kept: np.ndarray) -> pa.Table:
    try:
        return table.filter(is_kept)
    except pa.ArrowNotImplementedError:  # Arrow can't filter its view types, but it can slice them
        edges = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).reshape(-1, 2)
        return pa.concat_tables([table[start:stop] for start, stop in edges] or [table.schema.empty_table()])
