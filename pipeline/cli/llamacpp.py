"""llama.cpp's spellings of the speculation settings."""

from collections.abc import Callable
from typing import Any

import click

from ..config.job import Job

_RENAMED = {"draft-simple": "draft", "draft-eagle3": "eagle3"}
_SIZED = ("simple", "map-k", "map-k4v")
# By job key: the type, the spellings that the help shows, and the others.
_FLAGS: dict[str, tuple[type, str, list[str]]] = {
    "speculation.strategies": (str, "--spec-type", []),
    "speculation.draft_model": (str, "--model-draft --spec-draft-model -md", []),
    "speculation.n_max": (int, "--draft-max --spec-draft-n-max", ["--draft", "--draft-n", "--spec-ngram-mod-n-max"]),
    "speculation.n_min": (int, "--draft-min --spec-draft-n-min", ["--draft-n-min", "--spec-ngram-mod-n-min"]),
    "speculation.p_min": (float, "--draft-p-min --spec-draft-p-min", []),
    "speculation.p_split": (float, "--draft-p-split --spec-draft-p-split", []),
    "speculation.ngram_size_n": (
        int,
        "--spec-ngram-size-n",
        ["--spec-ngram-mod-n-match", *(f"--spec-ngram-{kind}-size-n" for kind in _SIZED)],
    ),
    "speculation.ngram_size_m": (int, "--spec-ngram-size-m", [f"--spec-ngram-{kind}-size-m" for kind in _SIZED]),
    "speculation.min_hits": (int, "--spec-ngram-min-hits", [f"--spec-ngram-{kind}-min-hits" for kind in _SIZED]),
    "speculation.min_acceptance_rate": (float, "--min-acceptance-rate", []),
    "speculation.filler_top_k": (int, "--filler-top-k", []),
    "cache.lookup_static": (str, "--lookup-cache-static -lcs", []),
    "cache.lookup_dynamic": (str, "--lookup-cache-dynamic -lcd", []),
}
_GIVEN = "redraft.llamacpp"


def llamacpp_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command doesn't receive them: `job_with_flags` puts them into its job."""
    for key, (kind, shown, others) in reversed(_FLAGS.items()):

        def note(context: click.Context, option: click.Parameter, value: Any, key: str = key) -> None:
            if value is not None:
                context.meta.setdefault(_GIVEN, {})[key] = value

        for names in filter(None, [shown.split(), others]):
            hidden, description = names is others, f"Sets {key}."
            option = click.option(*names, type=kind, callback=note, expose_value=False, hidden=hidden, help=description)
            command = option(command)
    return command


def job_with_flags(load: Callable[[dict[str, Any]], Job]) -> Job:
    """`load` takes overrides."""
    given = dict(click.get_current_context().meta.get(_GIVEN, {}))
    if typed := given.get("speculation.strategies"):
        names = typed.lower().replace(",", " ").split()
        given["speculation.strategies"] = names = [_RENAMED.get(name, name) for name in names]
        if "eagle3" in names and "draft" not in names and "speculation.draft_model" in given:
            given["speculation.eagle3_head"] = given.pop("speculation.draft_model")  # llama.cpp has one flag for both
    job = load(given)
    if "speculation.draft_model" in given and "strategies" not in job.speculation.model_fields_set:
        return load(given | {"speculation.strategies": ["draft"]})  # as in llama.cpp, the model alone asks for it
    return job
