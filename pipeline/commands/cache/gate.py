"""Is a new version worse than the current one, on rows that neither has seen?"""

from collections.abc import Sequence
from typing import NamedTuple

from ...config.speculation import Speculation
from ...drafting.registry import make_chain
from ...drafting.replay import LEAST_CHANCE, replay
from ...ngram.levels import Levels
from ...ngram.passages import Passages, held_out_rows
from ...ngram.static import Segment

_MOST_ROWS = 256
_TOLERANCE = 0.02  # or chance, and the slight loss from evicting, would block every other night


class Comparison(NamedTuple):
    rows: int
    current_tokens_per_step: float
    new_tokens_per_step: float
    is_worse: bool


def compare(
    passages: Sequence[Passages], current: Sequence[Segment], new: Sequence[Segment], dynamic_mb: float
) -> Comparison | None:
    """On the last held-out rows of `passages`; None if there are none."""
    rows = [row for part in passages for row in held_out_rows(part)][-_MOST_ROWS:]
    if not rows:
        return None
    before, after = (
        replay(make_chain(Speculation(), 1, Levels(dynamic_mb, static)), rows, LEAST_CHANCE).tokens_per_step
        for static in (current, new)
    )
    return Comparison(len(rows), before, after, bool(current) and after < before * (1 - _TOLERANCE))
