"""The built-in workloads have the sizes that the manual states, and their right answers are right."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rapidfuzz.distance import OSA

from testbed.workloads import NAMES, built_in, from_folder


def test_another_process_builds_the_same_rows():
    program = "import json, testbed.workloads as w; print(json.dumps([w.built_in(name).rows for name in w.NAMES]))"
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[1], env=environment)
    assert json.loads(printed) == [built_in(name).rows for name in NAMES]


@pytest.mark.parametrize(
    ("name", "rows", "shortest", "longest"),
    [
        ("proofread", [64], 290, 1010),
        ("rename", [59], 250, 1100),
        ("quote", [30], 900, 1510),
        ("plain", [62], 300, 1100),
        ("explain", [44], 500, 1100),
        ("long", [8], 3950, 4900),
        ("history", range(150, 300), 300, 1100),
        ("revised", [62], 290, 1150),
    ],
)
def test_sizes(name, rows, shortest, longest):
    workload = built_in(name)
    assert len(workload.rows) in rows
    assert len({row["text"] for row in workload.rows}) == len(workload.rows)
    for row in workload.rows:
        assert shortest <= len(row["text"]) <= longest
        assert row["text"] in workload.prompt.format(**row)


@pytest.mark.parametrize(("name", "rows_with_typos"), [("proofread", 51), ("long", 8)])
def test_the_clean_text_is_the_references_and_a_typo_is_one_edit_away(name, rows_with_typos):
    rows = built_in(name).rows
    assert sum(row["text"] != row["clean"] for row in rows) == rows_with_typos
    for row in rows:
        source = " ".join(topics[topic] for topic in row["source_doc"].split("; "))
        known = set(re.findall(r"\w+", source))
        assert set(re.findall(r"\w+", row["clean"])) <= known
        for typed, clean in zip(row["text"].split(), row["clean"].split(), strict=True):
            assert OSA.distance(typed, clean) <= 1


def test_a_renamed_function_differs_only_in_its_name():
    for row in built_in("rename").rows:
        [function], [renamed] = ast.parse(row["text"]).body, ast.parse(row["expected"]).body
        assert (function.name, renamed.name) == (row["old_name"], row["new_name"])
        renamed.name = function.name
        assert ast.dump(renamed) == ast.dump(function)


def test_a_quotation_is_the_one_sentence_with_its_opening():
    for row in built_in("quote").rows:
        before, after = row["text"].split(row["opening"])
        assert not before or before.rstrip().endswith(".")
        assert (row["opening"] + after).startswith(row["expected"])
        assert row["expected"].endswith(".")


def test_only_revised_shares_topics_with_history():
    def topics_of(name):
        return {topic for row in built_in(name).rows for topic in row["source_doc"].split("; ")}

    assert [name for name in NAMES if topics_of(name) & topics_of("history")] == ["history", "revised"]
    history = {row["text"] for row in built_in("history").rows}
    assert not history & {row["text"] for name in NAMES if name != "history" for row in built_in(name).rows}


def test_a_folder_of_ones_own_or_its_parent(tmp_path):
    folder = tmp_path / "workloads"
    folder.mkdir()
    (folder / "prompts.json").write_text(json.dumps({"plain": {"prompt": "Say: {text}", "max_new_tokens": 7}}))
    for name in "history", "other":
        pq.write_table(pa.table({"id": [1], "text": ["a"]}), folder / f"{name}.parquet")

    workload = from_folder(folder, "history")
    assert (workload.prompt, workload.max_new_tokens, workload.fields) == ("Say: {text}", 7, ["text", "id"])
    assert from_folder(tmp_path, "history") == workload
    with pytest.raises(LookupError, match=r"no plain\.parquet"):
        from_folder(folder, "plain")
    with pytest.raises(LookupError, match="no entry for 'other'"):
        from_folder(folder, "other")
