"""The fields of JSON answers as columns."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import export

from ..tables import write
from .runs import finish, json_lines, printed_by_export

SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "room": {"enum": ["kitchen", "garden"]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "size": {"anyOf": [{"$ref": "#/$defs/Size"}, {"type": "null"}]},
    },
    "$defs": {"Size": {"type": "object", "properties": {"cm": {"type": "number"}}}},
}


@pytest.fixture
def answered(tmp_path, job_with):
    """Gives a run with these answers, one in each shard."""

    def run(answers, overrides, **columns):
        texts = [own if isinstance(own, str) else json.dumps(own) for own in answers]
        write(tmp_path / "in" / "a.parquet", text=texts, **columns)
        return finish(job_with({"workers.shard_rows": 1} | overrides), str)

    return run


def test_the_schema_gives_columns_and_types_that_no_answer_shows(answered, tmp_path):
    run = answered([{"title": "Pan", "tags": []}, '{"title": "Cut o', ""], {"sampling.json_schema": SCHEMA})
    printed = printed_by_export(run, "--to", tmp_path / "a.parquet", "--columns", "title,room,tags,size")
    table = pq.read_table(tmp_path / "a.parquet")
    assert table.schema.types == [pa.string(), pa.string(), pa.list_(pa.string()), pa.struct({"cm": pa.float64()})]
    assert [list(row.values()) for row in table.to_pylist()] == [["Pan", None, [], None], [None] * 4, [None] * 4]
    assert printed.splitlines()[1:] == [
        "The answers' fields are columns: title, room, tags, size.",
        "They are empty in 2 rows without an answer in JSON.",
    ]


def test_a_field_takes_no_other_columns_place_and_is_no_formula(answered, tmp_path):
    answer = {"title": "=1+1", "tags": ["a", "é"], "size": {"cm": 2}}
    run = answered([answer], {"sampling.json_schema": SCHEMA}, Title=["mine"])
    assert "title as output_title" in printed_by_export(run, "--to", tmp_path / "a.csv")
    [row] = csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    expected = {"Title": "mine", "output_title": "'=1+1", "tags": '["a", "é"]', "size.cm": "2.0"}
    assert row.items() >= expected.items()
    assert json.loads(row["output"]) == answer


def test_a_field_is_chosen_by_its_spelling_and_a_namesake_gets_a_warning(answered, tmp_path, caplog):
    run = answered([{"title": "new", "room": "garden"}], {"sampling.json_schema": SCHEMA}, Title=["old"], room=["1"])
    export(run, tmp_path / "a.jsonl", columns="Title,title,room")
    assert json_lines(tmp_path / "a.jsonl") == [{"Title": "old", "output_title": "new", "room": "1"}]
    assert caplog.messages == ["'room' is a column of the run. The answers' field of that name is 'output_room'."]
    columns = export(run, tmp_path / "b.jsonl")["columns"]
    assert columns[3:8] == ["output_title", "output_room", "tags", "size", "output"]


def test_without_a_schema_the_types_hold_every_answer(answered, tmp_path):
    answers = [
        {"n": 1, "mixed": 1, "hollow": {}},
        '```json\n{"n": 2.5, "mixed": ["x"], "late": "\\ud83d"}\n```',
        '{"n": NaN}',
        [1],
    ]
    run = answered(answers, {"checks.parses": "json"})
    for name in "a.parquet", "a.jsonl":
        result = export(run, tmp_path / name)
    assert (list(result["answer_columns"]), result["rows_without_fields"]) == (["n", "mixed", "hollow", "late"], 2)
    for rows in pq.read_table(tmp_path / "a.parquet").to_pylist(), json_lines(tmp_path / "a.jsonl"):
        values = [(row["n"], row["mixed"], row["late"]) for row in rows]
        assert values == [(1, "1", None), (2.5, '["x"]', "\ufffd"), (None, None, None), (None, None, None)]


def test_keys_without_end_get_only_so_many_columns(answered, tmp_path, caplog):
    run = answered([{f"key{at}": at for at in range(300)}], {"checks.parses": "json"})
    assert len(export(run, tmp_path / "a.jsonl")["answer_columns"]) == 256 and "over 256" in caplog.text


def test_a_job_that_asked_for_no_json_gets_no_columns(answered, tmp_path):
    assert "title" not in export(answered([{"title": "Pan"}], {}), tmp_path / "a.jsonl")["columns"]
