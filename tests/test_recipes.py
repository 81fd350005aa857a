"""Runs each recipe of docs/recipes.md as it is printed, with a tiny model in place of the one that it names."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from pipeline.cli.main import main
from pipeline.cluster.start import connect
from pipeline.documents.lines import in_form_of
from pipeline.driver.run import execute
from pipeline.requests import FinishReason
from testbed.stand_in import StandIn, load_stand_in

from .tiny import save_model

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
FIRST = "Proofread a folder of Markdown"
NOTES = {
    "rent.md": "# Rent\n\nThe tenant shall pay 950 dolars on the first day of each month.\n",
    "roof.md": "The landlord shall keep the rooof in repair.\n",
    "keys.md": "Return the keys when you leeve.\n",
    "2031/notice.md": "Notice must be in writting, 45 days ahead.\n",
    "2031/pets.md": "Pets are welcom.\n",
    "2031/renewal.md": "Either party may renew this agrement.\n",
}
TESTED = set()


def recipe(title):
    """Marks the test of a recipe. It gets `follow`, which carries out the recipe in the working folder."""
    TESTED.add(title)
    return pytest.mark.parametrize("follow", [title], indirect=True, ids=["recipe"])


def carry_out(title, model):
    """Saves the recipe's job files and runs its code. Returns each command's JSON, or each script's variables."""
    results = []
    text = re.sub(r"(HuggingFaceTB|ibm-granite)/[\w.-]+", lambda _: str(model), RECIPES[title])
    for language, block in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL):
        if language == "yaml":
            write_files(".", {block.splitlines()[0].removeprefix("# "): block})
        elif language == "python":
            variables = {}
            exec(block, variables)
            results.append(variables)
        else:
            assert language == "sh"
            results += [run_command(line) for line in block.splitlines()]
    return results


def run_command(line):
    program, *words = shlex.split(line)
    if program == "git":
        return subprocess.run(line, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert program == "redraft"
    if words[0] in ("run", "retry", "preview"):
        # Each worker takes seconds to start, and a few rows would otherwise fit one shard.
        words += ["--set=workers.count=1", "--set=workers.shard_rows=2"]
    if words[0] == "preview":
        words.append("--seconds=0.1")
    result = CliRunner().invoke(main, [*words, "--json"])
    assert result.exit_code == 0, (line, result.stderr)
    return json.loads(result.stdout)


def write_files(folder, texts):
    for name, text in texts.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def read_files(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes().decode(errors="replace") for path in files}


def rows_by_file(output):
    return {row["output_source"]["file"]: row for row in pq.read_table(output).to_pylist()}


def rewrites(output):
    return {name: row["output"] for name, row in rows_by_file(output).items()}


def as_files(output):
    return {name: in_form_of(row["text"], row["output"]) for name, row in rows_by_file(output).items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights are random. With these end-of-text tokens, half of the notes end and half reach their limit."""
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096, eos_token_id=[1, 9, 10])


@pytest.fixture(scope="module")
def cluster():
    with connect(None):
        yield


@pytest.fixture(scope="module")
def first_recipe(tmp_path_factory, model, cluster):
    """The folder that the first recipe leaves behind."""
    folder = tmp_path_factory.mktemp("first")
    with chdir(folder):
        write_files("notes", NOTES)
        carry_out(FIRST, model)
    return folder


@pytest.fixture
def follow(request, first_recipe, model, tmp_path, monkeypatch):
    """Every recipe starts in its own copy of what the first one left."""
    shutil.copytree(first_recipe, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "jobs" / "data", tmp_path / "jobs" / "data")
    monkeypatch.chdir(tmp_path)
    return lambda: carry_out(request.param, model)


def test_every_recipe_has_a_test():
    assert RECIPES.keys() == {FIRST, *TESTED}


def test_the_jobs_that_recipes_show_are_those_in_the_repository():
    shown = dict(re.findall(r"```yaml\n# (jobs/.*?)\n(.*?)```", PAGE, re.DOTALL))
    assert len(shown) == 4 and shown == {name: (ROOT / name).read_text().partition("\n")[2] for name in shown}


def test_a_folder_comes_back_under_the_same_names(first_recipe):
    exported = read_files(first_recipe / "notes-proofread")
    assert exported.keys() == NOTES.keys()
    assert exported == as_files(first_recipe / "out/notes")
    assert read_files(first_recipe / "notes") == NOTES


@recipe("Preview the cost first")
def test_a_preview_shows_the_rewrites_and_a_cost_and_writes_nothing(follow):
    expected = rewrites("out/notes")
    shutil.rmtree("out")
    before = read_files(".")

    [preview] = follow()

    assert len(preview["rows"]) == 2
    assert all(row["output"] == expected[row["file"]] for row in preview["rows"])
    estimate = preview["estimate"]
    assert estimate["rows"] == len(NOTES) and estimate["output_tokens"] > 0 and estimate["hours"] > 0
    assert estimate["cost"] == pytest.approx(0.10 * estimate["worker_hours"])
    assert read_files(".") == before


@recipe("Rewrite one column of a CSV file")
def test_a_table_keeps_its_rows_and_gains_the_rewrite(follow):
    Path("products.csv").write_text('sku,name,description\n007,Lamp,"Bright, and small."\n002,Desk,Made of oak.\n')

    follow()

    with open("products-plain.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["sku"], row["name"], row["description"]) for row in rows] == [
        ("007", "Lamp", "Bright, and small."),
        ("002", "Desk", "Made of oak."),
    ]
    stored = pq.read_table("out/products").to_pylist()
    for row, original in zip(rows, stored, strict=True):
        assert original["plain"] and row["plain"] in (original["plain"], "'" + original["plain"])  # or like a formula
        assert row["plain_status"] == original["plain_status"]


@recipe("Turn a product sheet into fields")
def test_a_sheet_gains_a_column_for_each_field(follow):
    run, _ = follow()

    with open("product-fields.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["sku"] for row in rows] == ["007", "012", "031", "045"] and run["rows_by_status"]["ok"] > 1
    for row, stored in zip(rows, pq.read_table("out/product-fields").to_pylist(), strict=True):
        assert list(row) == ["sku", "name", "headline", "room", "keywords"]
        if stored["output_status"] == "ok":
            answer = json.loads(stored["output"])
            assert (row["room"], json.loads(row["keywords"])) == (answer["room"], answer["keywords"])


@recipe("Turn a corpus into a data set")
def test_a_data_set_has_the_sound_rewrites_of_each_variant(follow, monkeypatch):
    # A random model writes halves of characters, for which every row would be flagged.
    title = "Turn a corpus into a data set"
    monkeypatch.setitem(RECIPES, title, RECIPES[title].replace("  numbers:", "  characters: false\n  numbers:"))
    preview, run, _ = follow()

    stored = pq.read_table("out/data-set").to_pylist()
    sound = [row for row in stored if row["output_status"] == "ok" and not row["output_flags"]]
    exported = [row for part in sorted(Path("data-set").rglob("*.parquet")) for row in pq.read_table(part).to_pylist()]
    assert exported == [{name: row[name] for name in ("id", "output_prompt", "output")} for row in sound]
    assert 0 < len(sound) < len(stored) == 12 and "Explain the text above" in Path("data-set/README.md").read_text()
    assert len(preview["rows"]) == 4 and {row["output"] for row in preview["rows"]} <= {row["output"] for row in stored}
    assert run["prefill_tokens"] < run["prompt_tokens"] / 2


@recipe("Simplify, and then proofread")
def test_two_steps_end_under_the_first_names(follow, monkeypatch):
    class Careless(StandIn):
        def answer(self, request):
            instruction, _, text = request.messages[-1]["content"].partition("\n\n")
            text = text.replace("ofice", "office") if "spelling" in instruction else text.replace("office", "new ofice")
            return replace(super().answer(request), text=text, finish_reason=FinishReason.END_TOKEN)

    monkeypatch.setattr("pipeline.driver.run.execute", partial(execute, load=partial(load_stand_in, backend=Careless)))

    first, *_ = follow()

    sources = read_files("jobs/data/letters")
    assert read_files("letters-plain") == {name: text.replace("office", "new office") for name, text in sources.items()}
    assert first["reused_tokens"] > 0 and all("ofice" in text for text in rewrites("out/simplified").values())


@recipe("Rewrite long documents")
def test_a_document_longer_than_the_context_is_rewritten_around_its_code(follow):
    front_matter, code = "---\ntitle: Handbook\n---\n", "```python\nprint(area(2, 3))\n```\n"
    prose = "".join(f"Rule {number}: notice must be in writting, and signed.\n\n" for number in range(120))
    write_files("handbook", {"rules.md": f"{front_matter}\n{prose}{code}\n{prose}"})

    follow()

    [row] = rows_by_file("out/handbook").values()
    assert row["output_status"] == "ok" and row["output_stats"]["prompt_tokens"] > 4096
    assert read_files("handbook-proofread") == as_files("out/handbook")
    assert row["output"].startswith(front_matter) and code in row["output"] and "writting" not in row["output"]


@recipe("Resume a run that stopped")
def test_a_stopped_run_computes_only_what_is_missing(follow):
    # What a kill before the last part leaves. Real kills are tested in batch/test_command.py.
    expected = rewrites("out/notes")
    *finished, last = sorted(Path("out/notes").glob("*.parquet"))
    for path in last, Path("out/notes/_SUCCESS"), Path("out/notes/_redraft/stats.parquet"):
        path.unlink()

    status, run, verified = follow()

    assert not status["complete"] and status["shards_done"] == len(finished) > 0
    assert run["complete"] and run["shards_computed"] == 1
    assert verified["rows"] == len(NOTES) and rewrites("out/notes") == expected


@recipe("Retry failed or flagged rows")
def test_a_retry_redoes_only_the_chosen_rows(follow):
    before = rows_by_file("out/notes")
    cut = {name for name, row in before.items() if row["output_status"] == "truncated"}
    flagged = {name for name, row in before.items() if "number_lost" in row["output_flags"]}
    untouched = before.keys() - cut - flagged
    assert cut - flagged and flagged and untouched

    longer, stricter = follow()

    after = rows_by_file("out/notes")
    assert (longer["rows_retried"], stricter["rows_retried"]) == (len(cut), len(flagged))
    for name in cut - flagged:
        assert after[name]["output_status"] == "ok"
        assert after[name]["output_stats"]["output_tokens"] > before[name]["output_stats"]["output_tokens"]
    for name in flagged:
        assert after[name]["output_source"]["settings"] == stricter["settings"]
        assert after[name]["output"] != before[name]["output"]
    assert all(after[name] == before[name] for name in untouched)


@recipe("Add new files the next night")
def test_only_new_and_edited_files_are_rewritten(follow):
    before = rows_by_file("out/notes")
    changes = {"garden.md": "The tenant shall water the gardn.\n", "roof.md": "The roof is new.\n"}
    write_files("notes", changes)
    refused = CliRunner().invoke(main, ["run", "proofread.yaml"])
    assert refused.exit_code == 2 and "roof.md" in refused.stderr

    follow()

    after = rows_by_file("out/notes")
    assert {name: row["text"] for name, row in after.items()} == NOTES | changes
    assert {name for name in after if after[name] != before.get(name)} == changes.keys()  # timings included
    assert read_files("notes-proofread") == as_files("out/notes")


@recipe("Proofread a repository every night")
def test_a_branch_offers_the_corrections_and_merging_it_costs_nothing(follow, monkeypatch):
    class Proofreader(StandIn):  # random weights correct nothing
        def answer(self, request):
            text = request.messages[-1]["content"].partition("\n\n")[2].replace("writting", "writing")
            return replace(super().answer(request), text=text, finish_reason=FinishReason.END_TOKEN)

    def commit(texts):
        write_files("origin", texts)
        run_command("git -C origin add . && git -C origin commit --message Write")

    monkeypatch.setattr(
        "pipeline.driver.run.execute", partial(execute, load=partial(load_stand_in, backend=Proofreader))
    )
    Path("gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.path.abspath("gitconfig"))
    typo = "Notice must be in writting.\n"
    others = dict.fromkeys(["CHANGELOG.md", "requirements.txt", "vendor/a.md", "data.csv"], typo)
    run_command("git init --initial-branch main origin")
    commit({"docs/notice.md": typo, "README.md": "Pets are welcome.\n", **others})
    run_command("git clone origin repo")

    def night():
        _, _, run, exported, _, _ = follow()
        return run["shards_computed"], exported["rows"], run_command("git -C origin diff --name-only main proofreading")

    assert night() == (1, 1, "docs/notice.md\n")
    assert night() == (0, 1, "docs/notice.md\n")
    run_command("git -C origin merge proofreading")
    assert Path("origin/docs/notice.md").read_text() == "Notice must be in writing.\n"
    assert night() == (0, 0, "")


@recipe("Keep a cache for a domain")
def test_the_second_run_gains_from_the_first(follow):
    write_files("letters/may", NOTES)
    write_files("letters/june", NOTES | {"new.md": "The garden is yours.\n"})

    may, june, evaluation = follow()

    assert (may["cache_version"], may["cache_version_published"]) == (None, 1)
    assert (june["cache_version"], june["cache_version_published"]) == (1, 2)
    *_, without, with_cache = evaluation["results"]
    assert with_cache["levels"][-1] == "static" and with_cache["tokens_per_step"] > without["tokens_per_step"]
    assert rewrites("out/may").items() < rewrites("out/june").items()
    assert june["reused_rows"] == evaluation["reuse"]["reused_rows"] == len(NOTES)


@recipe("Run a job from Python")
def test_a_script_runs_a_job_and_reads_its_rows(follow, capsys):
    [variables] = follow()

    assert variables["summary"]["complete"] and variables["summary"]["rows"] == len(NOTES)
    printed = capsys.readouterr().out
    assert all(name in printed for name in NOTES)
