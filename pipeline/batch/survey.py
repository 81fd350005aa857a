"""Looks at a job's input, by footers alone, and refuses what can't work."""

import logging
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from ..config.job import Job
from ..errors import JobError, brief, listing
from ..storage.files import Location, locate
from ..storage.listing import Listed, list_files
from ..storage.parquet import NotParquet, read_footer

log = logging.getLogger(__name__)

_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?|lz4|br|brotli))?$", re.IGNORECASE)


@dataclass(frozen=True)
class InputFile:
    name: str
    url: str
    rows: int
    size: int
    stamp: str
    digest: str
    text_bytes: int
    schema: pa.Schema


def survey_input(job: Job) -> list[InputFile]:
    """The job's parquet files, in name order."""
    listed = _list_input(job)
    schemas: dict[bytes, pa.Schema] = {}  # one object for each distinct schema

    def inspect(file: Listed) -> InputFile | None:
        expected = (
            _PARQUET_NAME.search(file.name) or (file.named and len(listed) == 1) or file.location.url in job.input.paths
        )
        try:
            metadata, digest = read_footer(file.location, file.size)
            schema = metadata.schema.to_arrow_schema().remove_metadata()
        except Exception as error:  # each storage driver has its own
            if not expected and isinstance(error, NotParquet):
                return None
            raise JobError(f"Can't read {file.location.url} as parquet: {brief(error)}.") from error
        if not expected and ".parquet." in file.name.rpartition("/")[2]:  # a copy in the making, or a backup
            return None
        schema = schemas.setdefault(schema.serialize().to_pybytes(), schema)
        text_bytes = _column_bytes(metadata, job.input.text_column)
        return InputFile(
            file.name, file.location.url, metadata.num_rows, file.size, file.stamp, digest, text_bytes, schema
        )

    with ThreadPoolExecutor(16) as threads:
        inspected = list(threads.map(inspect, listed))
    others = [file.name for file, found in zip(listed, inspected, strict=True) if found is None]
    files = [found for found in inspected if found]
    if not files:
        hint = f" This version reads only parquet; it found {listing(others, 5)}." if others else ""
        raise JobError(f"There are no parquet files in {listing(job.input.paths)}.{hint}")
    if others:
        log.warning(f"Left out {len(others)} files of the input that aren't parquet: {listing(others, 5)}.")
    return files


def _list_input(job: Job) -> list[Listed]:
    output = locate(job.output.path)
    if job.cache.url and _within(locate(job.cache.url), output):
        raise JobError(f"cache.url lies in the output folder {job.output.path}. Give the cache a folder of its own.")
    by_url: dict[str, Listed] = {}
    for path in job.input.paths:
        if _within(locate(path), output):
            raise JobError(f"The input {path} lies in the output folder. Give the output a folder of its own.")
        try:
            files = list_files(path)
        except FileNotFoundError as error:
            raise JobError(f"The input {error.filename or path} doesn't exist, and matches no file.") from error
        except JobError:
            raise
        except Exception as error:  # each storage driver has its own
            raise JobError(f"Can't list the input {path}: {brief(error)}") from error
        for file in files:
            if not _within(file.location, output):
                by_url.setdefault(file.location.url, file)
    files = [by_url[url] for url in sorted(by_url)]
    if max(Counter(file.name for file in files).values(), default=1) == 1:
        return files
    # Two folders hold the same name, so names start where the folders part.
    shared = _common_folder(min(by_url), max(by_url))
    return [file._replace(name=file.location.url.removeprefix(shared).lstrip("/")) for file in files]


def _common_folder(first: str, last: str) -> str:
    folder = first
    while folder and not last.startswith(f"{folder}/"):
        folder = folder.rpartition("/")[0]
    return folder


def _within(inner: Location, folder: Location) -> bool:
    inner_url, folder_url = (os.path.realpath(place.path) if place.is_local else place.url for place in (inner, folder))
    return f"{inner_url}/".startswith(f"{folder_url.rstrip('/')}/")


def _column_bytes(metadata: pq.FileMetaData, path: str) -> int:
    columns = [at for at in range(metadata.num_columns) if metadata.schema.column(at).path == path]
    return sum(
        metadata.row_group(group).column(at).total_uncompressed_size
        for group in range(metadata.num_row_groups)
        for at in columns
    )
