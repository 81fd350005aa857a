"""How well the flags find the wrong answers, in the workloads that have right ones."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from pipeline.config.fields import PromptTemplates
from pipeline.config.sections import Checks
from pipeline.documents.checks import Checker

from .workloads import Workload, parser, show, show_header, workload

# For each workload, the column of right answers, and the checks that its prompt suggests.
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "proofread": (
        "clean",
        {"min_length_ratio": 0.9, "max_length_ratio": 1.1, "negation": True, "unchanged": True, "max_changed": 0.2},
    ),
    "rename": (
        "expected",
        {"required": r"\b{new_name}\b", "forbidden": r"\b{old_name}\b", "parses": "python", "max_changed": 0.2},
    ),
    # A quotation leaves most of its source out.
    "quote": (
        "expected",
        {
            "min_length_ratio": None,
            **dict.fromkeys(["numbers", "dates", "urls", "emails"], False),
            "required": r"^\W*{opening}",
            "forbidden": r"[.!?]\s+\p{Lu}",
        },
    ),
}


def outputs_of(load: Workload, folder: Path | None) -> list[str]:
    file = folder / f"{load.name}.json" if folder else None
    if file and file.exists():
        return json.loads(file.read_text())
    texts = [done.text or "" for done in load.engine().generate(load.rows())]
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(texts))
    return texts


def is_right(output: str, answer: str) -> bool:
    """But for white space, quotation marks or a code fence around it."""

    def words(text: str) -> list[str]:
        return text.strip().removeprefix("```python").strip('`"\u201c\u201d \n').split()

    return words(output) == words(answer)


def flags_of(load: Workload, checks: Checks, outputs: list[str]) -> list[set[str]]:
    rows = load.rows()
    checker = Checker(checks, PromptTemplates.parse(None, load.prompt, rows[0], "text"))
    return [
        {*checker.piece_flags(row["text"], output, row), *checker.document_flags(output, row)}
        for row, output in zip(rows, outputs, strict=True)
    ]


def report(arguments: argparse.Namespace, name: str) -> None:
    load, (column, suited) = workload(arguments, name), TASKS[name]
    outputs, answers = outputs_of(load, arguments.outputs), [row[column] for row in load.rows()]
    wrong = [not is_right(output, answer) for output, answer in zip(outputs, answers, strict=True)]
    for label, checks in ("default", Checks()), ("suited", Checks(**suited)):
        flags = flags_of(load, checks, outputs)
        flagged = sum(map(bool, flags))
        found = sum(bool(row) and is_wrong for row, is_wrong in zip(flags, wrong, strict=True))
        shares = (f"{found / whole:.2f}" if whole else "-" for whole in (flagged, sum(wrong)))
        # The model is so seldom right that precision says little. The right answers show the false alarms.
        alarms = sum(map(bool, flags_of(load, checks, answers)))
        commonest = Counter(flag for row in flags for flag in sorted(row)).most_common(3)
        listed = ", ".join(f"`{flag}` {count}" for flag, count in commonest)
        show(f"`{name}`", label, f"{sum(wrong)} of {len(wrong)}", flagged, *shares, alarms, listed)


def main() -> None:
    options = parser(__doc__, list(TASKS))
    options.add_argument("--outputs", type=Path, help="where the model's outputs are, or are to be kept")
    arguments = options.parse_args()
    if unknown := set(arguments.workloads) - TASKS.keys():
        options.error(f"{min(unknown)} has no right answers; choose among {', '.join(TASKS)}")
    show_header("workload", "checks", "wrong", "flagged", "precision", "recall", "right answers flagged", "commonest")
    for name in arguments.workloads:
        report(arguments, name)


if __name__ == "__main__":
    main()
