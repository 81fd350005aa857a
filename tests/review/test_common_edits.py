from collections import Counter

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from pipeline.commands.report import edits
from pipeline.commands.report.edits import CommonEdit, EditTally, Place, commonest_edits, count_edits
from pipeline.commands.report.report import write_report

MINIMAL = {"editing.minimal": True}
EDITS = pa.list_(pa.struct([("old", pa.string()), ("new", pa.string())]))
words = st.integers(0, 2) | st.integers(0, 500)


@given(st.lists(st.lists(st.none() | st.lists(words, max_size=6), max_size=4), min_size=10, max_size=40))
def test_in_little_memory_no_common_edit_is_lost_and_no_count_is_too_high(monkeypatch, parts):
    monkeypatch.setattr(edits, "_REMEMBERED", 8)
    tally = EditTally()
    for shard, rows in enumerate(parts):
        column = [row and [{"old": str(word), "new": ""} for word in row] for row in rows]
        tally.add(shard, pa.chunked_array([column[:1], column[1:]], EDITS))
        assert len(tally.counts) <= 2 * 8 + 4 * 6

    true = Counter(word for rows in parts for row in rows for word in row or ())
    assert (tally.edits, tally.rows_edited) == (true.total(), sum(bool(row) for rows in parts for row in rows))
    assert all((str(word), "") in tally.counts for word, times in true.items() if times > true.total() / 8)
    for (old, _), count in tally.counts.items():
        assert count.times <= true[int(old)] <= count.times + count.missed
        assert all(int(old) in parts[shard][row] for shard, row in (count.first, count.last))


def test_edits_are_counted_over_all_rows_and_shown_where_they_were_made(planned):
    run = planned(MINIMAL | {"output.keep_columns": ["id"]}).store(0, 1, 2, 3)
    tally = count_edits(run.folder, "new", [0, 1, 2, 3])
    commonest = commonest_edits(run.lineage, tally)

    first, last = (Place("<b>a.parquet", row, f"Party {row} ", f" pay {row * 7} dollars.") for row in (0, 29))
    assert commonest[0] == CommonEdit("shall", "must", 29, True, [first, last])
    assert [(edit.old, edit.times) for edit in commonest[1:]] == [("<script>", 1)]
    assert commonest[1].places[0].before.endswith("must pay 35 dollars.</div>")
    assert (tally.edits, tally.rows_edited, tally.shards_edited) == (30, 29, [0, 1, 2])


def test_the_sample_has_only_edited_rows_and_a_page_to_share_has_no_edit(planned, tmp_path):
    run, page = planned(MINIMAL).store(0, 1, 2, 3), tmp_path / "r.html"
    write_report(run.url, page)
    sample = page.read_text().partition('id="status-ok"')[2]
    assert sample.count("<article") == sample.count("<ins>must</ins>") == 5

    write_report(run.url, page, examples=0)
    assert "in 29 of 40 rows" in page.read_text() and "shall" not in page.read_text()


def test_a_run_without_any_edit_shows_unchanged_rows(planned, tmp_path):
    write_report(planned(MINIMAL).store(3).url, page := tmp_path / "r.html")
    assert "in 0 of 10 rows" in page.read_text() and "no change" in page.read_text()
    assert "Commonest" not in page.read_text()
