"""The dataset card, for people and for the `datasets` library."""

from datetime import datetime

import pytest
import yaml
from markdown_it import MarkdownIt

from pipeline import JobError, export

from ..tables import write
from .runs import contents, finish, printed_by_export

MARKUP = "```\n# Mine\n<script>alert(1)</script>\n---\n![a](b)\x1b"
TEXTS = ["NA", "chatty", "", "two\nlines, é", "null"]


@pytest.fixture
def run_with(tmp_path, job_with):
    columns = {"sku": ["007"] * 5, "text": TEXTS, "at": [datetime(2024, 1, 31)] * 5, "n": [None, 1, 2, 3, 4]}
    grid = [[[1.5]], [], None, [[]], [None]]
    write(tmp_path / "in" / "a.parquet", **columns, **{MARKUP: range(5)}, grid=grid)
    return lambda overrides=None: finish(job_with({"workers.shard_rows": 2} | (overrides or {})))


def blocks_of(card):
    """The card's headings and fenced blocks as a Markdown reader finds them, and whatever else is markup."""
    tokens = MarkdownIt().parse(card.split("\n---\n", 1)[1])
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    inline = {child.type for token in tokens for child in token.children or ()}
    html = [token.content for token in tokens if token.type == "html_block"]
    return headings, [token.content for token in tokens if token.type == "fence"], inline, html


def test_the_card_has_the_model_prompts_settings_and_counts_as_text(run_with, tmp_path, llama):
    prompt = {"system": MARKUP, "user": "Fix: {text}", "examples": [{"user": "teh", "assistant": "the"}]}
    run = run_with({"prompt": prompt, "sampling.temperature": 0.7})
    assert "Wrote the card" in printed_by_export(run, "--to", tmp_path / "set", "--card", "--unflagged")
    card = (tmp_path / "set" / "README.md").read_text()
    headings, (counts, columns, model, *prompts, settings), inline, html = blocks_of(card)

    assert headings == ["Rewritten text", "Rows", "Columns", "How it was made", "Model", "Prompts", "Settings"]
    assert inline == {"text"} and html == ["<!-- Written by redraft export. -->\n"] and "\x1b" not in card
    assert yaml.safe_load(counts) == {"rows": 4, "by status": {"ok": 3, "empty_input": 1}, "flagged": 0, "left out": 1}
    assert columns.startswith("sku: string\n") and yaml.safe_load(model)["model.name"] == llama.name
    assert prompts == [MARKUP.replace("\x1b", "␛") + "\n", "teh\n", "the\n", "Fix: {text}\n"]
    assert yaml.safe_load(settings).items() >= {"sampling.temperature": 0.7, "sampling.max_new_tokens": 12}.items()
    assert str(tmp_path.parent) not in card


def test_the_card_shows_no_path_address_or_key(run_with, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE_KEY", "private-token")
    (tmp_path / "private.txt").write_text("Mend: {text}")
    (tmp_path / "private.json").write_text('{"type": "object"}')
    backend = {"url": "http://127.0.0.1:9/private/v1", "model": "/srv/private/tuned", "api_key_env": "PRIVATE_KEY"}
    files = {"prompt.user_file": tmp_path / "private.txt", "sampling.json_schema": str(tmp_path / "private.json")}
    run = run_with({"backend": {"name": "endpoint", **backend}, "prompt.user": None, **files})
    export(run, tmp_path / "set", card=True)
    card = (tmp_path / "set" / "README.md").read_text()
    assert all(shown in card for shown in ("backend.model: tuned", "Mend: {text}", "type: object"))
    assert not any(secret in card.lower() for secret in ("private", "127.0.0.1", str(tmp_path.parent)))


def test_only_an_exports_own_card_is_replaced(run_with, tmp_path, caplog):
    run, folder = run_with(), tmp_path / "set"
    export(run, folder, card=True)
    with pytest.raises(JobError, match=r"README\.md exists.*--overwrite"):
        export(run, folder / "a.jsonl", card=True)
    export(run, folder, format="parquet", unflagged=True, overwrite=True)
    assert "describes an earlier export" in caplog.text
    export(run, folder, card=True, unflagged=True, overwrite=True)
    assert "\nrows: 4\n" in (folder / "README.md").read_text()

    (folder / "README.md").write_text("precious")
    before = contents(folder)
    for target in folder, folder / "a.jsonl":
        with pytest.raises(JobError, match="is no card of an export"):
            export(run, target, card=True, overwrite=True)
    assert contents(folder) == before


@pytest.mark.parametrize(("name", "format"), [("", None), ("a[1].jsonl", None), ("a.jsonl.gz", None), ("", "csv")])
def test_datasets_opens_the_folder_by_its_card(run_with, tmp_path, monkeypatch, name, format):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "set"
    export(run_with(), folder / name, format=format, card=True)
    write(folder / "train.parquet", other=[1])  # without the card, this would be taken for the data
    [(split, rows)] = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache")).items()
    assert split == "train" and list(rows["sku"]) == ["007"] * 5
    assert list(rows["n"]) == [None, *("1234" if format == "csv" else range(1, 5))]
    assert datetime.fromisoformat(str(rows[0]["at"])) == datetime(2024, 1, 31)
    assert list(rows["output"]) == [text.upper() or None for text in TEXTS]
    assert rows[1]["output_flags"] == ('["preamble"]' if format == "csv" else ["preamble"])
