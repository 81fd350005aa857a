"""The output folder. It is a run's only state: a part that is there is complete."""

import json
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import JobError, RedraftError, listing, wrap_errors
from ..storage.files import Location, is_leftover, locate
from ..storage.parquet import NotParquet, ParquetBuffer, read_footer
from .lease import Lease, leased
from .manifest import FORMAT, Manifest
from .parts import FOOTER_KEY
from .stats import SCHEMA, ShardStats

_TABLE_ROWS = 1024  # converted at once


class Damage:
    """Parts that can't stay: the note that `verify` leaves about them, and the folder that they are moved to."""

    def __init__(self, folder: Location, part: Callable[[int], Location]) -> None:
        """`folder` is `_redraft`, and `part` locates a shard's part."""
        self._note = folder.join("damage.json")
        self._aside = folder.join("set-aside")
        self._part = part

    def note(self, shards: Iterable[int]) -> None:
        """For the next run, which reads no part that its statistics vouch for."""
        stamps = {shard: self._part(shard).stamp() for shard in shards}
        self._note.publish(json.dumps({"format": FORMAT, "stamps": stamps}).encode())

    def noted(self, present: Iterable[int]) -> set[int]:
        """Those of these parts that haven't been written since they were noted."""
        try:
            stamps = json.loads(self._note.read())["stamps"]
        except (FileNotFoundError, ValueError):
            return set()
        return {shard for shard in present if str(shard) in stamps and self._part(shard).stamp() == stamps[str(shard)]}

    def set_aside(self, shards: Iterable[int]) -> None:
        """Out of every reader's way, but not lost: it may be the user's own file. The note goes too."""
        for part in map(self._part, shards):
            with suppress(FileNotFoundError):
                self._aside.join(f"{part.path.rpartition('/')[2]}.{time.time():.0f}").publish(part.read())
            part.remove()
        self.forget()

    def forget(self) -> None:
        self._note.remove()


class ShardFiles:
    """A file for each shard, which other workers and the domain's cache learn from, until the run ends."""

    def __init__(self, own: Location, kind: str) -> None:
        """`own` is `_redraft`."""
        self._folder = own.join(kind)
        self._kind = kind
        self._name = re.compile(rf"(\d{{8}})\.{kind}")

    def of(self, shard: int) -> Location:
        return self._folder.join(f"{shard:08d}.{self._kind}")

    def shards(self) -> set[int]:
        return {int(match[1]) for name in self._folder.names() if (match := self._name.fullmatch(name))}

    def remove(self) -> None:
        self._folder.remove_all(
            name for name in self._folder.names() if self._name.fullmatch(name) or is_leftover(name)
        )


class UnsoundPart(RedraftError):
    """`kind` is damaged, duplicated or foreign."""

    def __init__(self, message: str, kind: str = "damaged") -> None:
        super().__init__(message)
        self.kind = kind


class OutputFolder:
    def __init__(self, url: str) -> None:
        self.url = url
        self.root = locate(url)
        self._own = self.root.join("_redraft")
        self._manifest = self._own.join("manifest.json")
        self._stats = self._own.join("stats.parquet")
        self.damage = Damage(self._own, self.part)
        self.tokens = ShardFiles(self._own, "tokens")
        self.results = ShardFiles(self._own, "results")
        self.staged = self._own.join("staged")
        self._success = self.root.join("_SUCCESS")

    def leased(self) -> AbstractContextManager[Lease]:
        return leased(self.url, self._own.join("drivers"))

    def has_driver(self) -> bool:
        """One that was killed still counts."""
        return bool(self._own.join("drivers").names())

    def read_manifest(self) -> Manifest | None:
        with wrap_errors(JobError, f"read {self._manifest.url}"):
            try:
                data = self._manifest.read()
            except (FileNotFoundError, NotADirectoryError):
                return None
            try:
                return Manifest.from_bytes(data).with_packs_in(self.staged)
            except ValueError:
                raise JobError(
                    f"The run's manifest {self._manifest.url} is damaged: it is cut short or altered. Restore it from "
                    f"a copy of the folder. Or else start anew: choose another output folder, or move {self.url} "
                    "away. --restart can't clear it, since only the manifest says which files are the run's. "
                    "Its parts can still be read as parquet."
                ) from None

    def require_manifest(self, expected: Manifest | None) -> None:
        """Call it once the lease is held."""
        if self.read_manifest() != expected:
            raise JobError(f"Another run has just changed {self.url}. Run the command again.")

    def require_unused(self) -> None:
        with wrap_errors(JobError, f"use {self.url} as the output folder"):
            if self.root.fs.isfile(self.root.path):
                raise JobError(f"The output {self.url} is a file. Name a folder.")
            names = {name for name in self.root.names() if not name.startswith(".")}
        if others := names - {"_redraft", "lost+found"}:
            raise JobError(
                f"The output folder {self.url} holds files that are no Redraft run's ({listing(sorted(others), 3)}). "
                "Choose an empty or new folder."
            )

    def write_manifest(self, manifest: Manifest) -> None:
        self._manifest.publish(manifest.model_copy(update={"format": FORMAT}).model_dump_json().encode())

    def part(self, shard: int) -> Location:
        return self.root.join(part_name(shard))

    def read_part(self, shard: int, columns: list[str] | None = None) -> pa.Table:
        part = self.part(shard)
        with wrap_errors(RedraftError, f"read {part.url}"):
            data = part.read()
        with wrap_errors(UnsoundPart, f"read {part.url}"):
            return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(columns)

    def read_stats(self, shard: int, run_id: str) -> ShardStats:
        """The statistics in a part's footer. Raises UnsoundPart."""
        stats = stats_in_footer(self.part(shard), run_id)
        if stats.shard != shard:
            raise UnsoundPart(f"{self.part(shard).url} is a copy of {part_name(stats.shard)}", "duplicated")
        return stats

    def read_stats_table(self, run_id: str) -> list[ShardStats]:
        """`stats.parquet`, if it is this run's. The footers hold the same."""
        try:
            file = pq.ParquetFile(pa.BufferReader(self._stats.read()))
            if json.loads((file.metadata.metadata or {}).get(FOOTER_KEY, "{}")).get("run_id") != run_id:
                return []
            return [
                ShardStats.from_columns(columns)
                for batch in file.iter_batches(_TABLE_ROWS)
                for columns in batch.to_pylist(maps_as_pydicts="strict")
            ]
        except (OSError, ValueError, pa.ArrowException):
            return []

    def write_stats_table(self, run_id: str, shards: Iterable[ShardStats]) -> None:
        ordered = sorted(shards, key=lambda stats: stats.shard)
        batches = [
            pa.RecordBatch.from_pylist([stats.to_columns() for stats in ordered[at : at + _TABLE_ROWS]], SCHEMA)
            for at in range(0, len(ordered), _TABLE_ROWS)
        ]
        table = pa.Table.from_batches(batches, SCHEMA)
        label = json.dumps({"format": FORMAT, "run_id": run_id}).encode()
        self._stats.publish(ParquetBuffer(table).finish({FOOTER_KEY: label}))

    def is_marked_complete(self) -> bool:
        with wrap_errors(RedraftError, f"read {self.url}"):
            return self._success.exists()

    def mark_complete(self) -> None:
        self._remove_leftovers()
        self._success.publish(b"")

    def mark_incomplete(self) -> None:
        self._success.remove()

    def discard(self, manifest: Manifest, kept_packs: Iterable[str] = ()) -> None:
        """Delete what Redraft wrote and nothing else. The manifest goes last, so that a cut-off discard can go on."""
        self._success.remove()
        self._stats.remove()
        self.damage.forget()
        self.tokens.remove()
        self.results.remove()
        self._remove_leftovers()
        self.root.remove_all(set(self.root.names()).intersection(map(part_name, range(len(manifest.shards)))))
        self.staged.remove_all(set(self.staged.names()).difference(kept_packs))
        self._manifest.remove()

    def _remove_leftovers(self) -> None:
        for name in filter(is_leftover, self.root.names()):
            self.root.join(name).remove()


def open_run(output: str | os.PathLike[str]) -> tuple[OutputFolder, Manifest]:
    folder = OutputFolder(os.fspath(output))
    if (manifest := folder.read_manifest()) is None:
        raise JobError(f"There is no Redraft run in {output}. Name the folder that was given as output.path.")
    return folder, manifest


def part_name(shard: int) -> str:
    return f"part-{shard:08d}.parquet"


def stats_in_footer(part: Location, run_id: str) -> ShardStats:
    """Raises UnsoundPart."""
    size = part.size()
    try:
        label = json.loads((read_footer(part, size).metadata.metadata or {}).get(FOOTER_KEY, b"{}"))
    except (NotParquet, ValueError) as error:
        raise UnsoundPart(f"{part.url} is damaged: {error}") from None
    if label.get("format", FORMAT) > FORMAT:
        raise JobError(f"{part.url} has format {label['format']}, not {FORMAT}. Upgrade Redraft.")
    if label.get("run_id") != run_id:
        raise UnsoundPart(f"{part.url} was not written by this run", "foreign")
    return ShardStats.from_columns(label["stats"] | {"part_bytes": size})
