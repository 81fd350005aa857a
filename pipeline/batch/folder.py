"""The output folder. It is a run's only state: a part that is there is complete."""

import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import JobError, RedraftError, brief, listing
from ..storage.files import Location, is_leftover, locate
from ..storage.parquet import NotParquet, read_footer, to_bytes
from .manifest import FORMAT, Manifest
from .parts import FOOTER_KEY
from .statistics import SCHEMA, ShardStats

_PART = re.compile(r"part-(\d{8})\.parquet")
_TOKENS = re.compile(r"(\d{8})\.tokens")


class OutputFolder:
    def __init__(self, url: str) -> None:
        self.url = url
        self._root = locate(url)
        self._own = self._root.join("_redraft")
        self._manifest = self._own.join("manifest.json")
        self._stats = self._own.join("stats.parquet")
        self._tokens = self._own.join("tokens")
        self.staged = self._own.join("staged")
        self._success = self._root.join("_SUCCESS")

    def read_manifest(self) -> Manifest | None:
        try:
            return Manifest.from_bytes(self._manifest.read())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:  # each storage driver has its own
            raise JobError(f"Can't read {self._manifest.url}: {brief(error)}") from error

    def require_unused(self) -> None:
        if self._root.fs.isfile(self._root.path):
            raise JobError(f"The output {self.url} is a file. Name a folder.")
        try:
            others = [
                name
                for name in self._root.names()
                if not name.startswith(".") and name not in ("_redraft", "lost+found")
            ]
        except Exception as error:  # each storage driver has its own
            raise JobError(f"Can't use {self.url} as the output folder: {brief(error)}") from error
        if others:
            raise JobError(
                f"The output folder {self.url} holds files that are no Redraft run's ({listing(sorted(others), 3)}). "
                "Choose an empty or new folder."
            )

    def write_manifest(self, manifest: Manifest, *, is_first: bool) -> None:
        try:
            self._manifest.publish(manifest.model_dump_json().encode(), exclusive=is_first)
        except Exception as error:  # each storage driver has its own
            if is_first and self._manifest.fs.isfile(self._manifest.path):
                raise JobError(
                    f"Another run has just started in {self.url}. Wait for it, or choose another folder."
                ) from error
            raise JobError(f"Can't write to the output folder {self.url}: {brief(error)}") from error

    def finished_shards(self) -> set[int]:
        return {int(match[1]) for name in self._root.names() if (match := _PART.fullmatch(name))}

    def publish_part(self, shard: int, data: bytes) -> None:
        self._root.join(_part_name(shard)).publish(data)

    def read_part(self, shard: int) -> pa.Table:
        part = self._root.join(_part_name(shard))
        try:
            return pq.read_table(pa.BufferReader(part.read()))
        except (OSError, pa.ArrowException) as error:
            raise RedraftError(f"Can't read {part.url}: {brief(error)}") from error

    def tokens_file(self, shard: int) -> Location:
        """A shard's outputs as tokens, which other workers and the domain's cache learn from. Gone when a run ends."""
        return self._tokens.join(f"{shard:08d}.tokens")

    def shards_with_tokens(self) -> set[int]:
        return {int(match[1]) for name in self._tokens.names() if (match := _TOKENS.fullmatch(name))}

    def remove_tokens(self) -> None:
        names = [name for name in self._tokens.names() if _TOKENS.fullmatch(name) or is_leftover(name)]
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(lambda name: self._tokens.join(name).remove(), names))
        self._tokens.remove_if_empty()

    def read_statistics(self, manifest: Manifest) -> dict[int, ShardStats]:
        """The statistics of each finished shard: from the table where it has them, else from the part's footer."""
        finished = self.finished_shards()
        found = {stats["shard"]: stats for stats in self._tabled(manifest.run_id) if stats["shard"] in finished}
        with ThreadPoolExecutor(16) as threads:
            rest = threads.map(lambda shard: self._from_footer(shard, manifest), finished - found.keys())
            return found | {stats["shard"]: stats for stats in rest}

    def write_statistics(self, run_id: str, rows: Iterable[ShardStats]) -> None:
        table = pa.Table.from_pylist(sorted(rows, key=lambda stats: stats["shard"]), SCHEMA)
        self._stats.publish(to_bytes(table, lambda: {FOOTER_KEY: _table_label(run_id)}))

    def has_statistics(self) -> bool:
        return self._stats.fs.exists(self._stats.path)

    def is_marked_complete(self) -> bool:
        return self._success.fs.exists(self._success.path)

    def mark_complete(self) -> None:
        self._remove(is_leftover)
        self._success.publish(b"")

    def mark_incomplete(self) -> None:
        self._success.remove()

    def discard(self) -> None:
        """Delete what Redraft wrote and nothing else. The manifest goes last, so that a cut-off discard can go on."""
        self.mark_incomplete()
        self._stats.remove()
        self.remove_tokens()
        for name in self.staged.names():
            self.staged.join(name).remove()
        self.staged.remove_if_empty()
        self._remove(lambda name: _PART.fullmatch(name) or is_leftover(name))
        self._manifest.remove()

    def _remove(self, matches: Callable[[str], object]) -> None:
        for name in filter(matches, self._root.names()):
            self._root.join(name).remove()

    def _tabled(self, run_id: str) -> list[ShardStats]:
        try:
            file = pq.ParquetFile(pa.BufferReader(self._stats.read()))
            if (file.metadata.metadata or {}).get(FOOTER_KEY) != _table_label(run_id):
                return []
            return file.read().to_pylist(maps_as_pydicts="strict")
        except (OSError, pa.ArrowException):
            return []  # the footers hold the same

    def _from_footer(self, shard: int, manifest: Manifest) -> ShardStats:
        part = self._root.join(_part_name(shard))
        try:
            footer = read_footer(part, part.fs.size(part.path)).metadata.metadata or {}
        except NotParquet as error:
            raise RedraftError(
                f"{part.url} is damaged: {error}. Delete it, and run the job to make it again."
            ) from error
        label = json.loads(footer.get(FOOTER_KEY, b"{}"))
        if label.get("format", FORMAT) > FORMAT:
            raise JobError(f"{part.url} has format {label['format']}, not {FORMAT}. Upgrade Redraft.")
        if label.get("run_id") != manifest.run_id or label["stats"]["shard"] != shard:
            raise RedraftError(f"{part.url} is not this run's part. Move it away, and run the job again.")
        return label["stats"]


def _part_name(shard: int) -> str:
    return f"part-{shard:08d}.parquet"


def _table_label(run_id: str) -> bytes:
    return json.dumps({"format": FORMAT, "run_id": run_id}).encode()
