"""What becomes of one row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..documents.edits import Edit

STATUSES = ("ok", "truncated", "looping", "empty_input", "too_long", "invalid_input", "error")
FAILED = ("too_long", "invalid_input", "error")  # the input wasn't empty, but couldn't be rewritten
CUT = ("truncated", "looping")  # its rewrite doesn't reach its end
SOUND = ("ok", "truncated")  # what the model wrote is fit to learn from, and to time
SAVINGS = ("reuse", "prefixes", "drafts")


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The fields mean what the output columns of the same names do. `tokens` are the generated ids."""

    text: str | None
    status: str
    error: str | None = None
    prompt: str | None = None  # the variant's name; this and `sample` only where a row has several rewrites
    sample: int | None = None
    reasoning: str | None = None
    edits: tuple[Edit, ...] | None = None  # only with `editing.minimal`, and a text
    flags: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    prompt_tokens: int = 0
    prefill_tokens: int = 0  # of its prompts, that were really computed
    reused_prompt_tokens: int = 0  # these two are of the pieces that took the result of an equal request
    reused_output_tokens: int = 0
    steps: int = 0
    first_token_seconds: float = 0.0
    generation_seconds: float = 0.0
    drafted_by_strategy: Mapping[str, int] = field(default_factory=dict)
    accepted_by_strategy: Mapping[str, int] = field(default_factory=dict)
    drafted_by_level: Mapping[str, int] = field(default_factory=dict)
    accepted_by_level: Mapping[str, int] = field(default_factory=dict)
    seconds_by_phase: Mapping[str, float] = field(default_factory=dict)
    saved_seconds: Mapping[str, float] = field(default_factory=dict)  # estimates, by each of `SAVINGS`

    @property
    def is_reused(self) -> bool:
        return 0 < self.prompt_tokens == self.reused_prompt_tokens

    @property
    def output_tokens(self) -> int:
        return len(self.tokens)

    @property
    def drafted_tokens(self) -> int:
        return sum(self.drafted_by_strategy.values())

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_strategy.values())


def add_up(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            totals[key] = totals.get(key, 0) + value
    return totals
