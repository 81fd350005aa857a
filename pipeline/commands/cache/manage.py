"""`redraft cache import` and `export`, of llama.cpp's cache files."""

import hashlib
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from ...cache.fetch import open_segments
from ...cache.publish import FULL, Change, Material, lacking_shards, material_of, publish
from ...cache.store import Store, writing
from ...cache.versions import NewerFormat, Source, UnusableCache, Version
from ...checkpoints.resolve import PinnedModel, pin
from ...cluster.executor import map_here
from ...config.job import Job
from ...driver.cache_hooks import store_of
from ...errors import JobError, RedraftError, listing, wrap_errors
from ...ngram.llamacpp import LONGEST_CONTEXT, read_cache, write_cache
from ...output.folder import OutputFolder
from ...storage.files import locate

log = logging.getLogger(__name__)


@cache
def tokenizer_of(model: PinnedModel) -> Any:
    """Once for each process, which may run many tasks."""
    return model.load_tokenizer()


def open_store(job: Job, *, writes: bool = False) -> tuple[Store, PinnedModel]:
    if job.cache.url is None:
        raise JobError("The job has no cache. Set cache.url to a folder or bucket, and cache.domain to a name.")
    if writes and job.cache.read_only:
        raise JobError("The job has cache.read_only on. To change the cache, add --set cache.read_only=false.")
    model = pin(job.model)
    return store_of(job.cache, model), model


def required_version(store: Store) -> Version:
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
    return {
        "version": version.number,
        "created_at": version.created_at,
        "note": version.note,
        "segments": len(version.segments),
        "tokens": sum(source.tokens for source in version.sources),
        "bytes": version.size,
        **version.limits.model_dump(),
    }


_ABANDONED_SECONDS = 24 * 3600  # a command's pin or unlisted file this old belongs to one that was killed


def list_versions(job: Job) -> dict[str, Any]:
    store, _ = open_store(job)
    versions, pins = _all_versions(store), store.pins().values()
    if versions:
        open_segments(store.pinned(versions[-1]))
    else:
        refuse_other_tokenizers(store)
    return {
        "cache": store.root.url,
        "versions": [
            describe(version)
            | {"pinned_by": [pin["output"] or "a cache command" for pin in pins if pin["version"] == version.number]}
            for version in versions
        ],
    }


def show(job: Job) -> dict[str, Any]:
    store, _ = open_store(job)
    version = required_version(store)
    open_segments(store.pinned(version))
    sources = [source.model_dump(exclude={"shards"}) for source in version.sources]
    return {"cache": store.root.url, **describe(version), "sources": sources, "left_out": list(version.left_out)}


def rollback(job: Job, to: int | None) -> dict[str, Any]:
    """The only command that works when the newest version is damaged."""
    store, _ = open_store(job, writes=True)
    numbers = store.numbers()
    if not numbers:
        required_version(store)
    target = _previous(store, numbers) if to is None else store.read(to)
    if target is None:
        wanted = "earlier version with other content" if to is None else f"version {to}"
        raise JobError(f"{store.root.url} has no {wanted}. Its versions are: {listing(map(str, numbers))}.")
    with store.holding(target.number):
        if store.read(target.number) is None:
            raise JobError(f"Version {target.number} has just been pruned.")
        open_segments(store.pinned(target))
        version = None
        while version is None:
            after = store.numbers()[-1]
            newest = _unless_damaged(store, after)
            note = f"rollback to {target.number}"
            lineage = newest.lineage if newest else ()
            left_out = {*target.left_out, *(newest.left_out if newest else ())}
            returning = {source.id: source.label for source in target.sources if source.id in left_out}
            version = store.create(after, lineage, target.segments, [*left_out - returning.keys()], target.limits, note)
    if returning:
        log.warning(f"This brings back what was left out: {listing(returning.values())}.")
    return {"cache": store.root.url, **describe(version), "restored": target.number}


def prune(job: Job, keep: int, release: Sequence[str], dry_run: bool) -> dict[str, Any]:
    store, _ = open_store(job, writes=not dry_run)
    required_version(store)
    numbers, pins = store.numbers(), store.pins()
    versions = {number: _unless_damaged(store, number) for number in numbers}
    if newest := store.read(numbers[-1]):
        open_segments(store.pinned(newest))  # or the last whole version might go
    released = set(map(_normalised, release))
    outputs = {holder: pin["output"] and _normalised(pin["output"]) for holder, pin in pins.items()}
    if unknown := released - set(outputs.values()):
        raise JobError(f"--release {min(unknown)}: that run pins no version. `redraft cache list` shows those that do.")
    stale = {holder for holder, pin in pins.items() if outputs[holder] in released or _has_ended(holder, pin)}
    pinned = {pin["version"] for holder, pin in pins.items() if holder not in stale}
    doomed = [number for number in numbers[:-keep] if number not in pinned]
    with writing(store.root):
        if not dry_run:
            doomed = _remove_versions(store, doomed, stale)
        files = _unused_files(store, [versions[number] for number in doomed], doomed)
        for name in () if dry_run else files:
            store.segments.join(name).remove()
    return {
        "cache": store.root.url,
        "dry_run": dry_run,
        "removed": doomed,
        "kept": [number for number in numbers if number not in doomed],
        "pinned": sorted(pinned),
        "bytes_freed": sum(files.values()),
    }


def _all_versions(store: Store) -> list[Version]:
    """An older version that is damaged has been rolled back over, and is passed over."""
    numbers = store.numbers()
    versions = [*(_unless_damaged(store, number) for number in numbers[:-1]), *map(store.read, numbers[-1:])]
    return [version for version in versions if version]


def _unless_damaged(store: Store, number: int) -> Version | None:
    try:
        return store.read(number)
    except UnusableCache as error:
        if isinstance(error, NewerFormat) or error.__cause__:  # the latter: storage failed, not the file
            raise
        return None


def _previous(store: Store, numbers: Sequence[int]) -> Version | None:
    """Rolling back twice goes further back, rather than forth again."""
    newest, before = _unless_damaged(store, numbers[-1]), numbers[-1]
    if newest and newest.note.startswith("rollback to "):
        before = int(newest.note.split()[-1])
    earlier = (_unless_damaged(store, number) for number in reversed(numbers) if number < before)
    return next((old for old in earlier if old and not (newest and old.segments == newest.segments)), None)


def _normalised(url: str) -> str:
    try:
        return locate(url).url
    except JobError:  # this machine lacks its driver
        return url.rstrip("/")


def _has_ended(holder: str, pin: dict[str, Any]) -> bool:
    """An output that can't be seen from here may be on another machine, so its pin stays."""
    if pin["output"] is None:
        return time.time() - pin["pinned_at"] > _ABANDONED_SECONDS
    with suppress(RedraftError, OSError):
        folder = OutputFolder(pin["output"])
        if manifest := folder.read_manifest():
            # A restart pins while the old run's results are still there.
            is_old = time.time() - pin["pinned_at"] > _ABANDONED_SECONDS
            return folder.is_marked_complete() if manifest.run_id == holder else is_old
    return False


def _remove_versions(store: Store, numbers: Sequence[int], stale_pins: set[str]) -> list[int]:
    """A job pins and then reads, and this removes and then looks for pins, so one of the two sees the other."""
    for holder in stale_pins:
        store.unpin(holder)
    contents = {}
    for number in numbers:
        with suppress(FileNotFoundError):  # another prune was quicker
            contents[number] = store.version_file(number).read()
            store.version_file(number).remove()
    for number in contents.keys() & {pin["version"] for pin in store.pins().values()}:
        store.version_file(number).publish(contents.pop(number))
    return sorted(contents)


def _unused_files(store: Store, removed: Sequence[Version | None], numbers: Sequence[int]) -> dict[str, int]:
    """Sizes by name. A new file that no version lists may be about to be published."""
    files = store.segments.files()
    staying = (_unless_damaged(store, number) for number in store.numbers() if number not in numbers)
    used = {entry.name for version in staying if version for entry in version.segments}
    freed = {entry.name for version in removed if version for entry in version.segments}
    return {
        name: size
        for name, (size, age) in files.items()
        if name not in used and (name in freed or age > _ABANDONED_SECONDS)
    }


def import_file(job: Job, url: str) -> dict[str, Any]:
    file = locate(url)
    with wrap_errors(JobError, f"read {url}"):
        data = file.read()
    store, model = open_store(job, writes=True)
    try:
        passages = read_cache(data, len(tokenizer_of(model)))
    except ValueError as error:
        raise JobError(f"{url} is not a llama.cpp n-gram cache for this model: {error}.") from error
    if current := store.newest():
        open_segments(store.pinned(current))
    source = Source(id=hashlib.sha256(data).hexdigest()[:32], kind="import", label=file.url, written_at=time.time())
    material = material_of(source, passages)
    if material.size > FULL * store.limits(current).most_bytes:
        raise JobError(f"{url} would take {material.size / 2**20:,.1f} MB, more than fits. Raise cache.max_mb.")

    def gather(base: Version | None) -> list[Material]:
        return [material] if data and lacking_shards(base, source.id, [0]) else []

    version = publish(store, Change(f"import {file.url}", gather), map_here, lambda draft: bool(draft.added))
    standing = version or store.newest()
    return {"cache": store.root.url, "published": version is not None, **(describe(standing) if standing else {})}


def export_file(job: Job, url: str, *, dynamic: bool) -> dict[str, Any]:
    store, _ = open_store(job)
    version = required_version(store)
    parts = [segment.passages for segment in open_segments(store.pinned(version))]
    data, records = write_cache(parts, list(range(1, LONGEST_CONTEXT + 1)) if dynamic else [2])
    file = locate(url)
    with wrap_errors(RedraftError, f"write {url}"):
        file.publish(data)
    return {"version": version.number, "file": file.url, "records": records, "bytes": len(data)}
