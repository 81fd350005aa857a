"""The stored description of a run: its job, what decides its text, and its frozen shard plan."""

import base64
import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from ..config.job import Job, overridden
from ..config.sections import Format
from ..storage.files import Location
from ..storage.formats import Dialect
from ..storage.parquet import TAIL_BYTES
from ..storage.sources import DOCUMENT_SCHEMA
from .identity import Settings

FORMAT = 3
_READABLE = (1, 2, 3)  # the earlier ones lack only fields that have defaults, and keys that `Settings` fills in


class NewerManifest(Exception):
    """A later release wrote it, so it must not be taken for damaged."""


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Source(NamedTuple):
    """What the scan of a file that isn't parquet found, so that it needs no second one."""

    dialect: Dialect
    columns: str  # an Arrow IPC schema in base64; empty for a document
    text_bytes: int
    large: tuple[str, ...]  # the dotted paths of whole numbers that a double would round

    @property
    def schema(self) -> pa.Schema:
        return decode_schema(self.columns) if self.columns else DOCUMENT_SCHEMA


class Staged(NamedTuple):
    """Where a file's first rows lie as parquet: in a pack, which other files may share."""

    url: str
    first: int
    rows: int

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class EarlierStep(NamedTuple):
    """How a job reads the run whose output is its input. It is decided when the job first runs."""

    column: str  # that run's output.column
    renamed: dict[str, str]  # its columns that have another name in this job
    text_field: str  # the field that this job rewrites
    rewrite_fields: tuple[str, ...]  # the fields of this job that stand for the earlier rewrite

    def name_of(self, column: str) -> str:
        return self.renamed.get(column, column)


class PlannedFile(Stored):
    name: str
    url: str
    rows: int
    planned_rows: int  # its first rows, which lie in shards; fewer than `rows` only under input.limit
    size: int
    stamp: str
    digest: str
    partitions: dict[str, str | None] = {}  # the columns that its folders' names give
    source: Source | None = None  # None for parquet
    staged: Staged | None = None
    step: EarlierStep | None = None  # if it is a part of another run's output

    @property
    def format(self) -> Format:
        return self.source.dialect.format if self.source else "parquet"

    def matches(self, size: int, stamp: str, digest: str) -> bool:
        """Whether a file with these facts still has the planned content."""
        if (size, digest) != (self.size, self.digest):
            return False
        # The digest covers only the end of a large parquet file, so only the stamp shows an edit that keeps its size.
        is_covered = self.source is not None or size <= TAIL_BYTES
        return is_covered or self.stamp in ("", stamp)  # earlier releases stored none for hf://


class Span(NamedTuple):
    """Some consecutive rows of an input file."""

    file: int  # an index into the manifest's files
    start: int
    stop: int


FileRange = tuple[PlannedFile, int, int]  # a span with the file itself, for a reader that has no manifest


class Amendment(Stored):
    """Rows of existing shards that are to be made again. A later one overrules an earlier one."""

    cause: Literal["retry", "input"]
    settings: int
    rows: dict[int, tuple[Span, ...]]  # by shard; empty where the shard has only lost rows
    # Where rows have several rewrites, a retry makes only some: by shard, the numbers of those for each of its rows.
    rewrites: dict[int, tuple[tuple[int, ...], ...]] = {}


class Manifest(Stored):
    format: int = FORMAT
    run_id: str
    job: dict[str, Any]  # as last run
    settings: tuple[Settings, ...]  # `output_source.settings` indexes these
    fields: tuple[str, ...]  # the columns that the prompt uses, the text first
    kept_columns: str  # an Arrow IPC schema in base64
    files: tuple[PlannedFile, ...] = ()
    shards: tuple[tuple[Span, ...], ...] = ()
    amendments: tuple[Amendment, ...] = ()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises ValueError for damage, and NewerManifest."""
        values = json.loads(data)
        version = values.get("format") if isinstance(values, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise NewerManifest(f"it has format {version}, and this Redraft reads format {FORMAT}; upgrade Redraft")
        if version not in _READABLE:
            raise ValueError("it states no format")
        return cls.model_validate(values)

    def with_packs_in(self, folder: Location) -> Self:
        """Staged copies move with the output folder, wherever the stored URLs point."""
        urls = {file.staged.name: file.staged.url for file in self.files if file.staged}
        moved = {name: now for name, url in urls.items() if (now := folder.join(name).url) != url}
        if not moved:
            return self
        files = list(self.files)
        for at, file in enumerate(files):
            if file.staged and file.staged.name in moved:
                files[at] = file.model_copy(update={"staged": file.staged._replace(url=moved[file.staged.name])})
        return self.model_copy(update={"files": tuple(files)})

    @property
    def kept(self) -> pa.Schema:
        return decode_schema(self.kept_columns)

    @property
    def input_rows(self) -> int:
        return sum(file.planned_rows for file in self.files)

    @property
    def rows(self) -> int:
        """Of the output."""
        return self.input_rows * len(self.rewrites)

    @property
    def rewrites(self) -> list[tuple[str, int]]:
        """The variant and the sample of each row of output that an input row gets, in order."""
        return self.settings[0].rewrites

    def ranges(self, spans: Iterable[Span]) -> tuple[FileRange, ...]:
        return tuple((self.files[file], start, stop) for file, start, stop in spans)

    def stored_job(self, output: str, overrides: Mapping[str, Any]) -> Job:
        """The job as it was last run. `output` is where its folder is now."""
        return Job(**overridden(self.job, {**overrides, "output.path": output}))

    def commit_for(self, job: Job) -> str | None:
        """A resumed run keeps its model's commit when the hub's branch moves on, unless `job` asks for another."""
        first = self.settings[0]
        asks_for_another = job.model.revision not in (None, self.job["model"].get("revision"))
        return first.revision if first.decisive["model.name"] == job.model.name and not asks_for_another else None


def decode_schema(encoded: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize().to_pybytes()).decode()
