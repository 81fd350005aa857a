"""What earlier releases stored must open. Never regenerate a folder under stored/; add one for each new format."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import transformers

from pipeline import Engine, Job, JobError, retry, run, status, verify
from pipeline.cache.fetch import open_segments
from pipeline.cache.store import Store
from pipeline.checkpoints.resolve import PinnedModel, pin
from pipeline.commands.train.folder import HeadFolder
from pipeline.config.sections import Cache, Model
from pipeline.config.speculation import Speculation
from pipeline.drafting.registry import make_chain
from pipeline.drafting.replay import replay
from pipeline.driver.plan import plan_run
from pipeline.driver.run import execute
from pipeline.model.loading import fingerprint
from pipeline.ngram.levels import Levels
from pipeline.ngram.passages import START, KnownRow, decode_shard, join_shards
from pipeline.output.folder import OutputFolder, open_run
from pipeline.output.pending import pending_work
from pipeline.output.stats import ShardStats
from pipeline.output.status import finished_statistics
from pipeline.worker import config
from pipeline.worker.config import resolve_stored_job
from testbed.stand_in import load_stand_in, model_folder

from .tiny import save_model

SAMPLES = Path(__file__).parent / "stored"
NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.fixture
def stored(tmp_path):
    """An unfinished run of two shards with its input and tokenizer, and the cache that both shards made."""
    return shutil.copytree(SAMPLES / "format-1", tmp_path / "stored")


def test_an_unfinished_run_opens_and_resumes(stored, monkeypatch):
    summary = status(stored / "run")
    assert (summary["rows"], summary["rows_done"], summary["complete"]) == (24, 12, False)
    assert pq.read_table(stored / "run").num_rows == 12

    manifest = OutputFolder(str(stored / "run")).read_manifest()
    revision = manifest.settings[0].decisive["model.revision"]
    # The weights aren't kept.
    monkeypatch.setattr(config, "pin_for_backend", lambda job, _: PinnedModel(job.model, revision))
    job = Job(**manifest.job | {"input": {"paths": [stored / "input"]}, "output": {"path": stored / "run"}})
    run_plan = plan_run(job)
    assert (list(run_plan.inventory.finished), run_plan.most_shards) == ([0], 1)


def test_a_cache_is_found_by_its_tokenizer_and_drafts_the_runs_rows(stored):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(stored / "tokenizer.json"))
    store, folder = Store(Cache(url=str(stored / "caches")), fingerprint(tokenizer)), OutputFolder(str(stored / "run"))
    assert store.pin_of(folder.read_manifest().run_id)["version"] == 1
    static = open_segments(store.pinned(store.newest()))
    passages = join_shards([decode_shard(folder.tokens.of(0).read(), folder.read_manifest().run_id)], 0)
    rows = []
    for tokens in np.split(passages.tokens, passages.starts[1:-1]):
        start = tokens.tolist().index(START)
        rows.append(KnownRow(tokens[1:start][::-1], 0, tokens[start + 1 :]))
    result = replay(make_chain(Speculation(), 1, Levels(0, static)), rows, 0.05)
    assert len(rows) == 12 and result.accepted["static"] > result.tokens / 2


def test_a_run_with_a_redo_and_a_retry_opens_and_knows_what_its_lost_part_needs(tmp_path):
    stored = shutil.copytree(SAMPLES / "format-2", tmp_path / "stored")
    assert verify(stored / "run", {"input.paths": [stored / "input"]})["rows_found"] == 6
    (stored / "run" / "part-00000001.parquet").unlink()
    folder, manifest = open_run(stored / "run")
    finished = finished_statistics(folder, manifest)
    [first] = pending_work(manifest.shards, manifest.amendments, finished).values()
    [second] = pending_work(
        manifest.shards, manifest.amendments, finished | {1: ShardStats(shard=1, amendments=first.amendments)}
    ).values()
    assert (first.settings, first.rows, second.settings, second.rows) == (0, 2, 1, 1)
    assert Job(**manifest.settings[1].job).sampling.max_new_tokens == 99


@pytest.mark.parametrize("added", [[], ["eval_results.json", "notes.txt"]])
def test_a_run_with_an_old_fingerprint_knows_its_model_and_takes_the_new_one(tmp_path, added):
    stored, model = shutil.copytree(SAMPLES / "format-2", tmp_path / "stored"), model_folder(tmp_path)
    for name in added:
        (model / name).write_text("{}")
    moved = {"input.paths": [stored / "input" / "a.parquet", stored / "input" / "b.jsonl"], "model.name": model}
    folder, manifest = open_run(stored / "run")
    job = manifest.stored_job(folder.url, moved)
    assert retry(folder.url, moved, dry_run=True)["settings"] == 0
    run_plan = plan_run(job)
    assert resolve_stored_job(job, manifest.settings[0], run_plan.files).model.name == str(model)
    assert run(job)["complete"]
    revisions = [settings.revision for settings in folder.read_manifest().settings]
    assert revisions == ["files2-1915e620cad512359c74238644eae40a"] * 2  # a format too

    folder.write_manifest(manifest)
    (model / "model.safetensors").write_text("else")
    with pytest.raises(JobError, match=r"model\.revision: was 'files-"):
        plan_run(job)


def test_a_run_with_variants_resumes_from_the_results_in_its_cache(tmp_path):
    stored = shutil.copytree(SAMPLES / "format-3", tmp_path / "stored")
    shutil.copy(SAMPLES / "format-1" / "tokenizer.json", stored / "stand-in")
    whole = pq.read_table(stored / "run", columns=["output", "output_prompt", "output_sample"])
    (stored / "run" / "part-00000001.parquet").unlink()
    folder, manifest = open_run(stored / "run")
    moved = {
        "input.paths": [stored / "input" / "a.parquet"],
        "model.name": stored / "stand-in",
        "cache": {"url": stored / "caches", "read_only": True},
    }
    summary = execute(plan_run(manifest.stored_job(folder.url, moved)), load=load_stand_in)
    assert (summary["rows_done"], summary["reused_rows"]) == (8, 4)
    assert pq.read_table(stored / "run", columns=whole.column_names) == whole


def test_a_training_with_an_old_fingerprint_resumes_with_its_model_alone(tmp_path):
    model = pin(Model(name=str(model_folder(tmp_path))))
    old = open_run(SAMPLES / "format-2" / "run")[1].settings[0].revision
    for name, revision in ("same", old), ("other", old[:-1] + "0"):
        HeadFolder(str(tmp_path / name), {"model": revision}, restart=False).save(3, {})
    reopen = partial(HeadFolder, recipe={"model": model.revision}, restart=False, is_same_model=model.has_revision)
    assert reopen(str(tmp_path / "same")).saved.step == 3
    with pytest.raises(JobError, match="other model"):
        reopen(str(tmp_path / "other"))


def test_a_head_drafts_and_its_training_resumes(tmp_path):
    stored = shutil.copytree(SAMPLES / "head-format-1", tmp_path / "stored")
    tokenizer = transformers.AutoTokenizer.from_pretrained(stored / "tokenizer")
    target = save_model(tmp_path / "target", tokenizer=tokenizer, **NARROW)
    speculation = {"strategies": "eagle3", "eagle3_head": stored / "head", "budget": "off"}
    assert Engine(target, sampling={"max_new_tokens": 9}, speculation=speculation).generate(["A."])[0].drafted_tokens
    saved = HeadFolder(str(stored / "unfinished"), {}, restart=False).saved
    assert saved.step == 1 and saved.state["fc"].shape == saved.state["fc/exp_avg"].shape == (16, 48)
