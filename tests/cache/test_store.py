"""Versions in a local folder and on a real S3 server."""

import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.cache.fetch import open_segments
from pipeline.cache.publish import MAX_SEGMENTS, Change, publish
from pipeline.cluster.executor import map_here
from pipeline.storage.files import Location

from .conftest import add, contribution, names_in

COMPACT = Change("build", lambda _: [], compact=True)


@pytest.fixture(params=["local", "s3"])
def store(request, store_with):
    return store_with() if request.param == "local" else store_with(url=request.getfixturevalue("bucket"))


def test_writers_that_publish_at_once_lose_nothing_and_count_nothing_twice(store):
    changes = [contribution(f"run{number % 6}", compact=number % 4 == 0) for number in range(9)]
    with ThreadPoolExecutor(len(changes)) as threads:
        versions = list(threads.map(lambda change: publish(store, change, map_here), changes))
    assert sorted(version.number for version in versions) == store.numbers() == list(range(1, 10))
    assert names_in(store.newest()) == [f"run{number}" for number in range(6)]
    assert sum(len(segment.parts["order"]) for segment in open_segments(store.pinned(store.newest()))) == 6 * 600
    assert not store.pins()


@pytest.mark.parametrize("winner", [contribution("winner"), contribution("winner", compact=True), contribution("slow")])
def test_the_loser_of_a_race_builds_on_the_winner(store, winner):
    add(store, "first")
    waiting = [winner]

    def overtaken(pending):
        return not waiting or publish(store, waiting.pop(), map_here)

    version = publish(store, contribution("slow", compact=True), map_here, overtaken)
    assert version.number == 3 and names_in(version) == sorted({"first", "slow", winner.note})


def test_a_number_that_was_pruned_meanwhile_is_not_taken_again(store):
    add(store, "first")
    turns = iter([True, False])

    def overtaken_and_pruned(pending):
        if next(turns, False):
            add(store, "second")
            add(store, "third")
            store.version_file(2).remove()
        return True

    version = publish(store, contribution("slow"), map_here, overtaken_and_pruned)
    assert store.numbers() == [1, 3, 4] and names_in(version) == ["first", "second", "slow", "third"]


class Killed(BaseException):
    pass


def test_a_build_that_dies_at_any_write_leaves_a_whole_version(store, monkeypatch):
    before = names_in(add(store, "first") and add(store, "second"))
    for writes in itertools.count():
        left = [writes]

        def dying(write, left=left):
            def attempt(*arguments, **options):
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
                return write(*arguments, **options)

            return attempt

        with monkeypatch.context() as patch:
            patch.setattr(Location, "publish", dying(Location.publish))
            patch.setattr(Location, "remove", dying(Location.remove))
            try:
                publish(store, contribution("third", compact=True), map_here)
                break
            except Killed:
                assert names_in(store.newest()) in (before, [*before, "third"])
                open_segments(store.pinned(store.newest()))
    assert writes >= 3 and names_in(store.newest()) == [*before, "third"]


def test_a_reader_sees_a_new_version_and_a_new_pin_at_once(store, store_with):
    reader = store_with(url=store.settings.url)
    holder = uuid.uuid4().hex
    assert reader.newest() is None and not reader.pins()
    version = add(store, "first")
    store.pin(holder, 1, "somewhere")
    assert reader.newest() == version and list(reader.pins()) == [holder]


def test_jobs_alone_keep_the_segments_few_and_the_size_within_the_domains_limit(store_with):
    add(store_with(max_mb=0.06), "run00")
    for number in range(1, 25):
        version = add(store_with(), f"run{number:02d}")
        assert len(version.segments) <= MAX_SEGMENTS and version.size <= 0.06 * 2**20
    kept = names_in(version)
    assert 6 <= len(kept) < 12 and kept == [f"run{number:02d}" for number in range(25 - len(kept), 25)]


def test_old_sources_age_out(store_with):
    add(store_with(), "old", days_old=40)
    add(store_with(), "new", days_old=20)
    assert names_in(publish(store_with(), COMPACT, map_here)) == ["new", "old"]
    assert names_in(publish(store_with(max_age_days=30), COMPACT, map_here)) == ["new"]


def test_a_segment_takes_under_ten_bytes_a_token(store_with):
    version = add(store_with(), "run", rows=500)
    assert version.size < 10 * (version.sources[0].tokens + 8 * 500)
