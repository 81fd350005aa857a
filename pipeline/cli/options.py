"""Options that several commands share."""

import functools
import logging
import re
from collections.abc import Callable, Collection
from typing import Any

import click

from ..config.job import Job, load_job
from ..config.job_file import parse_assignment
from ..errors import listing
from .llamacpp import job_with_flags

log = logging.getLogger(__name__)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on standard output.")
address_option = click.option("--address", metavar="HOST:PORT", help="Join this Ray cluster instead of working here.")
overrides_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda context, option, assignments: dict(map(parse_assignment, assignments)),
    help="Override section.key with a YAML value; may be repeated.",
)


def _short_form(name: str, **attributes: Any) -> Callable[[Any], Any]:
    """An option for a key with one value. click would keep the last of several, and drop the others in silence."""

    def only_value(context: click.Context, option: click.Parameter, given: tuple[Any, ...]) -> Any:
        if len(set(given)) > 1:
            raise click.UsageError(f"{name} is given more than once ({listing(map(repr, given))}). Give it once.")
        return given[0] if given else None

    return click.option(name, multiple=True, callback=only_value, **attributes)


_JOB_OPTIONS = (
    click.argument("job_file", metavar="[JOB]", required=False),
    click.option(
        "--input", "inputs", multiple=True, metavar="PATH", help="Files, a folder or a glob; may be repeated."
    ),
    click.option("--exclude", multiple=True, metavar="GLOB", help="Files or folders to leave out; may be repeated."),
    _short_form("--output", metavar="PATH", help="The output folder."),
    _short_form("--model", metavar="NAME", help="A hub name, a folder or a URL."),
    _short_form("--prompt", help=r"The prompt, with {text} for the document. A typed \n is a line break."),
    _short_form("--limit", type=int, metavar="N", help="Only the first N rows."),
    click.option("--minimal-edits", is_flag=True, help="Take only the reply's small edits; all else stays as it is."),
    overrides_option,
)


def list_option(name: str, kind: type, metavar: str, description: str) -> Callable[[Any], Any]:
    """An option that takes comma-separated values, and may be repeated."""

    def split(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[Any]:
        parts = [part for text in given for part in text.replace(",", " ").split()]
        return [click.types.convert_type(kind).convert(part, option, context) for part in parts]

    return click.option(name, multiple=True, callback=split, metavar=metavar, help=description)


def takes_job(*optional: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a validated `job` in place of the job file and its overrides. `optional` is as in `load_job`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_job(load: Callable[[Collection[str]], Job], **rest: Any) -> None:
            command(job=load(optional), **rest)

        return takes_job_loader(with_job)

    return decorate


def takes_job_loader(command: Callable[..., None]) -> Callable[..., None]:
    """For a command that may need no job. Its first argument is a function from optional sections to the job."""

    @functools.wraps(command)
    def with_loader(
        job_file: str | None,
        inputs: tuple[str, ...],
        exclude: tuple[str, ...],
        output: str | None,
        model: str | None,
        prompt: str | None,
        limit: int | None,
        minimal_edits: bool,
        overrides: dict[str, Any],
        **rest: Any,
    ) -> None:
        short_forms = {
            "input.paths": list(inputs) or None,
            "input.exclude": list(exclude) or None,
            "output.path": output,
            "model.name": model,
            "prompt.user": prompt and _with_line_breaks(prompt),
            "input.limit": limit,
            "editing.minimal": minimal_edits or None,
        }
        given = {key: value for key, value in short_forms.items() if value is not None}
        for key, value in given.items():
            if overrides.get(key, value) != value:
                log.warning(f"--set {key} overrides its short form, so {value!r} is not used.")
        overrides = given | overrides

        def load(optional: Collection[str]) -> Job:
            return job_with_flags(lambda flags: load_job(job_file, overrides | flags, optional))

        command(load, **rest)

    for option in reversed(_JOB_OPTIONS):
        with_loader = option(with_loader)
    return with_loader


def _with_line_breaks(prompt: str) -> str:
    r"""`\n` is a line break and `\\n` a literal one. Other backslashes stay, for LaTeX and paths."""
    return re.sub(r"(\\?)\\n", lambda match: r"\n" if match[1] else "\n", prompt)
