"""How well the flags find the wrong answers, in the workloads that have right ones."""

from collections import Counter
from typing import Any

from pipeline.config.fields import PromptTemplates
from pipeline.config.sections import Checks
from pipeline.documents.checks import Checker
from testbed.workloads import Workload

from . import common
from .common import show, show_header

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


def is_right(output: str, answer: str) -> bool:
    """But for white space, quotation marks or a code fence around it."""

    def words(text: str) -> list[str]:
        return text.strip().removeprefix("```python").strip('`"\u201c\u201d \n').split()

    return words(output) == words(answer)


def flags_of(workload: Workload, checks: Checks, outputs: list[str]) -> list[set[str]]:
    checker = Checker(checks, PromptTemplates.parse(None, workload.prompt, workload.fields, "text"))
    return [
        {*checker.piece_flags(row["text"], output, row), *checker.document_flags(output, row)}
        for row, output in zip(workload.rows, outputs, strict=True)
    ]


def report(workload: Workload, model: str) -> None:
    column, suited = TASKS[workload.name]
    answers = [row[column] for row in workload.rows]
    outputs = [done.text or "" for done in common.make_engine(workload, model).generate(workload.rows)]
    wrong = [not is_right(output, answer) for output, answer in zip(outputs, answers, strict=True)]
    for label, checks in ("default", Checks()), ("suited", Checks(**suited)):
        flags = flags_of(workload, checks, outputs)
        found = sum(bool(row) and is_wrong for row, is_wrong in zip(flags, wrong, strict=True))
        # A small model is seldom right, so false alarms are counted on the right answers, not on its outputs.
        false_alarms = sum(map(bool, flags_of(workload, checks, answers)))
        commonest = Counter(flag for row in flags for flag in sorted(row)).most_common(3)
        listed = ", ".join(f"`{flag}` {count}" for flag, count in commonest)
        show(f"`{workload.name}`", label, f"{found} of {sum(wrong)}", f"{false_alarms} of {len(answers)}", listed)


def main() -> None:
    options = common.parser(__doc__, list(TASKS), is_timed=False)
    options.add_argument("--rows", type=common.count, help="only the first so many of each workload")
    arguments = options.parse_args()
    if unknown := set(arguments.workloads) - TASKS.keys():
        options.error(f"{min(unknown)} has no right answers; choose among {', '.join(TASKS)}")
    workloads = common.chosen_workloads(arguments, arguments.rows)
    show_header("workload", "checks", "wrong outputs flagged", "right answers flagged", "commonest flags")
    for workload in workloads:
        report(workload, arguments.model)


if __name__ == "__main__":
    main()
