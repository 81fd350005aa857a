"""Chunking and checks around a real model, in an engine and in a run."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipeline import Engine, Job, JobError, run, status
from pipeline.checkpoints.resolve import PinnedModel
from pipeline.config.fields import MOST_ROW_BYTES
from pipeline.config.sections import NO_CHECKS, Checks, Chunking
from pipeline.driver.plan import plan_run
from pipeline.output.folder import OutputFolder
from pipeline.output.identity import Settings, require_same_job
from pipeline.output.status import finished_statistics
from pipeline.requests import FinishReason, Generation, row_key
from pipeline.worker import config

from ..tables import write
from ..tiny import TEXTS
from .scripted import scripted

CODE = "```\nold = 1\n```"
DOCUMENT = f"---\na: b\n---\n {TEXTS[0]}\r\n\r\nPay 5 now.\n{CODE}\n\n{TEXTS[3]}\n"
CHUNKING = {"max_tokens": 45}
ENDS_SOON = {"max_new_tokens": 60, "stop": list("aeiou")}  # so that a random model's pieces are `ok`
COUNTS = {
    "steps": 2,
    "drafted_by_strategy": {"suffix": 3},
    "accepted_by_strategy": {"suffix": 1},
    "seconds_by_phase": {"draft": 1.0, "forward": 1.0, "verify": 1.0},
    "first_token_seconds": 0.5,
    "generation_seconds": 4.0,
}


def answered(engine, text, answer):
    """The row's completion, if the model gave `answer(source)`, a text and an ending, for each piece."""
    rewriter = engine._rewriter
    work = rewriter.prepare([{"text": text}], [("", 0)])
    for request, piece in reversed(list(zip(work.requests, work.rows[0].pieces, strict=True))):
        assert not work.rows_done
        reply, ending = answer(piece.source)
        [tokens] = rewriter.codec.encoder.encode_text([reply])
        work.record(Generation(request.id, np.array(tokens), ending, **COUNTS))
    assert work.rows_done == 1
    return rewriter.complete(work)[0]


@pytest.fixture(scope="module")
def engine(llama):
    return Engine(llama, sampling=ENDS_SOON | {"stop": []}, chunking=CHUNKING)


def test_unchanged_pieces_give_the_document_back_and_their_counts_add_up(engine):
    done = answered(engine, DOCUMENT.encode(), lambda source: (f"\n{source} ", FinishReason.STOP_STRING))
    assert (done.text, done.status, done.error, done.flags) == (DOCUMENT, "ok", None, ())
    assert done.steps == 2 * done.accepted_tokens == 2 * done.seconds_by_phase["draft"] >= 6
    assert (done.first_token_seconds, done.generation_seconds) == (0.5, 4.0)


def test_each_piece_is_checked_against_its_own_source(engine):
    def answer(source):  # the document as a whole keeps its numbers
        return {"Pay 5 now.": "Pay 7 now.", "Pay 7 now.": "Pay 5 now."}[source], FinishReason.STOP_STRING

    done = answered(engine, f"Pay 5 now.\n{CODE}\nPay 7 now.", answer)
    assert (done.status, done.flags) == ("ok", ("number_lost", "number_invented"))


@pytest.mark.parametrize(
    ("on_failure", "text", "flags"),
    [("keep_source", f"ONE\n{CODE}\ntwo 2\n{CODE}\nthree", ("source_kept",)), ("fail", None, ())],
)
def test_a_failed_piece_shows_in_the_rows_status(llama, on_failure, text, flags):
    endings = {"one": FinishReason.STOP_STRING, "two 2": FinishReason.LIMIT, "three": FinishReason.LOOP}
    engine = Engine(llama, chunking=CHUNKING | {"on_failure": on_failure})
    done = answered(engine, f"\n{CODE}\n".join(endings), lambda source: (source.upper()[:3], endings[source]))
    assert (done.text, done.status, done.flags) == (text, "looping", flags)
    assert done.error.startswith("2 of 3 pieces failed; piece 3: the output repeated")


def test_a_dropped_heading_comes_back_and_a_lost_line_keeps_its_source():
    replies = {"## Teh rent": "The rent", "Or:": ""}
    done = scripted(chunking=CHUNKING)(f"## Teh rent\n{CODE}\nOr:", replies.get)
    assert (done.text, done.status, done.flags) == (f"## The rent\n{CODE}\nOr:", "ok", ("source_kept",))


def test_a_character_that_the_tokenizer_drops_flags_its_row():
    assert scripted()("A ☃ waves.", "A waves.").flags == ("character_lost",)


@pytest.mark.parametrize("text", [CODE, "    make all", f"<Tabs>\n\n{CODE}\n\n</Tabs>\n"])
def test_a_document_that_is_all_code_or_markup_passes_through(engine, text):
    [done] = engine.generate([text])
    assert (done.text, done.status, done.flags, done.prompt_tokens) == (text, "ok", ("passed_through",), 0)


def test_pieces_run_as_rows_would_with_draws_of_their_own(llama):
    sampling = ENDS_SOON | {"temperature": 1, "seed": 3}
    chunking = CHUNKING | {"markdown": False}  # takes any reply to a short line
    chunked, plain = Engine(llama, sampling=sampling, chunking=chunking), Engine(llama, sampling=sampling)
    text = f"Short.\n{CODE}\nShort."
    work = chunked._rewriter.prepare([{"text": text}], [("a", 7)])
    assert [request.key for request in work.requests] == [row_key(3, "a", 7), row_key(3, "a", 7, 1)]

    [whole], [first] = chunked.generate([text]), plain.generate(["Short."])
    assert whole.status == "ok" and whole.text.startswith(f"{first.text.strip()}\n{CODE}\n")
    assert whole.tokens[: len(first.tokens)] == first.tokens != whole.tokens[len(first.tokens) :]
    assert "set chunking.max_tokens" in plain.generate([TEXTS[0] * 50])[0].error


def test_a_huge_cell_is_refused_without_a_copy(engine):
    cell = b"\xff" * (MOST_ROW_BYTES + 1)
    tracemalloc.start()
    [done] = engine.generate([cell])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert done.status == "too_long" and "chunking.max_tokens" in done.error and peak < 10**6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"chunking": {"max_tokens": 600}}, "chunking.max_tokens is 600, but the context of 512"),
        ({"chunking": CHUNKING, "prompt": "{a}", "fields": ["text", "a"]}, r"the prompt needs \{text\}"),
    ],
)
def test_chunking_that_cannot_work_is_refused(llama, arguments, cause):
    with pytest.raises(JobError, match=cause):
        Engine(llama, **arguments)


def test_a_run_gives_what_an_engine_does_and_counts_its_flags(tmp_path, job_with, llama):
    rows = {"text": [DOCUMENT * 12, None, CODE, "Pay 5 now.", DOCUMENT], "name": ["old", "a", "old", None, "new"]}
    write(tmp_path / "in" / "a.parquet", **rows)
    sections = {"sampling": ENDS_SOON, "chunking": CHUNKING, "checks": {"forbidden": "{name} ="}}
    settings = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    settings |= {"workers.count": 1, "workers.shard_rows": 2}

    summary = run(job_with(settings))

    engine = Engine(llama, "Fix: {text}", fields=list(rows), **sections)
    expected = engine.generate([dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)])
    table = pq.read_table(tmp_path / "out").to_pylist()
    assert [(row["output"], row["output_status"], tuple(row["output_flags"])) for row in table] == [
        (done.text, done.status, done.flags) for done in expected
    ]
    assert table[0]["output"].count(CODE) == 12 and table[0]["output_stats"]["prompt_tokens"] > 512
    assert summary["rows_by_flag"].items() >= {"forbidden_found": 2, "passed_through": 1, "unchecked": 1}.items()
    assert summary["rows_flagged"] == 4 and status(tmp_path / "out").items() <= summary.items()

    for key, value in {"chunking.max_tokens": 40, "checks.negation": True}.items():
        with pytest.raises(JobError, match=f"{key}: was"):
            run(job_with(settings | {key: value}))
    with pytest.raises(JobError, match="Did you mean 'name'"):
        run(job_with(settings | {"checks.forbidden": "{nmae}", "output.path": tmp_path / "other"}))


def test_a_run_from_before_checks_goes_on_without_them(tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "stored")
    folder = OutputFolder(str(stored / "run"))
    manifest = folder.read_manifest()
    revision = manifest.settings[0].decisive["model.revision"]
    # The weights aren't kept.
    monkeypatch.setattr(config, "pin_for_backend", lambda job, _: PinnedModel(job.model, revision))
    values = manifest.job | {"input": {"paths": [stored / "input"]}, "output": {"path": stored / "run"}}

    assert plan_run(Job(**values)).resolve(manifest, 0).job.checks == NO_CHECKS
    for section in {"checks": {"numbers": True}}, {"chunking": CHUNKING}:
        with pytest.raises(JobError, match="These settings differ"):
            plan_run(Job(**values | section))
    folder.write_stats_table(manifest.run_id, finished_statistics(folder, manifest).values())
    assert status(stored / "run").items() >= {"rows_flagged": 0, "rows_by_flag": {}}.items()


def test_a_run_from_before_the_parser_goes_on_with_its_pieces_and_checks():
    manifest = OutputFolder(str(Path(__file__).parents[1] / "stored" / "format-2" / "run")).read_manifest()
    stored = manifest.settings[0].model_dump()
    stored["decisive"] |= {"chunking.max_tokens": 45, "model.name": "a/b"}
    settings = Settings(**stored)
    values = manifest.job | {"chunking": CHUNKING, "model": {"name": "a/b"}}
    model = PinnedModel(Job(**values).model, settings.revision)

    require_same_job(Job(**values), model, settings)
    job = settings.without_later_checks(Job(**values))
    assert job.chunking == Chunking(**CHUNKING, markdown=False, pass_through=["code_fences", "front_matter"])
    assert job.checks == Checks(code=False, links=False, placeholders=False, structure=False, characters=False)
    with pytest.raises(JobError, match=r"chunking\.markdown: was False"):
        require_same_job(Job(**values | {"chunking": CHUNKING | {"markdown": True}}), model, settings)
