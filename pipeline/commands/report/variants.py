"""The figures by which a report compares a run's prompt variants."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from ...storage.files import map_in_threads
from ..lineage import Run
from .examples import pick_evenly

_MOST_PARTS = 100  # shard statistics don't tell variants apart, so the parts are read
_PARTS_AT_ONCE = 4


@dataclass
class VariantFigures:
    statuses: Counter[str] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    rows_flagged: int = 0
    rows_with_text: int = 0
    characters: int = 0
    tokens: int = 0  # of the rows with a text

    @property
    def rows(self) -> int:
        return self.statuses.total()

    @property
    def mean_characters(self) -> float:
        return self.characters / max(1, self.rows_with_text)

    @property
    def mean_tokens(self) -> float:
        return self.tokens / max(1, self.rows_with_text)

    def add(self, status: str, flags: list[str] | None, characters: int | None, tokens: int) -> None:
        self.statuses[status] += 1
        self.flags.update(flags or ())
        self.rows_flagged += bool(flags)
        if characters is not None:
            self.rows_with_text += 1
            self.characters += characters
            self.tokens += tokens


def compare_variants(run: Run, shards: Sequence[int]) -> dict[str, VariantFigures]:
    """By name, from parts across the run. Every variant has the same rows. Empty for a run without variants."""
    names = run.manifest.settings[0].decisive["prompt.variants"]
    if not names or not shards:
        return {}

    def read(shard: int) -> list[pa.ChunkedArray]:
        wanted = [run.column + suffix for suffix in ("_prompt", "_status", "_flags", "", "_stats")]
        *columns, texts, stats = run.folder.read_part(shard, wanted).select(wanted).columns
        return [*columns, pc.utf8_length(texts), pc.struct_field(stats, "output_tokens")]

    figures = {name: VariantFigures() for name in names}
    for columns in map_in_threads(read, pick_evenly(shards, _MOST_PARTS), at_once=_PARTS_AT_ONCE):
        for name, *row in zip(*(column.to_pylist() for column in columns), strict=True):
            figures[name].add(*row)
    return figures
