"""What an export is asked to take: which statuses, whether flagged rows, and which of a row's rewrites."""

from collections.abc import Collection, Sequence
from itertools import product
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import JobError, known_names, listing
from ...output.rewrites import Choice
from ...rewrite.completion import STATUSES
from ..lineage import Lineage, TracedPart

T = TypeVar("T")


class _Chosen(NamedTuple):
    """Of one step."""

    variants: list[str]
    samples: list[int]
    has_variants: bool  # or else its one prompt is called default


class Selection(NamedTuple):
    statuses: Collection[str]
    unflagged: bool
    steps: Sequence[_Chosen]

    @classmethod
    def of(
        cls,
        lineage: Lineage,
        statuses: Collection[str],
        unflagged: bool,
        variants: Collection[str],
        samples: Collection[int],
    ) -> Self:
        """Variants and samples narrow each step that has any of them. Raises JobError for one that no step has."""
        steps = []
        for run in lineage.runs:
            names, numbers = zip(*run.manifest.rewrites, strict=True)
            has_variants = bool(run.manifest.settings[0].decisive["prompt.variants"])
            steps.append(_Chosen(list(dict.fromkeys(names)), sorted(set(numbers)), has_variants))
        variants = known_names("variant", variants, dict.fromkeys(name for step in steps for name in step.variants))
        most = max(len(step.samples) for step in steps)
        if unknown := [sample for sample in samples if sample not in range(most)]:
            has = f"samples 0 to {most - 1}" if most > 1 else "only sample 0"
            raise JobError(f"There is no sample {unknown[0]!r}: this run has {has}.")
        chosen = [
            step._replace(variants=_narrowed(step.variants, variants), samples=_narrowed(step.samples, samples))
            for step in steps
        ]
        return cls(known_names("status", statuses, STATUSES) or STATUSES, unflagged, chosen)

    def chosen_rewrites(self, part: TracedPart) -> TracedPart:
        is_chosen = np.ones(len(part.tables[-1]), bool)
        for run, table, step in zip(part.runs, part.tables, self.steps, strict=True):
            if run.manifest.settings[0].has_several_rewrites:
                is_chosen &= is_among(table[f"{run.column}_prompt"], step.variants)
                is_chosen &= is_among(table[f"{run.column}_sample"], step.samples)
        return part.where(is_chosen)

    def label(self, choices: Sequence[Choice]) -> str:
        """What tells this rewrite from the other chosen ones of its row, such as faq/sample-1. It may be empty."""
        names = []
        for (variant, sample), step in zip(choices, self.steps, strict=True):
            names += [variant] * (len(step.variants) > 1) + [f"sample-{sample}"] * (len(step.samples) > 1)
        return "/".join(names)

    def labels(self) -> list[str]:
        return [
            self.label(choices) for choices in product(*(product(step.variants, step.samples) for step in self.steps))
        ]

    def require_one_rewrite(self) -> None:
        options = [f"--variant ({listing(step.variants)})" for step in self.steps if len(step.variants) > 1]
        options += [f"--sample ({listing(map(str, step.samples))})" for step in self.steps if len(step.samples) > 1]
        if options:
            raise JobError(
                "A document can take only one of its rewrites, and this run has several. "
                f"Choose one with {' and '.join(options)}, or export them all to a folder."
            )


def is_among(values: pa.ChunkedArray, wanted: Collection[str] | Collection[int]) -> np.ndarray:
    return pc.is_in(values, pa.array(list(wanted), values.type)).to_numpy()


def _narrowed(own: list[T], wanted: Collection[T]) -> list[T]:
    return [value for value in own if value in wanted] or own
