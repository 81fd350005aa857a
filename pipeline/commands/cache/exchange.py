"""`redraft cache import` and `export`, of llama.cpp's cache files."""

import hashlib
import time
from typing import Any

from ...cache.fetch import open_segments
from ...cache.material import Material, lacking_shards, material_of
from ...cache.publish import FULL, Change, publish
from ...cache.versions import Source, Version
from ...cluster.executor import map_here
from ...config.job import Job
from ...errors import JobError, RedraftError, wrap_errors
from ...ngram.llamacpp import LONGEST_CONTEXT, read_cache, write_cache
from ...storage.files import locate
from .access import describe, open_store, required_version, tokenizer_of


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
