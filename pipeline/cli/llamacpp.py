"""llama.cpp's spellings of the speculation settings."""

import logging
from collections.abc import Callable
from typing import Any

import click

from ..config.job import Job
from ..config.speculation import strategy_name

log = logging.getLogger(__name__)

_STRATEGIES, _DRAFT_MODEL, _HEAD = (f"speculation.{key}" for key in ("strategies", "draft_model", "eagle3_head"))
# By job key: the type, and the spellings.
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
    default = click.option("--spec-default", is_flag=True, callback=_add_strategies, expose_value=False, hidden=True)
    types = click.option(
        "--spec-type", multiple=True, metavar="NAMES", callback=_add_strategies, expose_value=False,
        help=f"Sets {_STRATEGIES}, such as ngram-mod,draft.",
    )  # fmt: skip
    return types(default(command))


def job_with_flags(load: Callable[[dict[str, Any]], Job]) -> Job:
    """`load` takes overrides."""
    context = click.get_current_context()
    by_strategy = context.meta.get(_GIVEN, {})
    given, chains = dict(by_strategy.get(None, {})), context.params.get("strategies") or ()  # bench's own option
    compared = [strategy_name(name) for chain in chains for name in chain.split("+")]
    if compared and (unused := [name for name in given.get(_STRATEGIES, ()) if name not in compared]):
        log.warning(f"--spec-type {','.join(unused)} has no effect, since --strategies says what is compared.")
    if given.get(_DRAFT_MODEL):
        given = _with_model_placed(load, given, compared)
    job = load(given)
    if not (addressed := by_strategy.keys() - {None}):
        return job
    entries = [entry.model_dump(exclude_unset=True) for entry in job.speculation.strategies]
    names = [entry["name"] for entry in entries]
    for name in sorted(addressed - set(compared or names)):
        log.warning(f"The --spec-{name} flags have no effect, since '{name}' is not among the strategies.")
    if added := sorted(addressed & set(compared) - set(names)):  # a compared strategy takes its entry's settings
        entries = [entry for entry in entries if entry["name"] != "none"] + [{"name": name} for name in added]
    return load(given | {_STRATEGIES: [entry | by_strategy.get(entry["name"], {}) for entry in entries]})


def _with_model_placed(
    load: Callable[[dict[str, Any]], Job], given: dict[str, Any], compared: list[str]
) -> dict[str, Any]:
    """llama.cpp has one flag for a draft model and a head, and a model alone asks for `draft`."""
    speculation = load(given | {_HEAD: given[_DRAFT_MODEL]}).speculation  # which is valid either way
    names = compared or [entry.name for entry in speculation.strategies]
    if "eagle3" in names and "draft" not in names:
        return {_HEAD if key == _DRAFT_MODEL else key: value for key, value in given.items()}
    return given if "strategies" in speculation.model_fields_set else given | {_STRATEGIES: ["draft"]}


def _add_strategies(context: click.Context, option: click.Parameter, value: bool | tuple[str, ...]) -> None:
    """The flags add up, as in llama.cpp."""
    if value:
        typed = ["ngram-mod"] if isinstance(value, bool) else " ".join(value).replace(",", " ").split()
        given = context.meta.setdefault(_GIVEN, {}).setdefault(None, {})
        given[_STRATEGIES] = list(dict.fromkeys([*given.get(_STRATEGIES, ()), *map(strategy_name, typed)]))


def _option(names: list[str], kind: type, strategy: str | None, key: str) -> Callable[[Any], Any]:
    def note(context: click.Context, option: click.Parameter, value: Any) -> None:
        if value is not None:
            context.meta.setdefault(_GIVEN, {}).setdefault(strategy, {})[key] = value

    return click.option(
        *names, type=kind, callback=note, expose_value=False, hidden=bool(strategy), help=f"Sets {key}."
    )
