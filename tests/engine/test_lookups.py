"""The rules of each strategy that needs no model."""

import numpy as np
import pytest

from pipeline.drafting.chain import Pausing
from pipeline.drafting.protocol import CONTEXT, DYNAMIC, STATIC
from pipeline.ngram.levels import Levels
from pipeline.ngram.llamacpp import read_cache
from pipeline.ngram.static import Segment, encode_segment

from .dictation import SOURCE, Row

LOOKUPS = ["suffix", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-cache", "nasd"]
FILLING = list(range(900, 920))
KEY = [7, 8]


def row_of(name, source=SOURCE, **settings):
    return Row(source, strategies=name, **{"ngram_size_n": 2, "ngram_size_m": 4, "stop_if_unknown": True, **settings})


def after_key(*continuations):
    return [token for at, own in enumerate(continuations) for token in (*KEY, *own, 800 + at)] + FILLING


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_row_is_not_drafted_from_the_one_before_it_in_its_place(name):
    row = row_of(name, levels=Levels(0))
    assert row.write(SOURCE[:8], runners_up=[555, 555]).draft()
    row.finish().start([30, 31]).write(SOURCE[:3])
    assert not set(row.draft()) & {*SOURCE[3:], 555}


def test_simple_copies_the_latest_occurrence_and_map_k_the_first():
    source = after_key([20, 21, 22, 23], [30, 31, 32, 33])
    assert row_of("ngram-simple", source).write(KEY).draft() == [30, 31, 32, 33]
    assert row_of("ngram-map-k", source).write(KEY).draft() == [20, 21, 22, 23]


@pytest.mark.parametrize("name", ["ngram-simple", "ngram-map-k", "ngram-map-k4v"])
def test_the_default_key_is_12_tokens_and_the_draft_48(name):
    source = list(range(100, 260))
    row = Row(source, strategies=name, n_max=None).write(source[:11])
    assert row.draft() == []
    assert row.write(source[11:12]).draft() == source[12:60]


def test_simple_drafts_nothing_shorter_than_its_key():
    assert row_of("ngram-simple", ngram_size_n=5).write(SOURCE[:9]).draft() == []


def test_map_k_never_copies_more_than_held_last_time():
    row = row_of("ngram-map-k", after_key([20, 21, 22, 23])).write(KEY)
    row.draft()
    history = row.rows.history
    history.tokens[0, history.lengths[0] : history.lengths[0] + 3] = [20, 21, 99]
    history.lengths[0] += 3
    row.chain.observe(history, row.slots, np.array([3], np.int32), None)
    assert row.write(KEY).draft() == [20, 21]
    assert row.write([98, *KEY]).draft() == []
    assert row.start(after_key([20, 21, 22, 23])).write(KEY).draft() == [20, 21, 22, 23]


def test_k4v_copies_the_leading_continuation_and_only_a_clear_one():
    rare, common = [20, 21, 22, 23], [30, 31, 32, 33]
    assert row_of("ngram-map-k4v", after_key(rare, common, common)).write(KEY).draft() == common
    assert row_of("ngram-map-k4v", after_key(rare, common)).write(KEY).draft() == []
    assert row_of("ngram-map-k4v", after_key(common, common), min_hits=3).write(KEY).draft() == []


def test_mod_shares_its_table_and_drops_short_drafts():
    row = row_of("ngram-mod", ngram_size_n=3, n_max=9, n_min=6)
    assert row.write(SOURCE[:3]).draft() == SOURCE[3:12]
    assert row.start([30, 31]).write(SOURCE[10:13]).draft() == SOURCE[13:22]
    row.start([30, 31]).write(range(40, 48))
    assert row.start([32]).write([40, 41, 42]).draft() == []


def test_mod_forgets_other_rows_after_five_poor_drafts():
    row = row_of("ngram-mod", n_min=1).write(SOURCE[:2]).start([30, 31])
    for at in range(0, 25, 5):
        assert row.write(SOURCE[at : at + 2]).draft()
        row.write([700 + at])
    assert row.write(SOURCE[40:42]).draft() == []


class TestNgramCache:
    def first(self, row):
        return row.draft()[:1], row.levels[0]

    def test_the_context_gates(self):
        assert row_of("ngram-cache").write(SOURCE[5:7]).draft() == []
        assert self.first(row_of("ngram-cache").write(SOURCE[5:8])) == (SOURCE[8:9], CONTEXT)
        assert self.first(row_of("ngram-cache", after_key([20], [20], [30])).write([8])) == ([20], CONTEXT)
        assert row_of("ngram-cache", after_key([20], [30])).write([8]).draft() == []

    def test_the_dynamic_level_wants_two_sightings(self):
        row, output = row_of("ngram-cache"), list(range(300, 310))
        assert row.write(output).finish().start(SOURCE).write(output[:4]).draft() == []
        row.write(output[4:]).finish().start(SOURCE).write(output[:4])
        assert self.first(row) == ([304], DYNAMIC)

    def test_the_static_level_drafts_alone_and_breaks_a_tie_in_the_row(self):
        earlier = [([1], [*KEY, 30])] * 2 + [([1], [*KEY, 40])]
        assert self.first(row_of("ngram-cache", earlier=earlier).write(KEY)) == ([30], STATIC)
        assert row_of("ngram-cache", earlier=earlier[:1]).write(KEY).draft() == []
        tied = row_of("ngram-cache", after_key([20], [30]), earlier=earlier)
        assert self.first(tied.write(KEY)) == ([30], CONTEXT)

    @pytest.mark.parametrize(("counts", "expected"), [([2, 1, 1], [30]), ([2, 2, 1], []), ([1], [])])
    def test_an_imported_file_has_its_own_counts(self, counts, expected):
        pairs = [word for at, count in enumerate(counts) for word in (30 + at, count)]
        passages = read_cache(np.array([*KEY, -1, -1, len(counts), *pairs], "<i4").tobytes(), 1000)
        static = Levels(0, [Segment.decode(encode_segment("", passages))])
        assert row_of("ngram-cache", levels=static).write(KEY).draft() == expected

    @pytest.mark.parametrize(("count", "expected"), [(3, [30]), (2, [])])
    def test_an_imported_dynamic_file_too(self, count, expected):
        passages = read_cache(np.array([*KEY, -1, -1, 1, 30, count], "<i4").tobytes(), 1000)
        assert row_of("ngram-cache", levels=Levels(1, (), [passages])).write(KEY).draft() == expected


class TestNasd:
    def test_multi_level_falls_back_to_two_tokens_and_one_level_does_not(self):
        assert row_of("nasd", ngram_size_n=5).write(SOURCE[5:7]).draft() == SOURCE[7:11]
        assert row_of("nasd", ngram_size_n=5).write(SOURCE[5:6]).draft() == []
        assert row_of("nasd", ngram_size_n=5, storage="one-level").write(SOURCE[5:8]).draft() == []

    def test_only_a_higher_count_replaces_the_favourite(self):
        assert row_of("nasd", after_key([20], [30], [30], [20]), ngram_size_n=3).write(KEY).draft()[0] == 30

    def test_an_unknown_context_gets_random_tokens(self):
        assert len(row_of("nasd", stop_if_unknown=False).write([999]).draft()) == 4

    @pytest.mark.parametrize(("top_k", "expected"), [(1, 20), (3, 66)])
    def test_the_targets_top_tokens_count(self, top_k, expected):
        row = row_of("nasd", ngram_size_n=3, filler_top_k=top_k)
        for token in 20, 30, 40:
            row.write(KEY).write([token], runners_up=[66, token + 1])
        assert row.write(KEY).draft()[0] == expected


def test_a_chain_takes_the_first_draft_in_the_users_order():
    source = after_key([20, 21, 22, 23], [30, 31, 32, 33])
    silent = {"name": "ngram-simple", "ngram_size_n": 4}
    row = row_of([silent, "ngram-map-k", "ngram-simple"], source).write(KEY)
    assert (row.draft()[0], row.strategy_ids[0]) == (20, 1)
    assert row_of(["ngram-simple", "ngram-map-k"], source).write(KEY).draft()[0] == 30


def test_a_strategy_pauses_longer_each_time_until_it_recovers():
    pausing, rests = Pausing(0.5), []
    for accepted in 10, 10, 40:
        pausing.observe(40, accepted)
        rests.append(0)
        while pausing.is_paused:
            pausing.observe(0, 0)
            rests[-1] += 1
    assert rests == [16, 32, 0] and pausing.pauses == 2


@pytest.mark.parametrize("verified", [True, False])
def test_only_verified_drafts_can_pause_a_strategy(verified):
    row = row_of("ngram-simple", min_acceptance_rate=0.9).write(SOURCE[:40], verified=verified)
    assert bool(row.chain.pauses()) == verified
