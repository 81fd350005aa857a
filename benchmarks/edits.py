"""How many wrong words minimal edits leave, with and without keep_bias, in workloads that have a column `clean`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rapidfuzz.distance import Levenshtein

from pipeline import Completion
from pipeline.config.sections import Editing
from pipeline.documents.edits import apply_edits
from testbed.workloads import Row, Workload

from . import common
from .common import show, show_header

if TYPE_CHECKING:
    from pipeline import Engine

# The defaults were chosen on the even rows.
HALVES = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}


def wrong_words(text: str, row: Row) -> int:
    """How many words must be replaced, added or removed to give the row's right answer."""
    return Levenshtein.distance(text.split(), row["clean"].split())


def text_scores(rows: Sequence[Row], texts: Sequence[str]) -> tuple[str, str]:
    """Wrong words as a ratio of the source's, and the rows made worse."""
    before = [wrong_words(row["text"], row) for row in rows]
    after = [wrong_words(text, row) for text, row in zip(texts, rows, strict=True)]
    worse = sum(new > old for old, new in zip(before, after, strict=True))
    return _share(sum(after), sum(before)), f"{worse} of {len(rows)}"


def edit_scores(rows: Sequence[Row], completions: Sequence[Completion]) -> tuple[str, str]:
    """Precision and recall. An edit is right if it alone lowers its row's wrong words."""
    gains = [
        wrong_words(row["text"], row) - wrong_words(apply_edits(row["text"], [edit]), row)
        for row, done in zip(rows, completions, strict=True)
        for edit in done.edits or ()
    ]
    right = [gain for gain in gains if gain > 0]
    return _share(len(right), len(gains)), _share(sum(right), sum(wrong_words(row["text"], row) for row in rows))


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.2f} ({part}/{whole})" if whole else "-"


def measure(workload: Workload, engine: "Engine", bias: float, halves: Sequence[str]) -> list[Any]:
    """Show the scores, and return a row for the table of speeds."""
    engine.generate([workload.rows[0] | {"text": "A first row loads the kernels."}])
    started = time.perf_counter()
    completions = engine.generate(workload.rows)
    seconds = time.perf_counter() - started
    name = f"`{workload.name}`"
    replies = [engine._rewriter.codec.decoder.text_of(done.tokens) for done in completions]
    show(name, f"{bias:g}", halves[0], "whole reply", *text_scores(workload.rows, replies), "", "")
    for half in halves:
        part = HALVES[half] if len(halves) > 1 else slice(None)
        rows, own = workload.rows[part], completions[part]
        outputs = [done.text or row["text"] for row, done in zip(rows, own, strict=True)]
        show(name, f"{bias:g}", half, "minimal edits", *text_scores(rows, outputs), *edit_scores(rows, own))
    tokens, steps = (sum(getattr(done, count) for done in completions) for count in ("output_tokens", "steps"))
    return [name, f"{bias:g}", tokens, f"{tokens / steps:.1f}", f"{seconds:.0f}", f"{tokens / seconds:.0f}"]


def main() -> None:
    options = common.parser(__doc__, ["proofread"], is_timed=False)
    options.add_argument("--biases", nargs="+", type=float, default=[0, Editing(minimal=True).bias])
    options.add_argument("--half", choices=["even", "odd"], help="only these rows")
    arguments = options.parse_args()
    workloads = common.chosen_workloads(arguments)
    if lacking := [workload.name for workload in workloads if "clean" not in workload.fields]:
        options.error(f"{lacking[0]} has no column 'clean' with the right answers")
    halves = [arguments.half] if arguments.half else list(HALVES)
    show_header("workload", "bias", "rows", "output", "wrong words", "rows worse", "precision", "recall")
    speeds = []
    for whole in workloads:
        workload = replace(whole, rows=whole.rows[HALVES[halves[0]]])
        for bias in arguments.biases:
            engine = common.make_engine(workload, arguments.model, editing={"minimal": True, "keep_bias": bias})
            speeds.append(measure(workload, engine, bias, halves))
    print()
    show_header("workload", "bias", "output tokens", "tokens a step", "seconds", "tokens a second")
    for speed in speeds:
        show(*speed)


if __name__ == "__main__":
    main()
