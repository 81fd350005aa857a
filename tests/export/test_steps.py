"""A job that reads another's output is exported as a rewrite of the first one's sources."""

import shutil
from functools import partial

import pytest

from pipeline import JobError, export, write_report
from testbed.stand_in import StandIn, load_stand_in

from ..input.steps import put
from ..tables import write
from .runs import contents, json_lines, printed_by_export, work
from .test_variants import SEVERAL

DOCUMENTS = {"a.md": "one\r\n", "blank.md": "", "cut.md": "far too long for it", "deep/b.md": "two", "no.md": "7"}
REWRITES = {"a.md": b"ONE 1 2\r\n", "deep/b.md": b"TWO 1 2", "no.md": b"7 1 2"}


class Trimming(StandIn):
    """It notes what it is asked, and drops the line breaks."""

    def __init__(self, asked, job):
        super().__init__(job)
        self.asked = asked

    def answer(self, request):
        message = request.messages[-1]
        message["content"] = " ".join(message["content"].split())
        self.asked.append(message["content"])
        return super().answer(request)


@pytest.fixture
def asked():
    return []


@pytest.fixture
def step(tmp_path, job_with, asked):
    """Runs step 1, 2 or 3, each of which adds its number to the text."""

    def run(number, overrides=None):
        asked.clear()
        values = {
            "input.paths": [tmp_path / (f"step{number - 1}" if number > 1 else "in")],
            "output.path": tmp_path / f"step{number}",
            "prompt.user": f"{{text}} {number}",
            "workers.shard_rows": number + 1,  # so that the steps' shards have different borders
            "checks": False,
        }
        return work(job_with(values | (overrides or {})), partial(load_stand_in, backend=partial(Trimming, asked)))

    return run


@pytest.fixture
def second(tmp_path, step):
    put(tmp_path / "in", DOCUMENTS)
    step(1)
    return step(2)


def test_files_have_the_first_names_and_a_row_that_failed_there_is_named(second, tmp_path, asked):
    assert sorted(asked) == ["7 1 2", "ONE 1 2", "TWO 1 2"]
    printed = printed_by_export(second, "--to", tmp_path / "new")
    assert contents(tmp_path / "new") == REWRITES
    assert printed.splitlines()[1:] == [
        "Left out 2 rows with no rewrite or another status.",
        "  blank.md: empty_input",
        "  cut.md: truncated",
        "1 row has no rewrite because an earlier step failed there.",
    ]


def test_a_table_and_its_card_know_every_step(second, tmp_path, step):
    result = export(step(3), tmp_path / "set" / "a.jsonl", card=True)
    rows = {row["output_source"]["file"]: row for row in json_lines(tmp_path / "set" / "a.jsonl")}
    assert list(rows) == list(DOCUMENTS) and (result["rows"], result["rows_failed_earlier"]) == (5, 1)
    assert [rows["deep/b.md"][name] for name in ("step1_text", "text", "output")] == ["two", "TWO 1 2", "TWO 1 2 3"]
    assert rows["cut.md"]["output"] is None and "left it truncated" in rows["cut.md"]["output_error"]
    card = (tmp_path / "set" / "README.md").read_text()
    places = [card.index(text) for number in (1, 2, 3) for text in (f"## Step {number}", f"{{text}} {number}")]
    assert places == sorted(places) and str(tmp_path) not in card


def test_the_report_names_the_first_sources(second, tmp_path):
    write_report(second, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert '"place">deep/b.md<' in page and "left it truncated" in page and '"place">part-' not in page


def test_the_last_text_goes_over_the_first_source_unless_that_was_edited(second, tmp_path):
    put(tmp_path / "in", {"no.md": "edited"})
    result = export(second, in_place=True)
    sources = {name: text.encode() for name, text in DOCUMENTS.items()}
    assert contents(tmp_path / "in") == sources | REWRITES | {"no.md": b"edited"}
    assert [(row["file"], row["status"]) for row in result["first_left_out"]] == [("cut.md", "truncated")]
    assert export(second, in_place=True)["rows_applied"] == 2
    assert export(second, tmp_path / "new")["edited_sources"] == ["no.md"]
    with pytest.raises(JobError, match="part of the run's input"):
        export(second, tmp_path / "in", overwrite=True)


def test_a_flag_of_the_first_step_counts(tmp_path, step):
    write(tmp_path / "in" / "a.parquet", text=["one", "two"])
    step(1, {"output.extract": "ONE"})
    second = step(2)
    assert export(second, tmp_path / "all.jsonl")["rows_by_flag"] == {"not_extracted": 1}
    export(second, tmp_path / "new", unflagged=True)
    assert contents(tmp_path / "new") == {"a.parquet/00000000.txt": b"ONE 2"}


def test_the_first_steps_variants_stay_apart(tmp_path, step):
    put(tmp_path / "in", {"a.md": "one"})
    step(1, SEVERAL)
    second = step(2)
    export(second, tmp_path / "new", sample=1)
    assert contents(tmp_path / "new") == {"faq/a.md": b"ONE? 2", "loud one/a.md": b"ONE!!! 2"}


def test_a_project_with_both_steps_may_move(second, tmp_path, tmp_path_factory):
    moved = tmp_path_factory.mktemp("moved")
    for name in "in", "step1", "step2":
        shutil.move(tmp_path / name, moved)
    export(moved / "step2", tmp_path / "new")
    assert contents(tmp_path / "new") == REWRITES


def test_without_the_first_step_there_is_only_a_table(second, tmp_path, caplog):
    shutil.rmtree(tmp_path / "step1")
    with pytest.raises(JobError, match=r"earlier step in .*step1 is gone"):
        export(second, tmp_path / "new")
    assert export(second, tmp_path / "a.jsonl")["rows"] == 5 and "neither the first sources" in caplog.text


def test_rows_are_never_traced_through_a_step_that_was_made_anew(second, tmp_path, step):
    shutil.rmtree(tmp_path / "step1")
    put(tmp_path / "in", {"0.md": "now the first"})
    step(1)
    with pytest.raises(JobError, match=r"has changed since this run read it.*on_changed=redo"):
        export(second, in_place=True)
