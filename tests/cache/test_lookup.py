"""The levels against a plain scan."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.ngram.dynamic import add_passages, find_in_dynamic, new_dynamic
from pipeline.ngram.matches import MOST_MATCHES, TOKEN
from pipeline.ngram.passages import (
    DEPTH,
    KnownRow,
    Passages,
    frame,
    held_out_rows,
    join_shards,
    shard_passages,
    write_pattern,
)
from pipeline.ngram.static import (
    Segment,
    address_table,
    encode_segment,
    find_in_static,
    padded,
    plan_ranges,
    sort_range,
)

CORPORA = st.tuples(st.integers(0, 99), st.sampled_from([1, 2, 5, 50, 200_000]), st.sampled_from([1, 3, 40, 400]))


def make_rows(seed, vocabulary, count):
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        output = random.integers(vocabulary, size=random.integers(1, 50), dtype=np.int32)
        prompt = random.integers(vocabulary, size=random.integers(1, 9), dtype=np.int32)
        rows.append(KnownRow(prompt, 0, output))
    return rows


def passages_of(rows):
    return Passages.of([frame(row.prompt, row.output) for row in rows])


def pattern_of(row, written):
    pattern = np.zeros(DEPTH, np.int32)
    write_pattern(pattern, np.concatenate([row.prompt, row.output[:written]]), 0, len(row.prompt))
    return pattern


def lengths_by_position(tokens, positions, pattern):
    return np.cumprod(tokens[positions[:, None] - 1 - np.arange(DEPTH)] == pattern, 1).sum(1)


def found(find, level, pattern, tokens):
    matches = np.zeros((MOST_MATCHES, 2), np.int64)
    count = find(level, pattern, matches)
    return (matches[:count, 0] - tokens.ctypes.data) // TOKEN, matches[:count, 1]


@settings(max_examples=60)
@given(CORPORA)
def test_the_static_level_finds_the_longest_match_and_reports_true_lengths(corpus):
    rows = make_rows(*corpus)
    segment = Segment.decode(encode_segment("tokenizer", passages_of(rows)))
    tokens = segment.parts["tokens"]
    order = segment.parts["order"]
    assert len(set(order.tolist())) == sum(len(row.output) for row in rows)
    for row in [*rows[:3], *make_rows(100, corpus[1], 5)]:
        for written in 0, len(row.output) // 2, len(row.output):
            pattern = pattern_of(row, written)
            positions, lengths = found(find_in_static, address_table([segment]), pattern, tokens)
            assert lengths.max(initial=0) == lengths_by_position(tokens, order, pattern).max()
            assert lengths.tolist() == lengths_by_position(tokens, positions, pattern).tolist()
            assert set(positions) <= set(order.tolist())


def test_many_matches_are_sampled_evenly():
    # The neighbours of the pattern in the index all go on with 8, but most of its matches with 9.
    rows = [KnownRow(np.array([1]), 0, np.array([n + 100, 5, 8 if n < 100 else 9])) for n in range(2000)]
    segment = Segment.decode(encode_segment("tokenizer", passages_of(rows)))
    pattern = pattern_of(KnownRow(np.array([1], np.int32), 0, np.array([7, 5], np.int32)), 2)
    positions, _ = found(find_in_static, address_table([segment]), pattern, segment.parts["tokens"])
    assert (segment.parts["tokens"][positions] == 9).mean() > 0.8


@settings(max_examples=30)
@given(CORPORA, st.integers(2, 9))
def test_ranges_sorted_apart_give_the_same_segment(corpus, ranges):
    passages = passages_of(make_rows(*corpus))
    tokens = padded(passages)
    parts = [sort_range(tokens, passages.sizes, passages.leads, *own) for own in plan_ranges(tokens, passages, ranges)]
    assert encode_segment("tokenizer", passages, np.concatenate(parts)) == encode_segment("tokenizer", passages)


@settings(max_examples=60)
@given(CORPORA, st.sampled_from([0, 600, 3000, 100_000]))
def test_the_dynamic_level_keeps_to_its_bytes_and_never_reports_a_false_match(corpus, most_bytes):
    rows = make_rows(*corpus)
    dynamic = new_dynamic(most_bytes)
    add_passages(dynamic, passages_of(rows))
    assert sum(array.nbytes for array in dynamic[:3]) <= max(most_bytes, 480)
    for row in rows[:4] + rows[-4:]:
        pattern = pattern_of(row, len(row.output) - 1)
        positions, lengths = found(find_in_dynamic, dynamic, pattern, dynamic.tokens)
        assert lengths.tolist() == lengths_by_position(dynamic.tokens, positions, pattern).tolist()
        assert (dynamic.tokens[positions] >= 0).all()
    assert len(positions) or most_bytes < 3000


def test_the_dynamic_level_forgets_the_oldest_first():
    rows = [KnownRow(np.array([1], np.int32), 0, np.arange(n, n + 20, dtype=np.int32)) for n in range(100, 2100, 20)]
    dynamic = new_dynamic(28 * 23 * 30)
    add_passages(dynamic, passages_of(rows))
    known = [len(found(find_in_dynamic, dynamic, pattern_of(row, 9), dynamic.tokens)[0]) > 0 for row in rows]
    assert known == sorted(known) and 27 <= sum(known) <= 30


@given(st.lists(st.integers(0, 300), min_size=1, max_size=6))
@settings(max_examples=25)
def test_each_row_is_indexed_or_held_out_whole(sizes):
    shards = [make_rows(seed, 50, size) for seed, size in enumerate(sizes)]
    joined = join_shards([shard_passages(rows) for rows in shards])
    held = held_out_rows(joined)
    every = [row for rows in shards for row in rows]
    assert min(32, len(every) // 50) <= len(held) <= 32 and len(joined.sizes) == len(every)
    indexed = (joined.sizes - joined.leads).sum()
    assert indexed + sum(len(row.output) for row in held) == sum(len(row.output) for row in every)
    assert {(row.prompt.tobytes(), row.output.tobytes()) for row in held} <= {
        (row.prompt.tobytes(), row.output.tobytes()) for row in every
    }
