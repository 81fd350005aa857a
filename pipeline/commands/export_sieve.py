"""Which rows an export takes, with an account of those that need a look."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from ..output.manifest import PlannedFile
from ..output.parts import sources_of

_MOST_NAMED = 20


class Sieve:
    def __init__(self, column: str, wanted: Collection[str], files: Sequence[PlannedFile], *, needs_text: bool) -> None:
        self._column, self._wanted, self._needs_text = column, wanted, needs_text
        self._documents = {file.name for file in files if file.format == "text"}
        self._statuses, self._flags, self._counts = Counter[str](), Counter[str](), Counter[str]()
        self._named: dict[str, list[dict[str, Any]]] = {"left_out": [], "flagged": [], "not_ok": []}

    def rows_of(self, part: pa.Table) -> pa.Table:
        statuses, flags = (part[f"{self._column}_{name}"].to_pylist() for name in ("status", "flags"))
        has_text, stretches, start = part[self._column].is_valid().to_pylist(), [], 0
        for at, (source, status, own) in enumerate(zip(sources_of(part, self._column), statuses, flags, strict=True)):
            if status not in self._wanted or (self._needs_text and not has_text[at]):
                self._note("left_out", source, status, own)
                stretches += [part[start:at]] if at > start else []
                start = at + 1
                continue
            self._statuses[status] += 1
            if status != "ok":
                self._note("not_ok", source, status, own)
            if own:
                self._flags.update(own)
                self._note("flagged", source, status, own)
        return pa.concat_tables([*stretches, part[start:]])  # by slices, since Arrow can't filter its view types

    def summary(self) -> dict[str, Any]:
        return {
            "rows": self._statuses.total(),
            "rows_by_status": dict(self._statuses),
            "rows_flagged": self._counts["flagged"],
            "rows_by_flag": dict(self._flags.most_common()),
            "rows_left_out": self._counts["left_out"],
            **{f"first_{kind}": rows for kind, rows in self._named.items()},
        }

    def _note(self, kind: str, source: tuple[str, int], status: str, flags: list[str] | None) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _MOST_NAMED:
            file, row = source
            place = {"file": file, "row": None if file in self._documents else row}
            self._named[kind].append({**place, "status": status, "flags": flags or []})
