"""`redraft cache list`, `show`, `rollback`, `prune`, `import` and `export`, and what every cache command shares."""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ...cache.fetch import open_segments, require_intact
from ...cache.lookup_files import parse_lookup_file
from ...cache.publish import (
    COMPACTED_FRACTION,
    Change,
    Contribution,
    missing_shards,
    publish,
)
from ...cache.store import Store, writing
from ...cache.versions import NewerFormat, SegmentEntry, Source, UnusableCache, Version, as_ranges
from ...checkpoints.resolve import PinnedModel, pin
from ...cluster.executor import map_here
from ...config.job import Job
from ...driver.cache_hooks import store_of
from ...errors import JobError, RedraftError, listing, wrap_errors
from ...ngram.llamacpp import LONGEST_CONTEXT, STATIC_CONTEXT, write_cache
from ...output.folder import OutputFolder
from ...storage.files import locate, require_exclusive_writes

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 24 * 3600  # a command's pin or unlisted file this old belongs to one that was killed
_ROLLBACK_NOTE = "rollback to "  # and the number, which the next rollback reads


def open_store(job: Job, *, writes: bool = False) -> tuple[Store, PinnedModel]:
    if job.cache.url is None:
        raise JobError("The job has no cache. Set cache.url to a folder or bucket, and cache.domain to a name.")
    if writes and job.cache.read_only:
        raise JobError("The job has cache.read_only on. To change the cache, add --set cache.read_only=false.")
    if writes:
        require_exclusive_writes("cache.url", job.cache.url)
    model = pin(job.model, weights=False)
    return store_of(job.cache, model), model


def required_version(store: Store) -> Version:
    """The version that `cache.version` asks for. Refuses a domain that has no cache yet."""
    if version := store.chosen():
        return version
    refuse_other_tokenizers(store)
    raise JobError(f"There is no cache in {store.root.url} yet. Run the job, or `redraft cache build --from OUTPUT`.")


def refuse_other_tokenizers(store: Store) -> None:
    if others := store.other_tokenizers():
        raise UnusableCache(
            f"The domain has a cache only for another tokenizer: {listing(others)}. "
            "Use the model that made it, or build one for this model with `redraft cache build --from OUTPUT`."
        )


def describe(version: Version) -> dict[str, Any]:
    """The keys that every command's result has for a version."""
    return {
        "version": version.number,
        "created_at": version.created_at,
        "note": version.note,
        "segments": len(version.segments),
        "tokens": sum(source.tokens for source in version.sources),
        "results": sum(source.results for source in version.sources),
        "bytes": version.size,
        **version.limits.model_dump(),
    }


def list_versions(job: Job) -> dict[str, Any]:
    store, _ = open_store(job)
    versions = _readable_versions(store)
    pins = store.pins().values()
    if versions:
        _require_intact(store, versions[-1])
    else:
        refuse_other_tokenizers(store)
    described = []
    for version in versions:
        pinned_by = [pin["output"] or "a cache command" for pin in pins if pin["version"] == version.number]
        described.append({**describe(version), "pinned_by": pinned_by})
    return {"cache": store.root.url, "versions": described}


def show(job: Job) -> dict[str, Any]:
    store, _ = open_store(job)
    version = required_version(store)
    _require_intact(store, version)
    sources = [source.model_dump(exclude={"shards"}) for source in version.sources]
    return {"cache": store.root.url, **describe(version), "sources": sources, "left_out": list(version.left_out)}


def rollback(job: Job, to: int | None) -> dict[str, Any]:
    """Publish an earlier version's content as the newest, and leave out the sources that came after it.

    No other command works when the newest is damaged.
    """
    store, _ = open_store(job, writes=True)
    numbers = store.numbers()
    if not numbers:
        required_version(store)
    target = _previous_version(store, numbers) if to is None else store.read(to)
    if target is None:
        wanted = "earlier version with other content" if to is None else f"version {to}"
        raise JobError(f"{store.root.url} has no {wanted}. Its versions are: {listing(map(str, numbers))}.")
    with store.temporary_pin(target.number):
        if store.read(target.number) is None:
            raise JobError(f"Version {target.number} has just been pruned.")
        _require_intact(store, target)
        note = f"{_ROLLBACK_NOTE}{target.number}"
        version = None
        while version is None:  # until no other writer is first
            after = store.numbers()[-1]
            newest = _read_unless_damaged(store, after)
            undone = _newest_intact(store, target)
            restored = {source.id for source in target.sources}
            dropped = {source.id: source.label for source in undone.sources if source.id not in restored}
            left_out = {*target.left_out, *(newest or undone).left_out, *dropped}
            returning = {source.id: source.label for source in target.sources if source.id in left_out}
            left_out -= returning.keys()
            segments = _with_later_shards(target, undone)
            version = store.create(
                after, newest.lineage if newest else (), segments, list(left_out), target.limits, note
            )
    if returning:
        log.warning(f"This brings back what was left out: {listing(returning.values())}.")
    if dropped:
        log.warning(
            f"Jobs and builds will leave out {listing(sorted(set(dropped.values())))} from now on. "
            f"To undo that: `redraft cache rollback --to {undone.number}`."
        )
    return {"cache": store.root.url, **describe(version), "restored": target.number}


def _newest_intact(store: Store, oldest: Version) -> Version:
    """What a rollback to `oldest` undoes. A source that is lost only to damage is welcome back."""
    for number in reversed(store.numbers()):
        if number > oldest.number and (version := _read_unless_damaged(store, number)):
            with _ignoring_damage():
                _require_intact(store, version)
                return version
    return oldest


def _with_later_shards(target: Version, undone: Version) -> list[SegmentEntry]:
    """The target's segments. A run that it holds in part claims its undone shards too, so no build adds them again."""
    later: dict[str, set[int]] = defaultdict(set)
    for source in undone.sources:
        later[source.id] |= source.shard_numbers
    for source in target.sources:
        later[source.id] -= source.shard_numbers

    def widened(source: Source) -> Source:
        return source.model_copy(update={"shards": as_ranges(source.shard_numbers | later.pop(source.id, set()))})

    return [entry.model_copy(update={"sources": tuple(map(widened, entry.sources))}) for entry in target.segments]


def _previous_version(store: Store, numbers: Sequence[int]) -> Version | None:
    """The last version with other content than the newest. A second rollback goes further back, not forth again."""
    newest = _read_unless_damaged(store, numbers[-1])
    before = numbers[-1]
    if newest and newest.note.startswith(_ROLLBACK_NOTE):
        before = int(newest.note.split()[-1])
    for number in reversed(numbers):
        if number < before:
            version = _read_unless_damaged(store, number)
            if version and (newest is None or _files(version) != _files(newest)):
                return version
    return None


def _files(version: Version) -> list[str]:
    return [file.name for entry in version.segments for file in entry.files]


def prune(job: Job, keep: int, release: Sequence[str], dry_run: bool) -> dict[str, Any]:
    """Delete all but the newest `keep` versions and the pinned ones. `release` names outputs whose pins to drop."""
    store, _ = open_store(job, writes=not dry_run)
    required_version(store)
    numbers = store.numbers()
    pins = store.pins()
    versions = {number: _read_unless_damaged(store, number) for number in numbers}
    if newest := store.read(numbers[-1]):
        _require_intact(store, newest)  # otherwise the last intact version might be deleted
    stale = _stale_pins(pins, release)
    pinned = {pin["version"] for holder, pin in pins.items() if holder not in stale}
    removed = [number for number in numbers[:-keep] if number not in pinned]
    with writing(store.root):
        if not dry_run:
            removed = _remove_versions(store, removed, stale)
        files = _unused_files(store, {number: versions[number] for number in removed})
        if not dry_run:
            for name in files:
                store.segments.join(name).remove()
    return {
        "cache": store.root.url,
        "dry_run": dry_run,
        "removed": removed,
        "kept": [number for number in numbers if number not in removed],
        "pinned": sorted(pinned),
        "bytes_freed": sum(files.values()),
    }


def _stale_pins(pins: Mapping[str, dict[str, Any]], release: Sequence[str]) -> set[str]:
    """The holders that have ended, or whose output is in `release`."""
    released = {_normalised(url) for url in release}
    outputs = {holder: _normalised(pin["output"]) for holder, pin in pins.items() if pin["output"]}
    if unknown := released - set(outputs.values()):
        raise JobError(f"--release {min(unknown)}: that run pins no version. `redraft cache list` shows those that do.")
    return {holder for holder, pin in pins.items() if outputs.get(holder) in released or _has_ended(holder, pin)}


def _normalised(url: str) -> str:
    try:
        return locate(url).url
    except JobError:  # this machine lacks the driver for that storage
        return url.rstrip("/")


def _has_ended(holder: str, pin: dict[str, Any]) -> bool:
    """An output that can't be seen from here may be on another machine, so its pin stays."""
    is_old = time.time() - pin["pinned_at"] > _ABANDONED_SECONDS
    if pin["output"] is None:
        return is_old
    with suppress(RedraftError, OSError):
        folder = OutputFolder(pin["output"])
        if manifest := folder.read_manifest():
            # A restarted run pins while the folder still holds the old run, so another run there proves nothing.
            return folder.is_marked_complete() if manifest.run_id == holder else is_old
    return False


def _remove_versions(store: Store, numbers: Sequence[int], stale_pins: set[str]) -> list[int]:
    """Returns the versions that were removed. One that a job has pinned meanwhile is put back.

    A job pins and then reads, while this removes and then looks for pins, so one of the two sees the other.
    """
    for holder in stale_pins:
        store.unpin(holder)
    contents = {}
    for number in numbers:
        with suppress(FileNotFoundError):  # another prune was quicker
            contents[number] = store.version_file(number).read()
            store.version_file(number).remove()
    pinned = {pin["version"] for pin in store.pins().values()}
    for number in contents.keys() & pinned:
        store.version_file(number).publish(contents.pop(number))
    return sorted(contents)


def _unused_files(store: Store, removed: Mapping[int, Version | None]) -> dict[str, int]:
    """The sizes of the files to delete, by name. A new file that no version lists stays: it may be published soon."""
    files = store.segments.files()
    staying = [_read_unless_damaged(store, number) for number in store.numbers() if number not in removed]
    used = {name for version in staying if version for name in _files(version)}
    freed = {name for version in removed.values() if version for name in _files(version)}
    return {
        name: size
        for name, (size, age) in files.items()
        if name not in used and (name in freed or age > _ABANDONED_SECONDS)
    }


def import_file(job: Job, url: str) -> dict[str, Any]:
    """Add a llama.cpp n-gram cache file to the cache, unless it holds that file already."""
    file = locate(url)
    with wrap_errors(JobError, f"read {url}"):
        data = file.read()
    store, model = open_store(job, writes=True)
    passages = parse_lookup_file(url, data, len(model.load_tokenizer()))
    current = store.newest()
    if current:
        _require_intact(store, current)
    source = Source(id=hashlib.sha256(data).hexdigest()[:32], kind="import", label=file.url, written_at=time.time())
    imported = Contribution.of(source, passages)
    if imported.size > COMPACTED_FRACTION * store.limits(current).max_bytes:
        raise JobError(f"{url} would take {imported.size / 2**20:,.1f} MB, more than fits. Raise cache.max_mb.")

    def additions(base: Version | None) -> list[Contribution]:
        return [imported] if data and missing_shards(base, source.id, [0]) else []

    published = publish(store, Change(f"import {file.url}", additions), map_here, lambda pending: bool(pending.added))
    result = {"cache": store.root.url, "published": published is not None}
    if newest := published or store.newest():
        result |= describe(newest)
    return result


def export_file(job: Job, url: str, *, dynamic: bool) -> dict[str, Any]:
    """Write the cache as a llama.cpp n-gram cache file."""
    store, _ = open_store(job)
    version = required_version(store)
    parts = [segment.passages for segment in open_segments(store.pinned(version))]
    context_lengths = list(range(1, LONGEST_CONTEXT + 1)) if dynamic else [STATIC_CONTEXT]
    data, records = write_cache(parts, context_lengths)
    file = locate(url)
    with wrap_errors(RedraftError, f"write {url}"):
        file.publish(data)
    return {"version": version.number, "file": file.url, "records": records, "bytes": len(data)}


def _require_intact(store: Store, version: Version) -> None:
    require_intact(store.pinned(version))


def _readable_versions(store: Store) -> list[Version]:
    """Refuses a damaged newest version. An older one that is damaged was rolled back already, and is skipped."""
    numbers = store.numbers()
    versions = [_read_unless_damaged(store, number) for number in numbers[:-1]]
    if numbers:
        versions.append(store.read(numbers[-1]))
    return [version for version in versions if version]


def _read_unless_damaged(store: Store, number: int) -> Version | None:
    with _ignoring_damage():
        return store.read(number)
    return None


@contextmanager
def _ignoring_damage() -> Iterator[None]:
    try:
        yield
    except UnusableCache as error:
        if isinstance(error, NewerFormat) or error.__cause__:  # a cause means that the storage failed, not the file
            raise
