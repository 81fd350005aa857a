import io
import json
import math

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from pipeline import JobError
from pipeline.cli.main import main
from pipeline.cli.preview import describe_estimate
from pipeline.cli.preview_rows import show_rows
from pipeline.cluster.placement import WorkerResources
from pipeline.commands.estimate import (
    Findings,
    Pace,
    Round,
    RowSize,
    estimate,
    scaled_output,
    steady_pace,
)
from pipeline.commands.preview import PreviewTask, PreviewWorker, SampledRow, _shown, _with_examples_first, preview_job
from pipeline.config.fields import Unusable
from pipeline.documents.edits import Edit
from pipeline.input.sample import take_sample
from pipeline.rewrite.completion import Completion
from pipeline.worker.config import resolve_job
from pipeline.worker.loading import load_rewriter

from ..tables import sentences, write
from ..tiny import chat_tokens, generate, stock
from .conftest import MARKUP


def test_the_command_shows_what_a_run_would_write_and_writes_nothing(tmp_path, llama, monkeypatch):
    texts = sentences(30)
    write(tmp_path / "a.parquet", text=[*texts, None, "long " * 900])
    monkeypatch.chdir(tmp_path)
    arguments = ["preview", "--input=a.parquet", f"--model={llama}", "--prompt=Fix: {text}", "--rows=5", "--price=3"]
    arguments += ["--set=sampling.max_new_tokens=6", "--set=workers.count=2", "--show-prompt", "--json"]

    result = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)

    tokenizer, guess = stock(llama)[1], result["estimate"]
    written = [generate(llama, f"Fix: {text}", 6) for text in texts]
    shown = [row for row in result["rows"] if row["row"] < 30]
    assert len(result["rows"]) == 5 and len(shown) >= 3
    for row in shown:
        assert row["source"] == texts[row["row"]]
        assert row["output"] == tokenizer.decode(written[row["row"]], skip_special_tokens=True)
        assert row["prompts"] == [tokenizer.decode(chat_tokens(llama, f"Fix: {row['source']}"))]
    assert (guess["rows"], guess["rows_too_long"], guess["workers"]) == (32, 1, 2)
    assert guess["prompt_tokens"] == sum(len(chat_tokens(llama, f"Fix: {text}")) for text in texts)
    assert guess["output_tokens"] == pytest.approx(sum(map(len, written)), rel=0.1)
    assert guess["cost"] == pytest.approx(3 * 2 * guess["hours"]) and guess["cost"] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


def test_a_worker_counts_pieces_and_rewrites_what_its_time_allows(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=["\n\n".join(sentences(3))] * 20)
    job = job_with({"chunking.max_tokens": 30, "workers.batch_size": 4})
    sample = take_sample(job, 20)
    rows = list(map(SampledRow, sample.rows, sample.sources))
    worker = PreviewWorker(resolve_job(job, sample.templates), load_rewriter, WorkerResources("a", 1, 0, 0.1))

    hurried, brief, whole = (worker(PreviewTask(rows, 3, seconds)) for seconds in (0, 1e-9, 1e6))

    assert [len(own.completions) for own in (hurried, brief, whole)] == [3, 3, 20]
    assert [len(prompts) for prompts in whole.prompts] == [3, 3, 3]
    assert [size.prompt_tokens for size in whole.sizes] == [done.prompt_tokens for done in whole.completions]


@given(st.lists(st.integers(1, 200), min_size=1, max_size=64))
def test_a_batch_that_empties_gives_the_pace_of_a_full_one(lengths):
    def round_of(lengths):  # 40 ms for a step, and 1 ms for each of its rows
        steps = [0.04 + 0.001 * sum(length > step for length in lengths) for step in range(max(lengths))]
        return Round(steps, sum(lengths), sum(lengths) / 64)

    pace = steady_pace([round_of([9, 20]), round_of(lengths)])

    assert pace.seconds + pace.draining_seconds == pytest.approx(round_of(lengths).seconds)
    # The quickest step still has one row's arithmetic in it.
    assert pace.seconds == pytest.approx(sum(lengths) * (0.04 / 64 + 0.001), abs=0.001 * max(lengths))


def test_the_output_estimate_is_unbiased_and_its_margin_holds():
    chance = np.random.default_rng(0)
    read = chance.lognormal(4.5, 0.5, 20_000).astype(int)
    written = np.minimum(192, read * chance.uniform(0.3, 1.6, len(read))).astype(int)
    errors, covered = [], []
    for _ in range(300):
        rows = chance.choice(len(read), 1000, replace=False)
        total, margin = scaled_output(list(zip(read[rows[:80]], written[rows[:80]], strict=True)), read[rows], 20)
        errors.append(total / written.sum() - 1)
        covered.append(abs(total - written.sum()) <= margin)
    assert abs(np.mean(errors)) < 0.01 and 0.9 < np.mean(covered) < 0.99


def test_a_sample_is_scaled_to_the_job():
    sizes = [RowSize(1, 120, 100, False)] * 9 + [RowSize(0, 0, 0, True)]
    done = [Completion(text="", status="ok", tokens=(1,) * 80)] * 4
    findings = [Findings("cpu", sizes, done, [], Pace(720, 7.2, 90), [])]

    guess = estimate(findings, 20_000, 4, price=2)

    assert (guess["prompt_tokens"], guess["output_tokens"], guess["rows_too_long"]) == (2_160_000, 1_440_000, 2000)
    assert (guess["hours"], guess["cost"]) == pytest.approx((2.275, 18.2))
    assert "2:16:30" in describe_estimate(guess) and "2,000 rows" in describe_estimate(guess)
    assert "time" not in describe_estimate(estimate(findings, 20_000, None))


def test_a_job_without_a_usable_row_takes_no_time():
    done = [Completion(text=None, status="too_long")]
    guess = estimate([Findings("cpu", [RowSize(0, 0, 0, True)], done, [], steady_pace([Round([], 0, 0)]), [])], 9, 1)
    assert (guess["rows_too_long"], guess["output_tokens"], guess["hours"]) == (9, 0, 0)


@pytest.mark.parametrize("colours", [None, "standard"])
def test_documents_stay_text_in_the_terminal(colours):
    row = {"file": MARKUP, "row": 0, "status": "ok", "flags": [], "error": MARKUP, "reasoning": MARKUP}
    row |= {"source": f"old\nend {MARKUP}", "output": f"new\nend {MARKUP}", "prompts": [MARKUP]}
    console = Console(file=io.StringIO(), color_system=colours, no_color=False, soft_wrap=True)

    show_rows([row], console)

    printed = console.file.getvalue()
    assert printed.count("[red]a[/red] ␛[2J<U+009B><U+202E>") == 5 and "\x1b[2J" not in printed
    assert ("\x1b[9;31mold" if colours else "  │ [-old-]{+new+}\n  │ end") in printed


def test_a_row_with_minimal_edits_lists_them():
    task = PreviewTask([SampledRow({"text": "See teh end."}, ("a.md", 0))], 1, 0)
    done = Completion(text="See the end.", status="ok", edits=(Edit(4, 7, "teh", "the"),))
    [row] = _shown([task], [Findings("cpu", [], [done], [[]], Pace(0, 0, 0), [])], "text", False)
    assert row["edits"] == [{"start": 4, "end": 7, "old": "teh", "new": "the"}]


def test_a_long_document_shows_only_its_changes_with_their_lines():
    source = "".join(f"Paragraph {number} is fine.\n\n" for number in range(9000)) + "The\nend is neer.\n"
    row = {"file": "a.md", "row": 0, "status": "ok", "flags": [], "error": None, "reasoning": None, "source": source}
    console = Console(file=io.StringIO(), color_system=None, soft_wrap=True)

    show_rows([row | {"output": source.replace("neer", "near")}], console)

    assert console.file.getvalue().splitlines()[1:-1] == [
        "  1 change",
        "        ⋮ 205,890 unchanged characters",
        "  18001 │ The",
        "        │ end is [-neer-]{+near+}.",
    ]


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (["a"], {"rows": 0}, "--rows"),
        (["a"], {"seconds": math.nan}, "--seconds"),
        (["a"], {"price": -1}, "--price"),
        (["a"], {"price": 1, "seconds": 0}, "needs the speed"),
        (["a"], {"address": "http://127.0.0.1:8265"}, "dashboard"),
        ([], {}, "no rows"),
    ],
)
def test_refusals(tmp_path, job_with, texts, options, cause):
    write(tmp_path / "in" / "a.parquet", text=texts)
    with pytest.raises(JobError, match=cause):
        preview_job(job_with(), **options)


def test_a_broken_line_is_no_example():
    texts = [Unusable("invalid_input", "it is no JSON"), None, "sound"]
    rows, shown = _with_examples_first([SampledRow({"text": text}, ("a", 0)) for text in texts], 2, "text")
    assert (rows[0].fields["text"], shown) == ("sound", 1)


def test_variants_stand_side_by_side_with_their_cost_and_no_example_is_blank(tmp_path, job_with):
    documents = [" ".join(sentences(6)[at:] + sentences(at)) for at in (0, 3)]
    write(tmp_path / "in" / "a.parquet", text=[None, " ", ""] * 8 + documents * 2)
    variants = {"faq": "{text}\n\nAsk.", "brief": "{text}\n\nMake it brief and plain, please."}
    job = job_with({"prompt.user": None, "prompt.variants": variants, "workers.count": 1})

    result = preview_job(job, rows=2, seconds=5, price=3600)

    rows, guess = result["rows"], result["estimate"]
    assert [row["prompt"] for row in rows] == ["faq", "brief"] * 2 and all(row["output"] for row in rows)
    faq, brief = guess["variants"]
    assert guess["rows"] == 56 and faq["cost"] + brief["cost"] == pytest.approx(guess["cost"])
    assert 0 < faq["cost"] < brief["cost"] and faq["mean_output_tokens"] == 12
    savings = guess["savings"]
    assert savings["reuse"]["tokens"] == pytest.approx((guess["prompt_tokens"] + guess["output_tokens"]) / 2, abs=1)
    assert savings["reuse"]["worker_seconds"] > 0 and savings["prefixes"]["tokens"] > guess["prompt_tokens"] / 6

    console = Console(file=io.StringIO(), width=100, soft_wrap=True)
    show_rows([row | {"output": MARKUP} for row in rows], console)
    lines = console.file.getvalue().splitlines()
    assert sum("faq" in line and "brief" in line for line in lines) == 2 and "\x1b" not in "".join(lines)
    assert "of the work" in describe_estimate(guess) and "estimate)" in describe_estimate(guess)
