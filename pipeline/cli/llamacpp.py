"""llama.cpp's command-line flags for speculative decoding, translated into job keys."""

import logging
from collections.abc import Callable
from typing import Any

import click

from ..config.job import Job
from ..config.speculation import LLAMACPP_FLAGS, strategy_name

log = logging.getLogger(__name__)

_STRATEGIES = "speculation.strategies"
_DRAFT_MODEL = "speculation.draft_model"
_EAGLE3_HEAD = "speculation.eagle3_head"

# By job key: the type of its value, and the flags that set it.
_FLAGS: dict[str, tuple[type, str]] = {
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
# Flags such as --spec-ngram-mod-n-max, which set a key of one strategy alone.
_STRATEGY_FLAGS = {name: flags for name, flags in LLAMACPP_FLAGS.items() if name.startswith("ngram")}
_META_KEY = "redraft.llamacpp"  # in click's `Context.meta`

_Loader = Callable[[dict[str, Any]], Job]  # loads the job with these overrides


def llamacpp_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command. It doesn't receive them as arguments: `job_with_flags` puts them into its job."""
    for key, (kind, names) in reversed(_FLAGS.items()):
        command = _option(names.split(), kind, None, key)(command)
    for strategy, keys in _STRATEGY_FLAGS.items():
        for key, suffix in keys.items():
            command = _option([f"--spec-{strategy}-{suffix}"], int, strategy, key)(command)
    spec_default = click.option(
        "--spec-default", is_flag=True, callback=_add_strategies, expose_value=False, hidden=True
    )
    spec_type = click.option(
        "--spec-type",
        multiple=True,
        metavar="NAMES",
        callback=_add_strategies,
        expose_value=False,
        help=f"Sets {_STRATEGIES}, such as ngram-mod,draft.",
    )
    return spec_type(spec_default(command))


def job_with_flags(load: _Loader) -> Job:
    """Load the job, with the flags of the current command as overrides."""
    context = click.get_current_context()
    by_strategy = context.meta.get(_META_KEY, {})
    overrides = dict(by_strategy.get(None, {}))
    chains = context.params.get("strategies") or ()  # the --strategies of `redraft bench`
    compared = [strategy_name(name) for chain in chains for name in chain.split("+")]
    unused = [name for name in overrides.get(_STRATEGIES, ()) if name not in compared]
    if compared and unused:
        log.warning(f"--spec-type {','.join(unused)} has no effect, since --strategies says what is compared.")
    if overrides.get(_DRAFT_MODEL):
        overrides = _assign_draft_model(load, overrides, compared)
    job = load(overrides)

    with_own_flags = by_strategy.keys() - {None}
    if not with_own_flags:
        return job
    entries = [entry.model_dump(exclude_unset=True) for entry in job.speculation.strategies]
    names = [entry["name"] for entry in entries]
    for name in sorted(with_own_flags - set(compared or names)):
        log.warning(f"The --spec-{name} flags have no effect, since '{name}' is not among the strategies.")
    # A compared strategy takes its settings from its entry in the job, so it needs one.
    if missing := sorted((with_own_flags & set(compared)) - set(names)):
        entries = [entry for entry in entries if entry["name"] != "none"]
        entries += [{"name": name} for name in missing]
    entries = [entry | by_strategy.get(entry["name"], {}) for entry in entries]
    return load(overrides | {_STRATEGIES: entries})


def _assign_draft_model(load: _Loader, overrides: dict[str, Any], compared: list[str]) -> dict[str, Any]:
    """In llama.cpp, --model-draft names a draft model or an EAGLE-3 head. Without a strategy it implies `draft`."""
    # With both keys set, the job is valid whichever of the two its strategies need.
    speculation = load(overrides | {_EAGLE3_HEAD: overrides[_DRAFT_MODEL]}).speculation
    names = compared or [entry.name for entry in speculation.strategies]
    if "eagle3" in names and "draft" not in names:
        return {_EAGLE3_HEAD if key == _DRAFT_MODEL else key: value for key, value in overrides.items()}
    if "strategies" in speculation.model_fields_set:
        return overrides
    return overrides | {_STRATEGIES: ["draft"]}


def _add_strategies(context: click.Context, option: click.Parameter, value: bool | tuple[str, ...]) -> None:
    """--spec-type and --spec-default add up, as in llama.cpp."""
    if not value:
        return
    typed = ["ngram-mod"] if isinstance(value, bool) else " ".join(value).replace(",", " ").split()
    overrides = _flag_values(context, None)
    overrides[_STRATEGIES] = list(dict.fromkeys([*overrides.get(_STRATEGIES, ()), *map(strategy_name, typed)]))


def _option(names: list[str], kind: type, strategy: str | None, key: str) -> Callable[[Any], Any]:
    def store(context: click.Context, option: click.Parameter, value: Any) -> None:
        if value is not None:
            _flag_values(context, strategy)[key] = value

    return click.option(
        *names, type=kind, callback=store, expose_value=False, hidden=bool(strategy), help=f"Sets {key}."
    )


def _flag_values(context: click.Context, strategy: str | None) -> dict[str, Any]:
    """What the flags have set so far for one strategy, or with None for the whole job."""
    return context.meta.setdefault(_META_KEY, {}).setdefault(strategy, {})
