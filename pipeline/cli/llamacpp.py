"""llama.cpp's spellings of the speculation settings."""

import logging
from collections.abc import Callable
from typing import Any

import click

from ..config.job import Job

log = logging.getLogger(__name__)

_RENAMED = {"draft-simple": "draft", "draft-eagle3": "eagle3"}
# By job key: the type, and the spellings.
_FLAGS: dict[str, tuple[type, str]] = {
    "speculation.strategies": (str, "--spec-type"),
    "speculation.draft_model": (str, "--model-draft --spec-draft-model -md"),
    "speculation.n_max": (int, "--draft-max --spec-draft-n-max --draft-n --draft"),
    "speculation.n_min": (int, "--draft-min --spec-draft-n-min --draft-n-min"),
    "speculation.p_min": (float, "--draft-p-min --spec-draft-p-min"),
    "speculation.p_split": (float, "--draft-p-split --spec-draft-p-split"),
    "speculation.ngram_size_n": (int, "--spec-ngram-size-n"),
    "speculation.ngram_size_m": (int, "--spec-ngram-size-m"),
    "speculation.min_hits": (int, "--spec-ngram-min-hits"),
    "speculation.min_acceptance_rate": (float, "--min-acceptance-rate"),
    "speculation.filler_top_k": (int, "--filler-top-k"),
    "cache.lookup_static": (str, "--lookup-cache-static -lcs"),
    "cache.lookup_dynamic": (str, "--lookup-cache-dynamic -lcd"),
}
_SIZES = {"size-n": "ngram_size_n", "size-m": "ngram_size_m", "min-hits": "min_hits"}
# Flags such as --spec-ngram-mod-n-max, which set a key of one strategy alone.
_OWN_FLAGS = {
    **dict.fromkeys(("ngram-simple", "ngram-map-k", "ngram-map-k4v"), _SIZES),
    "ngram-mod": {"n-match": "ngram_size_n", "n-min": "n_min", "n-max": "n_max"},
}
_GIVEN = "redraft.llamacpp"


def llamacpp_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command doesn't receive them: `job_with_flags` puts them into its job."""
    for key, (kind, names) in reversed(_FLAGS.items()):
        command = _option(names.split(), kind, None, key)(command)
    for strategy, keys in _OWN_FLAGS.items():
        for ending, key in keys.items():
            command = _option([f"--spec-{strategy}-{ending}"], int, strategy, key)(command)
    return command


def job_with_flags(load: Callable[[dict[str, Any]], Job]) -> Job:
    """`load` takes overrides."""
    by_strategy = click.get_current_context().meta.get(_GIVEN, {})
    given = dict(by_strategy.get(None, {}))
    if typed := given.get("speculation.strategies"):
        names = typed.lower().replace(",", " ").split()
        given["speculation.strategies"] = names = [_RENAMED.get(name, name) for name in names]
        if "eagle3" in names and "draft" not in names and "speculation.draft_model" in given:
            given["speculation.eagle3_head"] = given.pop("speculation.draft_model")  # llama.cpp has one flag for both
    job = load(given)
    if "speculation.draft_model" in given and "strategies" not in job.speculation.model_fields_set:
        job = load(given | {"speculation.strategies": ["draft"]})  # as in llama.cpp, the model alone asks for it
    if not (addressed := by_strategy.keys() - {None}):
        return job
    entries = job.speculation.strategies
    for name in sorted(addressed - {entry.name for entry in entries}):
        log.warning(f"The --spec-{name} flags have no effect, since '{name}' is not among the strategies.")
    own = [entry.model_dump(exclude_unset=True) | by_strategy.get(entry.name, {}) for entry in entries]
    return load(given | {"speculation.strategies": own})


def _option(names: list[str], kind: type, strategy: str | None, key: str) -> Callable[[Any], Any]:
    def note(context: click.Context, option: click.Parameter, value: Any) -> None:
        if value is not None:
            context.meta.setdefault(_GIVEN, {}).setdefault(strategy, {})[key] = value

    return click.option(
        *names, type=kind, callback=note, expose_value=False, hidden=bool(strategy), help=f"Sets {key}."
    )
