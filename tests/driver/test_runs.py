"""Whole runs through the Python API, on one embedded Ray."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner

from pipeline import JobError, RedraftError, retry, run, status, verify
from pipeline.backends import native
from pipeline.cli.main import main
from pipeline.cluster.start import connect
from pipeline.model.runner import ModelRunner

from ..tables import sentences, write
from ..tiny import generate, save_model, stock


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect(None):
        yield


def parts(folder):
    return sorted(folder.glob("*.parquet"))


def test_untidy_input_gives_one_row_for_each_row(tmp_path, job_with, llama):
    texts = pa.array([b"One {text}.", None, b"  ", b"caf\xe9", b"long " * 900], pa.binary()).view(pa.string())
    write(tmp_path / "in" / "a [1].parquet", id=range(5), text=texts, note=[None] * 5, meta=[{"tag": "a"}] * 5)
    write(
        tmp_path / "in" / "b c.parquet",
        row_group_size=2,
        text=pa.array(sentences(5)).dictionary_encode(),
        note=["n"] * 5,
        meta=[{"tag": "b"}] * 5,
    )
    write(tmp_path / "in" / "d.parquet", id=pa.array([9], pa.int8()), text=[None], meta=[{"tag": "d"}])
    write(tmp_path / "in" / "empty.parquet", other=pa.array([], pa.int8()))
    out = tmp_path / "out"

    summary = run(job_with({"prompt.user": "{meta.tag}: {text}", "workers.shard_rows": 4, "workers.count": 1}))

    table = pq.read_table(out)
    assert len({pq.read_schema(part) for part in parts(out)}) == 1 and (out / "_SUCCESS").exists()
    assert table["text"].cast(pa.binary()).to_pylist()[:5] == texts.cast(pa.binary()).to_pylist()
    assert table["id"].to_pylist() == [*range(5), *[None] * 5, 9]
    assert table["note"].to_pylist() == [*[None] * 5, *"nnnnn", None]
    sources = [(source["file"], source["row"]) for source in table["output_source"].to_pylist()]
    assert sources == [
        *((name, row) for name in ("a [1].parquet", "b c.parquet") for row in range(5)),
        ("d.parquet", 0),
    ]
    statuses = table["output_status"].to_pylist()
    assert statuses[1:5] + statuses[10:] == ["empty_input", "empty_input", "invalid_input", "too_long", "empty_input"]
    expected = [generate(llama, prompt, 12) for prompt in ["a: One {text}.", *(f"b: {text}" for text in sentences(5))]]
    assert table["output"].drop_null().to_pylist() == stock(llama)[1].batch_decode(expected, skip_special_tokens=True)

    stats = pq.read_table(out / "_redraft" / "stats.parquet").to_pylist()
    assert [(row["shard"], row["rows"]) for row in stats] == [(0, 4), (1, 4), (2, 3)]
    assert summary["output_tokens"] == sum(row["output_tokens"] for row in stats) == sum(map(len, expected))
    assert 0 < sum(row["seconds"] for row in stats) <= summary["generate_seconds"]
    assert (summary["rows"], summary["shards_computed"], summary["rows_by_status"]["empty_input"]) == (11, 3, 3)
    assert status(out).items() <= summary.items()


def test_sampled_text_depends_on_no_speed_setting_nor_on_extending_the_run(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=["The same text."] * 13)
    write(tmp_path / "in" / "b.parquet", text=["The same text."] * 17)
    sampling = {
        "sampling.temperature": 0.9,
        "sampling.seed": 5,
        "sampling.max_new_tokens": 40,
        "sampling.presence_penalty": -3,
    }
    plain = {"speculation.strategies": ["none"], "workers.count": 1, "workers.batch_size": 1, "workers.shard_rows": 30}
    drafted = {
        "output.path": tmp_path / "other",
        "speculation.budget": "off",
        "workers.count": 2,
        "workers.shard_rows": 4,
    }

    run(job_with(sampling | plain))
    run(job_with(sampling | drafted | {"input.limit": 10}))
    summary = run(job_with(sampling | drafted))

    expected = pq.read_table(tmp_path / "out")["output"].to_pylist()
    assert pq.read_table(tmp_path / "other")["output"].to_pylist() == expected
    assert len(set(expected)) == 30
    assert summary["accepted_by_strategy"]["suffix"] > 0 and (summary["shards"], summary["shards_computed"]) == (8, 5)


def test_dry_run_rerun_and_restart(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=sentences(6))
    out, small = tmp_path / "out", {"workers.shard_rows": 2, "workers.count": 1}
    assert run(job_with(small), dry_run=True)["shards_to_compute"] == 3 and not out.exists()
    run(job_with(small))
    assert run(job_with(small))["shards_computed"] == 0

    first = parts(out)[0].read_bytes()
    parts(out)[0].unlink()
    assert (status(out)["shards_done"], status(out)["complete"]) == (2, False)
    (out / "_redraft" / "stats.parquet").unlink()
    (out / "part-00000000.parquet").write_bytes(first[:-20])
    assert status(out)["shards_done"] == 2

    (out / "_notes.txt").write_text("mine")
    run(job_with({"prompt.user": "Other: {text}", "workers.shard_rows": 6, "output.keep_columns": []}), restart=True)
    assert len(parts(out)) == 1 and (out / "_notes.txt").exists()
    assert pq.read_table(out).num_rows == 6 and "text" not in pq.read_table(out).column_names


def test_a_model_that_is_refused_at_load_leaves_no_plan_behind(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=["x"])
    with pytest.raises(JobError, match="'bloom' model"):
        run(job_with({"model.name": save_model(tmp_path / "bloom", "bloom", hidden_size=16, n_layer=1, n_head=2)}))
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


def test_input_without_rows_gives_a_readable_output(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=pa.array([], pa.string()))
    assert run(job_with())["complete"]
    assert pq.read_table(tmp_path / "out", columns=["text", "output"]).num_rows == 0


def test_the_command_joins_a_running_cluster(tmp_path, llama):
    import ray

    write(tmp_path / "in" / "a.parquet", text=sentences(3))
    address, before = ray.get_runtime_context().gcs_address, len(ray._private.state.actors())
    options = {"input": tmp_path / "in", "output": tmp_path / "out", "model": llama, "prompt": "{text}"}
    command = [sys.executable, "-m", "pipeline", "run", "--set=workers.count=1", f"--address={address}"]
    subprocess.run([*command, *(f"--{name}={value}" for name, value in options.items())], check=True)
    assert status(tmp_path / "out")["complete"] and len(ray._private.state.actors()) == before + 1


def test_llamacpps_flags_a_trained_head_and_a_draft_model_on_a_url(tmp_path, job_with, llama):
    write(tmp_path / "in" / "a.parquet", text=sentences(12))
    job, lookup, head = tmp_path / "job.yaml", tmp_path / "dynamic.bin", tmp_path / "head"
    settings = {"sampling.max_new_tokens": 30, "workers.count": 1, "speculation.budget": "off"}
    job.write_text(job_with(settings).model_dump_json(exclude_unset=True))

    def command(*words):
        result = CliRunner().invoke(main, [*map(str, words), "--json"])
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout), result.stderr

    flags = ["-md", f"file://{llama}", "--draft-p-min=0", "--spec-draft-p-split=1", "--lookup-cache-dynamic", lookup]
    first, warnings = command("run", job, *flags, "--spec-ngram-size-m=5")
    assert first["accepted_by_strategy"] == {"draft": first["drafted_tokens"]} and first["drafted_tokens"]
    assert "ngram_size_m has no effect" in warnings

    trained, _ = command("train-draft", job, "--from", tmp_path / "out", "--to", head, "--epochs=2")
    assert command("train-draft", job, "--to", head, "--epochs=2")[0]["resumed_at_step"] == trained["steps"] > 0

    def accepted(*flags):
        result, _ = command("bench", job, "--rows=4", "--repeats=1", *flags)
        assert result["settings"][1]["equal_to_plain"] == result["rows"]
        return result["settings"][1]["accepted_by_strategy"]

    assert set(accepted("--spec-type=ngram-mod,draft-eagle3", "--model-draft", head)) == {"ngram-mod", "eagle3"}
    with_file, without = accepted("--spec-type=suffix", "-lcs", lookup), accepted("--spec-type=suffix")
    assert with_file["suffix"] > 2 * without["suffix"] + 20
    assert accepted("--spec-type=suffix", "-lcd", lookup, "--address=auto")["suffix"] > without["suffix"] + 20


def test_recompute_respects_a_retry_and_tells_a_wrong_text_from_a_near_tie(tmp_path, job_with, monkeypatch):
    write(tmp_path / "in" / "a.parquet", text=sentences(8))
    out = tmp_path / "out"
    run(job_with({"sampling.temperature": 0.5, "workers.count": 1, "input.limit": 4}))
    retry(out, {"sampling.max_new_tokens": 20, "sampling.seed": 3})
    run(job_with({"sampling.temperature": 0.5, "workers.count": 1}))
    assert [source["settings"] for source in pq.read_table(out)["output_source"].to_pylist()] == [1] * 4 + [0] * 4
    assert verify(out, recompute=100)["recomputed"] == {"rows": 8, "equal": 8, "near_tie": 0, "different": 0}

    def with_noise(size):
        def forward(runner, step):
            logits = exact(runner, step)
            return logits + size * torch.randn(logits.shape[1], generator=torch.Generator().manual_seed(0)).sign()

        monkeypatch.setattr(ModelRunner, "forward", forward)

    exact = ModelRunner.forward
    with_noise(0.1)
    with pytest.raises(RedraftError, match="comes out differently"):
        verify(out, recompute=100)
    monkeypatch.setitem(native._ROUNDING, torch.float32, 0.25)
    assert verify(out, recompute=100)["recomputed"]["near_tie"] > 0


def test_answers_fit_a_schema_file_whose_content_is_part_of_the_run(tmp_path, job_with):
    write(tmp_path / "in" / "a.parquet", text=sentences(6))
    schema = {"type": "object", "properties": {"party": {"enum": ["tenant", "landlord"]}}, "required": ["party"]}
    for name in "schema.json", "moved.json":
        (tmp_path / name).write_text(json.dumps(schema))

    def job(name):
        return job_with({"sampling": {"json_schema": tmp_path / name, "temperature": 1}, "workers.count": 1})

    summary = run(job("schema.json"))

    assert (summary["rows_by_status"], summary["rows_flagged"]) == ({"ok": 6}, 0)
    answers = pq.read_table(tmp_path / "out")["output"].to_pylist()
    assert set(answers) <= {'{"party": "tenant"}', '{"party": "landlord"}'}
    assert summary["accepted_by_strategy"]["shape"] > 0 and summary["savings"]["prefixes"]["worker_seconds"] > 0
    assert verify(tmp_path / "out", recompute=6)["ok"]
    assert run(job("moved.json"))["shards_computed"] == 0
    (tmp_path / "schema.json").write_text(json.dumps(schema | {"required": []}))
    with pytest.raises(JobError, match=r"sampling\.json_schema: was"):
        run(job("schema.json"))
