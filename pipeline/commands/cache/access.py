"""What every cache command starts with."""

from functools import cache
from typing import Any

from ...cache.store import Store
from ...cache.versions import UnusableCache, Version
from ...checkpoints.resolve import PinnedModel, pin
from ...config.job import Job
from ...driver.cache_hooks import store_of
from ...errors import JobError, listing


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
