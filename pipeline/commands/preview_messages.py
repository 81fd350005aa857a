"""What passes between a preview and its workers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..rewrite.completion import Completion


class Row(NamedTuple):
    fields: dict[str, Any]
    source: tuple[str, int]  # file name and row


@dataclass(frozen=True)
class Task:
    rows: list[Row]  # in random order, so that the first so many are a fair sample too
    shown: int  # the first so many are rewritten, however long that takes
    seconds: float  # to spend on more of them


class Size(NamedTuple):
    """What the tokenizer alone tells of a row."""

    pieces: int  # that would run
    prompt_tokens: int
    own_tokens: int  # without the instruction, which a worker computes only once
    too_long: bool


class Pace(NamedTuple):
    tokens: int  # the rows' own prompt tokens and their output
    seconds: float  # that they would take in a batch that stays full
    draining_seconds: float  # lost while the batch empties, as it does once at a run's end


@dataclass(frozen=True)
class Findings:
    device: str
    sizes: list[Size]  # of each row
    completions: list[Completion]  # of the first rows
    prompts: list[list[str]]  # for each piece of the shown rows
    pace: Pace
    warnings: list[str]
