"""Which of the listed files are a job's input, and in which format."""

import re
from collections.abc import Callable, Mapping, Sequence

from ..config.sections import Format, Input
from ..errors import JobError, listing
from ..storage.formats import format_of
from ..storage.listing import Listed

_ABOUT_THE_DATA = re.compile(r"(.*/)?(readme|license|licence|notice)[^/]*", re.IGNORECASE)
_TABLES: tuple[Format, ...] = ("jsonl", "csv", "tsv")


def choose_formats(
    settings: Input, listed: Sequence[Listed], planned: Mapping[str, Format], has_parquet: Callable[[], bool]
) -> list[Format | None]:
    """Each file's format, or None to leave it out. `planned` has the formats so far, by URL and by name.

    Folders and globs give files of one kind: parquet, other tables, or documents. What is typed is always read.
    """
    if settings.format != "auto":
        wanted = settings.format
        return [
            wanted if file.named or wanted in ("parquet", format_of(file.name, named=True)) else None for file in listed
        ]
    typed = set(settings.paths)
    own = [format_of(file.name, named=file.named) for file in listed]
    found = [(file, format) for file, format in zip(listed, own, strict=True) if file.location.url not in typed]
    # A resumed run keeps its kind, whatever has been put beside its files.
    earlier = next(filter(None, (planned.get(file.location.url) or planned.get(file.name) for file, _ in found)), None)
    kind = _kind_of(earlier) if earlier else ("parquet",) if has_parquet() else _only_kind(found)

    def choose(file: Listed, format: Format | None) -> Format | None:
        if file.location.url in typed:
            return format or "parquet"
        if "parquet" in kind:  # whatever its name: its footer will tell
            return "parquet"
        return format if format in kind else None

    return list(map(choose, listed, own))


def _kind_of(format: Format) -> tuple[Format, ...]:
    return _TABLES if format in _TABLES else (format,)


def _only_kind(found: Sequence[tuple[Listed, Format | None]]) -> tuple[Format, ...]:
    tables = [file.name for file, format in found if format in _TABLES]
    texts = [file.name for file, format in found if format == "text"]
    documents = [name for name in texts if not _ABOUT_THE_DATA.fullmatch(name)]
    if tables and documents:
        raise JobError(
            f"The input holds both tables ({listing(tables, 3)}) and documents ({listing(documents, 3)}). "
            "Say which to read with input.format: jsonl, csv, tsv or text."
        )
    return _TABLES if tables else ("text",) if texts else ("parquet",)
