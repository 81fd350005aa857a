"""What `train-draft` learns from a stored run, and what it refuses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import JobError, train_draft
from pipeline.commands.cache.runs import find_runs
from pipeline.commands.train.dataset import sample_rows, unjoin
from pipeline.documents.splitting import SplitDocument
from pipeline.driver.plan import plan_run
from pipeline.input.reader import ShardReader
from pipeline.model.loading import Checkpoint
from pipeline.output.folder import OutputFolder
from pipeline.output.parts import with_results
from pipeline.output.stats import ShardStats
from pipeline.requests import FinishReason, Generation
from pipeline.worker.loading import load_rewriter

from ..input.test_formats import start
from ..tables import sentences, store_part, write
from ..tiny import CHAT, TEXTS, make_tokenizer, save_model, stock


def store_run(job, answer, finish_reason=FinishReason.END_TOKEN):
    """Stores a run in which the model said `answer(source)`, and returns each prompt's tokens with its output's."""
    manifest, folder, seen = start(job), OutputFolder(job.output.path), {}
    rewriter, tokenizer = load_rewriter(plan_run(job).resolved, None), stock(job.model.name)[1]
    for shard, spans in enumerate(manifest.shards):
        rows = ShardReader(manifest.kept, manifest.fields).read(manifest.ranges(spans))
        work = rewriter.prepare(rows.fields, rows.sources)
        for request, piece in zip(work.requests, [piece for row in work.rows for piece in row.pieces], strict=True):
            tokens = [*tokenizer.encode(answer(piece.source), add_special_tokens=False), tokenizer.eos_token_id]
            seen[tuple(request.prompt)] = tuple(tokens)
            work.record(Generation(request.id, np.array(tokens), finish_reason, steps=1))
        completions = rewriter.complete(work)
        thinking, minimal = job.prompt.thinking, job.editing.minimal
        table = with_results(rows.kept, completions, rows.sources, "output", thinking, minimal=minimal)
        store_part(folder, manifest, table, ShardStats(shard=shard).with_rows(completions))
    return seen


def taught(job):
    rows, left_out = sample_rows(find_runs([job.output.path]), Checkpoint(job.model), 100)
    return {tuple(row.prompt): tuple(row.output) for row in rows}, left_out


@pytest.mark.parametrize(
    "settings", [{}, {"chunking.max_tokens": 45}, {"input.on_too_long": "truncate", "model.max_context": 70}]
)
def test_a_head_is_taught_the_prompts_that_the_model_saw(tmp_path, job_with, settings):
    write(tmp_path / "in" / "a.parquet", text=[f" {TEXTS[0]}\n```\ncode\n```\n{TEXTS[3]}\n\nShort.\n", "Pay."])
    job = job_with(settings)
    seen = store_run(job, lambda source: f"{len(source)}:{source[:3].strip()}")
    assert taught(job) == (seen, 0) and (len(seen) > 2) == ("chunking.max_tokens" in settings)


def test_pieces_that_cannot_be_told_apart_are_left_out_with_a_warning(tmp_path, job_with, caplog):
    write(tmp_path / "in" / "a.parquet", text=["\n\n".join(sentences(3))])
    job = job_with({"chunking.max_tokens": 25, "chunking.markdown": False})  # else a lone line takes no paragraphs
    seen = store_run(job, lambda source: "Two.\n\nParagraphs.")
    rows, left_out = taught(job)
    [(prompt, output)] = rows.items()
    assert seen[prompt][: len(output)] == output != seen[prompt]
    assert left_out == len(seen) - 1 == 2 and "where they begin (2)" in caplog.text


def test_minimal_edits_are_taught_only_where_they_are_the_reply(tmp_path, job_with, caplog):
    write(tmp_path / "in" / "a.parquet", text=["Here is teh boat.", "Here is teh seat."])
    job = job_with({"editing.minimal": True})
    seen = store_run(job, lambda source: source.replace("teh", "the").replace("seat.", "seat. Anything else?"))
    assert taught(job) == (dict([next(iter(seen.items()))]), 1) and "not what the model wrote (1)" in caplog.text


def test_a_run_with_nothing_to_teach_says_why(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=sentences(2))
    store_run(job := job_with({"chunking.max_tokens": 25}), str.upper, FinishReason.LIMIT)
    with pytest.raises(JobError, match=r"no row to learn from.*a piece was cut.*\(2\)"):
        taught(job)


@given(st.lists(st.tuples(st.text("a \n", max_size=5), st.text(" \n", max_size=2)), min_size=1, max_size=4))
def test_no_piece_is_given_text_that_it_did_not_write(pairs):
    rewrites, separators = zip(*pairs, strict=True)
    layout = SplitDocument(("source",) * len(pairs), ("\n", *separators))
    for written, found in zip(rewrites, unjoin(layout, layout.join(rewrites)), strict=True):
        assert not found or (
            written.strip() == found.text if found.is_whole else written.strip().startswith(found.text)
        )


def test_reasoning_is_taught_too(tmp_path, job_with):
    model = save_model(tmp_path / "model", tokenizer=make_tokenizer(CHAT, added=["<think>", "</think>"]))
    write(tmp_path / "in" / "a.parquet", text=["usual", "other"])
    job = job_with({"model.name": model, "prompt.thinking": True})
    seen = store_run(job, {"usual": "<think>\nHm.\n</think>\n\nYes.", "other": "<think>Hm.</think>Yes."}.get)
    assert taught(job) == (dict([next(iter(seen.items()))]), 1)


def test_a_bad_folder_is_refused_with_its_fix(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=sentences(2))
    job, head = job_with(), tmp_path / "head"
    store_run(job, str.upper)
    with pytest.raises(JobError, match="lies in the output"):
        train_draft(job, tmp_path / "out" / "head")
    head.mkdir()
    (head / "_checkpoint").write_text("{")
    with pytest.raises(JobError, match=r"damaged.*--restart"):
        train_draft(job, head, epochs=1)
    with pytest.raises(JobError, match="not finished"):
        plan_run(job_with({"speculation.eagle3_head": head}))
    assert train_draft(job, head, epochs=1, restart=True)["rows"] == 2
    (head / "model.safetensors").unlink()
    with pytest.raises(JobError, match=r"has lost.*--restart"):
        train_draft(job, head, epochs=1)
