"""What every cache command starts with."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from ...cache.store import Store
from ...cache.versions import UnusableCache, Version
from ...checkpoints.resolve import localise, pin
from ...config.job import Job
from ...config.sections import Model
from ...driver.cache_hooks import store_of
from ...errors import JobError, listing


@dataclass(frozen=True)
class PinnedModel:
    """Small enough to send to a task."""

    settings: Model
    revision: str


@cache
def tokenizer_of(model: PinnedModel) -> Any:
    from ...model.tokenizer import load_tokenizer  # imports torch

    return load_tokenizer(localise(model.settings, model.revision, weights=False))


def pinned_model(job: Job) -> PinnedModel:
    return PinnedModel(job.model, pin(job.model, None).revision)


def open_store(job: Job, *, writes: bool = False) -> tuple[Store, PinnedModel]:
    if job.cache.url is None:
        raise JobError("The job has no cache. Set cache.url to a folder or bucket, and cache.domain to a name.")
    if writes and job.cache.read_only:
        raise JobError("The job has cache.read_only on. To change the cache, add --set cache.read_only=false.")
    model = pinned_model(job)
    return store_of(job, model.revision), model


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
