"""Which of the listed files are read, and as what. Folders and globs give one kind: parquet, tables or documents."""

import re
from collections.abc import Callable, Mapping, Sequence

from ..config.sections import Format, Input
from ..errors import JobError, listing
from ..storage import hub
from ..storage.formats import format_of, is_compressed_json
from ..storage.listing import Listed, is_underscored

_ABOUT_THE_DATA = re.compile(r"(.*/)?(readme|license|licence|notice)[^/]*", re.IGNORECASE)
_TABLES: tuple[Format, ...] = ("jsonl", "csv", "tsv")


def choose_formats(
    settings: Input, listed: Sequence[Listed], planned: Mapping[str, Format], has_parquet: Callable[[], bool]
) -> list[Format | None]:
    """Each file's format, or None to leave it out. `planned` has the formats so far, by URL and by name.

    What is typed is always read.
    """
    if settings.format != "auto":
        wanted = settings.format
        return [
            wanted if file.named or wanted in ("parquet", format_of(file.name, named=True)) else None for file in listed
        ]
    typed = set(settings.paths)
    # A run takes in workbooks and compressed JSON only if it began with some, as earlier releases passed them by.
    takes_workbooks = not planned or "xlsx" in planned.values()
    takes_json = not planned or any(map(is_compressed_json, planned))

    def by_name(file: Listed) -> Format | None:
        format = format_of(file.name, named=file.named)
        is_passed_by = (format == "xlsx" and not takes_workbooks) or (_is_tentative(file) and not takes_json)
        return None if is_passed_by and file.location.url not in typed else format

    own = list(map(by_name, listed))
    found = [(file, format) for file, format in zip(listed, own, strict=True) if file.location.url not in typed]
    # A resumed run keeps its kind, whatever has been put beside its files.
    earlier = next(filter(None, (planned.get(file.location.url) or planned.get(file.name) for file, _ in found)), None)
    if earlier:
        kind = _kind_of(earlier)
    elif has_parquet():
        kind = _kind_of("parquet")
    else:
        kind = _only_kind(found)

    def choose(file: Listed, format: Format | None) -> Format | None:
        if file.location.url in typed:
            return format or "parquet"
        if "parquet" in kind:  # whatever its name: its footer will tell
            return "parquet"
        return format if format in kind else None

    return list(map(choose, listed, own))


def optional_names(settings: Input, chosen: Sequence[Listed], planned: Mapping[str, Format]) -> set[str]:
    """The files that are left out unless they prove to be data: beside other files, compressed JSON may be metadata."""
    if settings.format != "auto" or all(map(_is_tentative, chosen)):
        return set()
    return {file.name for file in chosen if _is_tentative(file) and file.name not in planned}


def is_about_the_data(name: str) -> bool:
    return format_of(name) in ("text", None) and bool(_ABOUT_THE_DATA.fullmatch(name))


def _is_tentative(file: Listed) -> bool:
    """Whether it is compressed JSON that was found in a folder."""
    return is_compressed_json(file.name) and not file.named


def _kind_of(format: Format) -> tuple[Format, ...]:
    return _TABLES if format in _TABLES else (format,)


def _only_kind(found: Sequence[tuple[Listed, Format | None]]) -> tuple[Format, ...]:
    """Workbooks come last: one often lies beside the CSV file that was saved from it, or among documents."""
    tables = [file.name for file, format in found if format in _TABLES and not _is_tentative(file)]
    texts = [file for file, format in found if format == "text"]
    documents = [file.name for file in texts if not is_about_the_data(file.name) and not is_underscored(file.name)]
    if tables and documents:
        raise JobError(
            f"The input holds both tables ({listing(tables, 3)}) and documents ({listing(documents, 3)}). "
            "Say which to read with input.format: jsonl, csv, tsv or text."
        )
    if documents:
        return ("text",)
    formats = {format for _, format in found}
    if formats.intersection(_TABLES):
        return _TABLES
    if "xlsx" in formats:
        return ("xlsx",)
    # A README alone is a document, unless it is a dataset's card.
    return ("text",) if any(not hub.is_on_hub(file.location.url) for file in texts) else ("parquet",)
