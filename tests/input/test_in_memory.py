"""The tables, columns and batches that `Engine.generate` takes."""

import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Engine, JobError
from pipeline.config.sections import Checks, Prompt
from pipeline.rewrite.rows import RowMaker
from pipeline.storage.schemas import values_at

from ..tiny import generate


def as_numpy(table):
    return {name: table[name].to_numpy() for name in table.column_names}


FORMS = {
    "arrow": lambda table: table,
    "record batch": lambda table: table.to_batches()[0],
    "pandas": lambda table: table.to_pandas(),
    "pandas with pd.NA": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "numpy": as_numpy,
    "mappings": lambda table: table.to_pylist(),
}


def rows_for(user, data, fields=None):
    return RowMaker(Prompt(user=user), Checks(), fields).rows_of(data)


def spelt(value):
    return None if value is None or value != value else value.decode() if isinstance(value, bytes) else str(value)


@pytest.fixture(scope="module")
def engine(llama):
    return Engine(llama, "{name}: {text}", sampling={"max_new_tokens": 5})


@pytest.mark.parametrize("form", FORMS)
def test_a_tables_rows_fill_the_prompt(engine, llama, form):
    table = pa.table({"id": [1, 2, 3], "Text": ["Blue.", None, "Tall."], "name": ["Mug", "Pot", None]})
    done = engine.generate(FORMS[form](table))
    assert [own.status for own in done] == ["truncated", "empty_input", "invalid_input"]
    assert list(done[0].tokens) == generate(llama, "Mug: Blue.", 5)


def test_a_table_may_be_empty_or_hold_broken_text(engine):
    assert engine.generate(pd.DataFrame({"name": [], "text": []})) == []
    texts = pa.array([b"caf\xe9", b"Fine."]).view(pa.string())
    done = engine.generate(pa.table({"name": ["a", "b"], "text": texts}))
    assert [own.status for own in done] == ["invalid_input", "truncated"]


def test_a_table_may_have_several_steered_rewrites(llama):
    variants = {"fix": "{text}\n\nFix it.", "sell": "{text}\n\nSell the {name}."}
    prompt = {"variants": variants, "examples": [{"user": "teh", "assistant": "the"}], "prefill": "Note: it"}
    sampling = {"n": 2, "temperature": 1, "max_new_tokens": 5}
    frame = pd.DataFrame({"text": ["Blue.", "Tall.", np.nan], "name": ["mug", np.nan, "pot"]})

    done = Engine(llama, prompt, sampling=sampling, extract="Note: (.*)").generate(frame)

    assert [(own.prompt, own.sample) for own in done] == [("fix", 0), ("fix", 1), ("sell", 0), ("sell", 1)] * 3
    assert [own.status for own in done] == ["truncated"] * 6 + ["invalid_input"] * 2 + ["empty_input"] * 4
    assert all(own.text.startswith("it") for own in done[:6]) and len({own.tokens for own in done[:6]}) == 6
    [without_examples] = Engine(llama, prompt | {"examples": []}, sampling=sampling).generate(frame[:1])[:1]
    assert without_examples.text.startswith("Note: it") and without_examples.prompt_tokens < done[0].prompt_tokens


TIMES = st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1))
VALUES = {
    pa.string(): st.text(max_size=3),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float64(): st.floats(),
    pa.float32(): st.floats(width=32),
    pa.bool_(): st.booleans(),
    pa.date32(): st.dates(date(1900, 1, 1), date(2200, 1, 1)),
    pa.timestamp("us"): TIMES,
    pa.timestamp("ns"): TIMES,
    pa.timestamp("us", "UTC"): TIMES.map(lambda time: time.replace(tzinfo=UTC)),
    pa.duration("us"): st.timedeltas(timedelta(0), timedelta(9)),
    pa.decimal128(6, 2): st.integers(0, 9999).map(lambda cents: Decimal(cents) / 100),
    pa.list_(pa.string()): st.lists(st.text(max_size=2), max_size=2),
    pa.struct([("sizes", pa.list_(pa.int64()))]): st.fixed_dictionaries({"sizes": st.lists(st.integers(0, 9))}),
}


@pytest.mark.parametrize("form", FORMS)
@given(st.data())
@settings(max_examples=30)
def test_values_are_spelt_as_in_a_job(form, data):
    kind = data.draw(st.sampled_from(list(VALUES)))
    if form == "numpy" and getattr(kind, "tz", None):
        kind = pa.timestamp("us")  # numpy has no time zones
    values = pa.array(data.draw(st.lists(st.none() | VALUES[kind], min_size=1, max_size=3)), kind)
    table = pa.table({"text": values})
    given_as = FORMS[form](table)
    if form in ("pandas", "numpy") and kind == pa.int64():  # these make floats of a column with gaps
        table = pa.Table.from_pandas(table.to_pandas())
    in_a_job = values_at(table.to_batches()[0], "text")
    assert [spelt(row["text"]) for row in rows_for("{text}", given_as)] == list(map(spelt, in_a_job))


@pytest.mark.parametrize("missing", [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "s")])
def test_a_missing_value_is_none_however_it_comes(missing):
    values = np.array(["a", missing], object)
    frame = pd.DataFrame({"text": pd.Series(values, dtype=object)})
    for data in frame, frame["text"], frame.to_dict("records"), values, list(values), {"text": values}:
        assert rows_for("{text}", data) == [{"text": "a"}, {"text": None}]


@pytest.mark.parametrize("make", [pd.Series, pl.Series, pa.array, lambda texts: pa.chunked_array([texts])])
def test_a_column_gives_texts(make):
    assert rows_for("Fix {body}", make(["a", None])) == [{"body": "a"}, {"body": None}]


@pytest.mark.parametrize("form", FORMS)
def test_a_field_may_be_nested_or_have_spaces(form):
    table = pa.table({"text": ["a", "b"], "meta": [{"lang": "en"}, None], "Price (EUR)": ["3", "4"]})
    rows = rows_for("{text} {meta.lang} {Price (EUR)} {your answer} {{text}}", FORMS[form](table))
    assert [list(map(row.get, ["meta.lang", "Price (EUR)", "your answer"])) for row in rows] == [
        ["en", "3", "{your answer}"],
        [None, "4", "{your answer}"],
    ]


def test_words_in_braces_reach_the_model_as_typed(llama):
    prompt = 'Fix {text} as {your best guess}, {{json}} or {"a": 1}'
    [done] = Engine(llama, prompt, sampling={"max_new_tokens": 5}).generate(["it"])
    assert list(done.tokens) == generate(llama, 'Fix it as {your best guess}, {json} or {"a": 1}', 5)


def test_a_named_index_is_a_column():
    frame = pd.DataFrame({"sku": ["007", "002"], "text": ["a", "b"]}).set_index("sku")
    assert rows_for("{sku} {text}", frame) == [{"text": "a", "sku": "007"}, {"text": "b", "sku": "002"}]


def test_the_text_is_the_last_field_unless_it_is_named(caplog):
    def text_field(user, fields=None):
        return RowMaker(Prompt(user=user), Checks(), fields).templates.text_field

    assert (text_field("{Text} by {name}"), text_field("{body}")) == ("text", "body")
    assert text_field("{name}: {body}", pd.Index(["name", "body"])) == "name"
    assert not caplog.messages
    assert text_field("{name}: {body}") == "body" and "Taking {body} for the text" in caplog.text


@pytest.mark.parametrize(
    ("user", "data", "message"),
    [
        ("{text}", pd.DataFrame({"id": [1], "texts": ["a"]}), "no column 'text'. Did you mean 'texts'.\n.*id, texts"),
        ("{name} {text}", pl.DataFrame({"text": ["a"]}), "no column 'name'"),
        ("{text} {a.lnag}", pa.table({"text": ["a"], "a": [{"lang": "en"}]}), "lacks 'lnag'. Did you mean 'lang'"),
        ("{text} {Unit Prise}", pa.table({"text": ["a"], "Unit Price": [1]}), "Did you mean 'Unit Price'"),
        ("{text} {Size, cm}", pa.table({"text": ["a"], "Size, cm": [1]}), "name it in the Engine's `fields`"),
        ("{text}", pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named 'text'"),
        ("{text}", pl.LazyFrame({"text": ["a"]}), r"collect\(\)"),
        ("{text}", {"text": np.array(["a"]), "id": np.arange(2)}, "differ in length"),
        ("{text}", {"text": ["a"]}, "a list of texts or of rows, or a table"),
        ("{text}", pd.DataFrame({"text": ["a"]}).iterrows(), "got tuple. Pass a table as it is"),
        ("{text}", np.array([["1", "a"]]), "got ndarray"),
        ("{text}", pa.table({"text": ["a"]}).to_batches(), "got RecordBatch"),
        ("{text} as {json}", ["a"], "also uses {json}.*write {{json}}"),
    ],
)
def test_what_cannot_fill_the_prompt_is_explained(user, data, message):
    with pytest.raises(JobError, match=message):
        rows_for(user, data)


def test_lists_need_no_table_library():
    code = (
        "import sys; from pipeline.rewrite.rows import *;"
        "assert RowMaker(Prompt(user='{text}'), Checks(), None).rows_of([None]) == [{'text': None}];"
        "assert not {'pandas', 'polars', 'pyarrow'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
