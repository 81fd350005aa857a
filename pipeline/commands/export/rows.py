"""Which rows an export takes, and its account of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...output.manifest import PlannedFile
from ...output.rewrites import Rewrite
from ..lineage import TracedPart
from .selection import Selection, is_among

MOST_LISTED = 20  # rows of each kind that the result names


class RowFilter:
    """Keeps the wanted rows whose source is unedited, and counts what it keeps and drops.

    A row has the flags of every step that led to it.
    """

    def __init__(
        self, wanted: Selection, files: Sequence[PlannedFile], edited: Iterable[str], *, needs_text: bool
    ) -> None:
        self._edited = set(edited)
        self._wanted = wanted
        self._needs_text = needs_text
        self._documents = {file.name for file in files if file.format == "text"}
        self._statuses: Counter[str] = Counter()
        self._flags: Counter[str] = Counter()
        named = (step.variants for step in wanted.steps if step.has_variants)
        self._variants = Counter({name: 0 for names in named for name in names})
        # The rows that need a look, by kind: how many there are, and the first few.
        self._counts: Counter[str] = Counter()
        self._listed: dict[str, list[dict[str, Any]]] = {"left_out": [], "edited": [], "flagged": [], "not_ok": []}

    def apply(self, part: TracedPart) -> TracedPart:
        part = self._wanted.chosen_rewrites(part)
        statuses = part.results("_status")[-1]
        is_edited = is_among(pc.struct_field(part.results("_source")[0], "file"), self._edited)
        is_flagged = np.any([_has_items(flags) for flags in part.results("_flags")], axis=0)
        is_kept = is_among(statuses, self._wanted.statuses) & ~is_edited
        if self._wanted.unflagged:
            is_kept &= ~is_flagged
        if self._needs_text:
            is_kept &= part.results("")[-1].is_valid().to_numpy()
        self._counts["failed_earlier"] += int((part.failed_earlier() & ~is_edited).sum())
        self._note("edited", part, is_edited)
        self._note("left_out", part, ~is_kept & ~is_edited)
        self._note("not_ok", part, is_kept & ~is_among(statuses, ["ok"]))
        self._note("flagged", part, is_kept & is_flagged)
        kept = part.where(is_kept)
        self._count(kept, is_flagged[is_kept])
        return kept

    def summary(self) -> dict[str, Any]:
        return {
            "rows": self._statuses.total(),
            "rows_by_status": dict(self._statuses),
            "rows_by_variant": dict(self._variants),
            "rows_flagged": self._counts["flagged"],
            "rows_by_flag": dict(self._flags.most_common()),
            "rows_left_out": self._counts["left_out"] + self._counts["edited"],
            "rows_edited": self._counts["edited"],
            "rows_failed_earlier": self._counts["failed_earlier"],
            "edited_sources": sorted(self._edited),
            **{f"first_{kind}": rows for kind, rows in self._listed.items()},
        }

    def _count(self, kept: TracedPart, is_flagged: np.ndarray) -> None:
        self._statuses.update(_tally(kept.results("_status")[-1]))
        by_step = (flags.filter(is_flagged).to_pylist() for flags in kept.results("_flags"))
        for steps in zip(*by_step, strict=True):
            self._flags.update(list(dict.fromkeys(flag for flags in steps for flag in flags or ())))
        for run, table, step in zip(kept.runs, kept.tables, self._wanted.steps, strict=True):
            if step.has_variants:
                self._variants.update(_tally(table[f"{run.column}_prompt"]))

    def _note(self, kind: str, part: TracedPart, is_of_kind: np.ndarray) -> None:
        self._counts[kind] += int(is_of_kind.sum())
        room = MOST_LISTED - len(self._listed[kind])
        if room and is_of_kind.any():
            self._listed[kind] += map(self._entry, part.where(is_of_kind & (is_of_kind.cumsum() <= room)).rewrites())

    def _entry(self, rewrite: Rewrite) -> dict[str, Any]:
        place = {"file": rewrite.file, "row": None if rewrite.file in self._documents else rewrite.row}
        label = self._wanted.label(rewrite.choices)
        return place | ({"rewrite": label} if label else {}) | {"status": rewrite.status, "flags": rewrite.flags}


def _has_items(lists: pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy() > 0


def _tally(values: pa.ChunkedArray) -> dict[str, int]:
    return {entry["values"]: entry["counts"] for entry in values.value_counts().to_pylist()}
