"""Which rows an export takes, and its account of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ...output.manifest import PlannedFile
from ...output.parts import sources_of

MOST_LISTED = 20  # rows of each kind that the result names


class Selection(NamedTuple):
    statuses: Collection[str]
    unflagged: bool

    def takes(self, status: str, flags: Sequence[str] | None) -> bool:
        return status in self.statuses and not (self.unflagged and flags)


class RowFilter:
    """Keeps the wanted rows whose source is unedited, and counts what it keeps and drops."""

    def __init__(
        self,
        column: str,
        wanted: Selection,
        files: Sequence[PlannedFile],
        edited: Iterable[str],
        *,
        needs_text: bool,
    ) -> None:
        self._edited = set(edited)
        self._column = column
        self._wanted = wanted
        self._needs_text = needs_text
        self._documents = {file.name for file in files if file.format == "text"}
        self._statuses: Counter[str] = Counter()
        self._flags: Counter[str] = Counter()
        # The rows that need a look, by kind: how many there are, and the first few.
        self._counts: Counter[str] = Counter()
        self._listed: dict[str, list[dict[str, Any]]] = {"left_out": [], "edited": [], "flagged": [], "not_ok": []}

    def apply(self, part: pa.Table) -> pa.Table:
        sources = sources_of(part, self._column)
        statuses = part[f"{self._column}_status"].to_pylist()
        flags_by_row = part[f"{self._column}_flags"].to_pylist()
        has_text = part[self._column].is_valid().to_pylist()
        slices = []  # Arrow can't filter its view types, but it can slice them
        start = 0
        for row, (source, status, flags) in enumerate(zip(sources, statuses, flags_by_row, strict=True)):
            is_edited = source[0] in self._edited
            if is_edited or not self._wanted.takes(status, flags) or (self._needs_text and not has_text[row]):
                self._note("edited" if is_edited else "left_out", source, status, flags)
                if row > start:
                    slices.append(part[start:row])
                start = row + 1
                continue
            self._statuses[status] += 1
            if status != "ok":
                self._note("not_ok", source, status, flags)
            if flags:
                self._flags.update(flags)
                self._note("flagged", source, status, flags)
        return pa.concat_tables([*slices, part[start:]])

    def summary(self) -> dict[str, Any]:
        return {
            "rows": self._statuses.total(),
            "rows_by_status": dict(self._statuses),
            "rows_flagged": self._counts["flagged"],
            "rows_by_flag": dict(self._flags.most_common()),
            "rows_left_out": self._counts["left_out"] + self._counts["edited"],
            "rows_edited": self._counts["edited"],
            "edited_sources": sorted(self._edited),
            **{f"first_{kind}": rows for kind, rows in self._listed.items()},
        }

    def _note(self, kind: str, source: tuple[str, int], status: str, flags: list[str] | None) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= MOST_LISTED:
            file, row = source
            place = {"file": file, "row": None if file in self._documents else row}
            self._listed[kind].append({**place, "status": status, "flags": flags or []})
