"""A run's rewrites as changes to their sources: in a patch, or in place. Every document is accounted for."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, Literal, NamedTuple

from ...documents.lines import in_form_of
from ...errors import JobError, brief, listing
from ...input.applied import holds
from ...input.edited import InputFolders
from ...output.rewrites import Rewrite
from ...storage.documents import DocumentFile, NotReplaced, replace_file
from ...storage.files import Location, is_leftover, locate, map_in_threads, path_within
from ...storage.formats import Malformed
from ...storage.sources import digest_of_bytes
from ..lineage import Lineage, TracedPart
from .patch import file_diff
from .rows import MOST_LISTED
from .selection import Selection

log = logging.getLogger(__name__)

_AT_ONCE = 32  # documents in memory
_EDITED = "it has been edited since the run"


class Change(NamedTuple):
    rewrite: Rewrite
    place: Location  # with links resolved
    before: DocumentFile
    after: bytes


class Outcome(NamedTuple):
    """A row is `left_out` for what it is, and `blocked` by the state of its source."""

    rewrite: Rewrite
    kind: Literal["changed", "unchanged", "applied", "left_out", "blocked"]
    cause: str = ""


class WriteBack:
    """Good for one export."""

    def __init__(self, lineage: Lineage, wanted: Selection) -> None:
        folder, manifest = lineage.first
        if tables := [file.name for file in manifest.files if file.planned_rows and file.format != "text"]:
            raise JobError(
                f"Only documents can be patched or written in place, and this run reads tables: {listing(tables, 3)}. "
                "Export its rows with --to rewrites.csv or --to rewrites.jsonl."
            )
        lineage.require_one_text()
        wanted.require_one_rewrite()
        self._wanted = wanted
        self._files = {file.name: file for file in manifest.files}
        self._folders = InputFolders(manifest, folder.root)
        self._account = _Account()

    def as_patch(self, parts: Iterable[TracedPart], patch: IO[bytes]) -> dict[str, Any]:
        url = self._folders.common()
        if url is None:
            raise JobError("The input lies in several stores, which no patch can span. Use --in-place, or a folder.")
        root = _resolved(url)
        for change in self._changes(parts):
            # git refuses to go through a link, so the patch names the file that it leads to.
            name = path_within(change.place, root)
            if name is None or change.before.codec:
                cause = "it is compressed" if name else "a link leads out of the input folder"
                self._account.note(Outcome(change.rewrite, "blocked", f"{cause}, so only --in-place can change it"))
            else:
                patch.write(file_diff(root.path, name, change.before.data, change.after))
                self._account.note(Outcome(change.rewrite, "changed"))
        return {"input_folder": url, **self._account.summary()}

    def in_place(self, parts: Iterable[TracedPart]) -> dict[str, Any]:
        for outcome in map_in_threads(_write, _in_tidied_folders(self._changes(parts)), at_once=_AT_ONCE):
            self._account.note(outcome)
        return {"to": None, "input_folder": self._folders.common(), **self._account.summary()}

    def _changes(self, parts: Iterable[TracedPart]) -> Iterator[Change]:
        """The other rows go into the account."""
        for result in map_in_threads(lambda pair: self._compare(*pair), self._candidates(parts), at_once=_AT_ONCE):
            if isinstance(result, Change):
                yield result
            else:
                self._account.note(result)

    def _candidates(self, parts: Iterable[TracedPart]) -> Iterator[tuple[Rewrite, Location]]:
        """The rows whose sources need a look, each file once. The others go into the account."""
        names: dict[str, str] = {}  # by URL
        for rewrite in (rewrite for part in parts for rewrite in self._wanted.chosen_rewrites(part).rewrites()):
            is_blank = rewrite.status == "empty_input" and not (rewrite.source or "").strip()
            if is_blank or (rewrite.source and holds(rewrite.source, rewrite)):
                self._account.note(Outcome(rewrite, "unchanged"))
            elif cause := self._why_unwanted(rewrite):
                self._account.note(Outcome(rewrite, "left_out", cause))
            elif (url := self._folders.url_now(self._files[rewrite.file])) is None:
                self._account.note(Outcome(rewrite, "left_out", "it is no longer part of the input"))
            elif (first := names.setdefault((place := _resolved(url)).url, rewrite.file)) != rewrite.file:
                self._account.note(Outcome(rewrite, "left_out", f"it is the same file as {first}"))
            else:
                yield rewrite, place

    def _why_unwanted(self, rewrite: Rewrite) -> str | None:
        if rewrite.text is None:
            return f"it has no rewrite ({rewrite.status})"
        if rewrite.gap:
            return f"its rewrite covers only a part of it ({rewrite.gap})"
        if not rewrite.text.strip():
            return "its rewrite is blank"
        if rewrite.status not in self._wanted.statuses:
            return f"its status is {rewrite.status}"
        if self._wanted.unflagged and rewrite.flags:
            return f"it is flagged ({', '.join(rewrite.flags)})"
        return None

    def _compare(self, rewrite: Rewrite, place: Location) -> Change | Outcome:
        """By the source's bytes. Its time says nothing: a clone renews it, and an editor may keep it."""
        file = self._files[rewrite.file]
        assert file.source and rewrite.text
        try:
            document = DocumentFile.parse(place.read(), file.source.dialect)
        except (FileNotFoundError, NotADirectoryError):
            return Outcome(rewrite, "blocked", "it is gone")
        except Malformed:
            return Outcome(rewrite, "blocked", _EDITED)
        except Exception as error:  # each storage driver has its own
            return Outcome(rewrite, "blocked", f"it can't be read: {brief(error)}")
        if digest_of_bytes(document.data) != file.digest:
            is_applied = holds(document.text, rewrite)
            return Outcome(rewrite, "applied") if is_applied else Outcome(rewrite, "blocked", _EDITED)
        text = in_form_of(document.text, rewrite.text)
        if text == document.text:
            return Outcome(rewrite, "unchanged")
        try:
            return Change(rewrite, place, document, document.data_with(text))
        except NotReplaced as error:
            return Outcome(rewrite, "blocked", str(error))


def _resolved(url: str) -> Location:
    place = locate(url)
    return place.at(os.path.realpath(place.path)) if place.is_local else place


def _in_tidied_folders(changes: Iterable[Change]) -> Iterator[Change]:
    """Before anything is written in a folder, it loses the temporary files of an export that was killed."""
    tidied = set()
    for change in changes:
        folder = change.place.at(os.path.dirname(change.place.path))
        if folder.is_local and folder.path not in tidied:
            tidied.add(folder.path)
            with suppress(OSError):  # writing will name the cause
                for name in filter(is_leftover, folder.names()):
                    folder.join(name).remove()
        yield change


def _write(change: Change) -> Outcome:
    place = change.place
    try:
        has_hard_links = place.is_local and os.stat(place.path).st_nlink > 1
        replace_file(place, change.before.data, change.after)
    except NotReplaced as error:
        return Outcome(change.rewrite, "blocked", str(error))
    except Exception as error:  # each storage driver has its own
        return Outcome(change.rewrite, "blocked", f"it can't be written: {brief(error)}")
    if has_hard_links:
        log.warning(f"The other hard links to {place.url} keep the old text.")
    return Outcome(change.rewrite, "changed")


class _Account:
    """What became of each document. It names all that are blocked, and the first few of the others that need a look."""

    def __init__(self) -> None:
        self._kinds: Counter[str] = Counter()
        self._statuses: Counter[str] = Counter()
        self._flags: Counter[str] = Counter()
        self._listed: dict[str, list[dict[str, Any]]] = {"flagged": [], "left_out": [], "blocked": []}

    def note(self, outcome: Outcome) -> None:
        rewrite = outcome.rewrite
        self._count(outcome.kind, outcome)
        if outcome.kind == "changed":
            self._statuses[rewrite.status] += 1
            self._flags.update(rewrite.flags)
            if rewrite.flags:
                self._count("flagged", outcome)

    def summary(self) -> dict[str, Any]:
        blocked = sorted(self._listed["blocked"], key=lambda entry: entry["file"])
        return {
            "rows": self._kinds["changed"],
            "rows_by_status": dict(self._statuses),
            "rows_flagged": self._kinds["flagged"],
            "rows_by_flag": dict(self._flags.most_common()),
            **{f"rows_{kind}": self._kinds[kind] for kind in ("unchanged", "applied", "left_out", "blocked")},
            "first_flagged": self._listed["flagged"],
            "first_left_out": self._listed["left_out"],
            "blocked": blocked,
            "edited_sources": [entry["file"] for entry in blocked if entry["cause"] == _EDITED],
        }

    def _count(self, kind: str, outcome: Outcome) -> None:
        self._kinds[kind] += 1
        if kind == "blocked" or (kind in self._listed and self._kinds[kind] <= MOST_LISTED):
            rewrite = outcome.rewrite
            entry = {"file": rewrite.file, "row": None, "status": rewrite.status, "flags": rewrite.flags}
            self._listed[kind].append(entry | {"cause": outcome.cause} if outcome.cause else entry)
