"""Datasets on the Hugging Face Hub, through the real client and a stand-in for its server."""

import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import JobError
from pipeline.driver.plan import plan_run
from pipeline.driver.run import execute
from testbed.hub import TOKEN, Dataset, hub_server
from testbed.stand_in import load_stand_in, model_folder

from .steps import put, read, start


def parquet(*texts):
    pq.write_table(pa.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


CARD = {"README.md": b"---\nlicense: mit\n---\n# Notes", ".gitattributes": b"*.parquet filter=lfs"}
NOTES = CARD | {
    "data/test-0.parquet": parquet("test"),
    "data/train-0.parquet": parquet("a", "b"),
    "data/train-1.parquet": parquet("c"),
}


@pytest.fixture(scope="module")
def hub():
    with hub_server() as hub:
        older = {"data/train-0.parquet": parquet("old")}
        hub.datasets |= {
            "org/notes": Dataset({"main": NOTES, "v1": older, "refs/convert/parquet": older, "next/try": older}),
            "org/corpus": Dataset({"main": CARD | {"en/0.json.gz": gzip.compress(b'{"text": "a"}\n{"text": "b"}')}}),
            "org/sheet": Dataset({"main": CARD | {"my rows.csv": b"id,text\n007,a\n"}}),
            "org/script": Dataset({"main": CARD | {"load.py": b"pass", "data.zip": b"PK"}}),
            "org/private": Dataset({"main": NOTES}, is_private=True),
            "org/gated": Dataset({"main": NOTES}, is_gated=True),
            "org/gated-csv": Dataset({"main": CARD | {"a.csv": b"text\na\n"}}, is_gated=True),
        }
        yield hub


@pytest.fixture
def texts_at(hub, job_with):
    def texts(path, overrides=None):
        job = job_with({"input.paths": f"hf://datasets/{path}", **(overrides or {})})
        return read(start(job)).kept["text"].to_pylist()

    return texts


@pytest.mark.parametrize(
    ("path", "texts"),
    [
        ("org/notes", ["test", "a", "b", "c"]),
        ("org/notes/data/", ["test", "a", "b", "c"]),
        ("org/notes/data/train-*.parquet", ["a", "b", "c"]),
        ("org/notes/**/test-*", ["test"]),
        ("org/notes/data/train-1.parquet", ["c"]),
        ("org/notes@v1", ["old"]),
        ("org/notes@v1/data/*.parquet", ["old"]),
        ("org/notes@refs/convert/parquet/data", ["old"]),
        ("org/notes@next%2Ftry/**/*.parquet", ["old"]),
        ("org/corpus", ["a", "b"]),
        ("org/sheet", ["a"]),
    ],
)
def test_a_dataset_is_read_without_its_card(texts_at, caplog, path, texts):
    assert texts_at(path) == texts
    assert not caplog.messages


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("org/ntoes", "OWNER/NAME. Check its spelling"),
        ("notes", "namespace/name"),
        ("org/private/data/*.parquet", "if it is private, log in"),
        ("org/notes@v9/data", "no such branch, tag or commit"),
        ("org/notes/train", "At its top, the dataset has README.md, data"),
        ("org/notes/train/*.parquet", "matches no file"),
        ("org/gated", "is gated. Accept its terms"),
        ("org/gated-csv", "is gated. Accept its terms"),
        ("org/script", "no parquet.*It has README.md, data.zip, load.py"),
    ],
)
def test_what_cannot_be_read_is_explained(texts_at, path, message):
    with pytest.raises(JobError, match=message):
        texts_at(path)


def test_a_datasets_web_page_gets_its_address(job_with):
    with pytest.raises(JobError, match=r"write hf://datasets/org/notes\."):
        start(job_with({"input.paths": "https://huggingface.co/datasets/org/notes/tree/main"}))


@pytest.mark.parametrize("name", ["private", "gated"])
def test_a_token_opens_a_dataset_and_is_not_stored(texts_at, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert texts_at(f"org/{name}/data/train-*") == ["a", "b", "c"]
    assert TOKEN not in (tmp_path / "out" / "_redraft" / "manifest.json").read_text()


def test_a_resumed_run_sees_a_new_commit(hub, texts_at):
    revisions = {"main": {"0.parquet": parquet("a")}}
    hub.datasets["org/growing"] = Dataset(revisions)
    assert texts_at("org/growing") == ["a"]
    revisions["main"] = {"0.parquet": parquet("a"), "1.parquet": parquet("b")}
    assert texts_at("org/growing") == ["a", "b"]
    revisions["main"] = {"0.parquet": parquet("z"), "1.parquet": parquet("b")}
    with pytest.raises(JobError, match=r"0\.parquet has changed"):
        texts_at("org/growing")


def test_workers_read_a_private_dataset_with_the_token_of_a_login(hub, tmp_path, job_with, monkeypatch):
    """Ray starts with a scratch home, but `hf auth login` keeps its token in the user's own."""
    put(tmp_path, {"home/.cache/huggingface/token": TOKEN})
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in "HF_TOKEN", "HF_HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "home/.cache/huggingface/token"))
    paths = ["hf://datasets/org/corpus/en/0.json.gz", "hf://datasets/org/private/data/train-*"]
    settings = {"input.paths": paths, "model.name": model_folder(tmp_path), "speculation.strategies": "none"}
    job = job_with(settings | {"workers": {"count": 1, "shard_rows": 2}})

    assert execute(plan_run(job), load=load_stand_in)["complete"]

    assert pq.read_table(tmp_path / "out")["output"].to_pylist() == [f"FIX: {text}" for text in "ABABC"]
