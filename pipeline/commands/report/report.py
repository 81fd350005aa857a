"""The command: read a run's statistics and examples, and render them as one HTML page."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import jinja2
from markupsafe import Markup

from ...errors import JobError, counted, wrap_errors
from ...output.folder import open_run
from ...output.manifest import Manifest
from ...output.stats import BREAKDOWNS, PHASES, ShardStats
from ...output.status import finished_statistics, summarise
from ...rewrite.completion import CUT, add_up
from ...storage.files import Location, locate
from ..lineage import Lineage
from .charts import by_shard, timeline
from .diffs import Fold, show_line_breaks
from .edits import CommonEdit, EditTally, commonest_edits, count_edits
from .examples import SAMPLE, Example, Topic, choose_examples
from .variants import VariantFigures, compare_variants
from .wording import duration, escape_controls, share

_MAX_EXAMPLES = 100
_MAX_SETTING_CHARACTERS = 4000


def write_report(output: str | os.PathLike[str], html: str | os.PathLike[str], *, examples: int = 5) -> dict[str, Any]:
    """Write one page about the run in `output`, and return what `redraft report --json` prints.

    The page shows up to `examples` rows for each flag and status. With 0 it holds no document.
    """
    if not isinstance(examples, int) or not 0 <= examples <= _MAX_EXAMPLES:
        raise JobError(f"--examples takes a whole number from 0 to {_MAX_EXAMPLES}; got {examples!r}.")
    folder, manifest = open_run(output)
    target = locate(os.fspath(html))
    _require_safe_target(target, locate(folder.url))
    shards = finished_statistics(folder, manifest)
    summary = summarise(folder, manifest, shards)
    settings = manifest.settings[0]
    tally = count_edits(folder, settings.column, sorted(shards)) if settings.decisive["editing.minimal"] else None
    lineage = Lineage(folder, manifest)
    commonest = commonest_edits(lineage, tally) if tally and examples else []
    chosen = choose_examples(lineage, shards, examples, tally.shards_edited if tally else ())
    variants = compare_variants(lineage.last, sorted(shards))
    page = render(summary, lineage, shards, chosen, tally, commonest, variants).encode()
    with wrap_errors(JobError, f"write the report to {target.url}"):
        target.publish(page)
    return {**summary, "html": target.url, "html_bytes": len(page), "examples": len(_first_topics(chosen))}


def _require_safe_target(target: Location, output: Location) -> None:
    if not target.path.lower().endswith((".html", ".htm")):
        raise JobError(f"--html takes a file name that ends in .html, such as report.html; got {target.url}.")
    inner = target.url.removeprefix(f"{output.url}/")
    if inner != target.url and not inner.startswith(("_", ".")):
        raise JobError(
            f"{target.url} lies in the output folder, which parquet readers could then no longer open. "
            "Put it elsewhere, or name it _report.html."
        )


def render(
    summary: Mapping[str, Any],
    lineage: Lineage,
    shards: Mapping[int, ShardStats],
    examples: Mapping[Topic, list[Example]],
    tally: EditTally | None = None,
    commonest: Sequence[CommonEdit] = (),
    variants: Mapping[str, VariantFigures] | None = None,
) -> str:
    manifest = lineage.last.manifest
    every = shards.values()
    planned = len(manifest.shards)
    ended = max((stats.finished_at for stats in every), default=None)
    return _template(lineage.first.manifest).render(
        run=summary,
        name=summary["output"].rstrip("/").rpartition("/")[2],
        model=manifest.job["model"]["name"],
        devices=sorted({stats.device.partition(":")[0] for stats in every}),
        ended=datetime.fromtimestamp(ended, UTC) if ended else None,
        counts_flags=all(stats.rows_by_flag is not None for stats in every),
        timeline=timeline(every),
        speed=by_shard(shards, planned, "output_tokens", "seconds"),
        acceptance=by_shard(shards, planned, "accepted_tokens", "drafted_tokens"),
        drafts={name: add_up(getattr(stats, name) for stats in every) for name in BREAKDOWNS},
        phases={phase: sum(stats.seconds_by_phase.get(phase, 0.0) for stats in every) for phase in PHASES},
        settings=_settings_tables(manifest),
        examples=examples,
        first_topics=_first_topics(examples),
        tally=tally,
        commonest=commonest,
        variants=variants,
        rewrites=len(manifest.rewrites),
    )


def _first_topics(examples: Mapping[Topic, list[Example]]) -> dict[str, Topic]:
    """By a row's anchor, the topic under which it is shown. Its other topics link there."""
    return {row.anchor: topic for topic in reversed(list(examples)) for row in examples[topic]}


def _template(manifest: Manifest) -> jinja2.Template:
    """`manifest` is that of the run whose input files the page names."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_value,
    )
    documents = {file.name for file in manifest.files if file.format == "text"}
    environment.globals |= {"cut_statuses": CUT, "sample": SAMPLE, "documents": documents}
    environment.tests["fold"] = lambda part: isinstance(part, Fold)
    environment.filters |= {
        "brief": lambda count: f"{count:,}" if count < 10**7 else f"{count / 10**6:,.0f} M",
        "counted": counted,
        "duration": duration,
        "show_line_breaks": show_line_breaks,
        "share": share,
        "number": lambda value: "-" if value is None else f"{value:,.0f}",
        "percent": lambda part, whole: f"{100 * part / (whole or 1):.2f}%",
    }
    return environment.get_template("report.html")


def _escape_value(value: Any) -> Any:
    """Applied to everything that the template prints. Markup is the template's own output."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape_controls(value)
    return value


def _settings_tables(manifest: Manifest) -> dict[str, dict[str, str]]:
    """The tables by heading. That of a retry's settings has only what differs from the first."""
    first, *later = (settings.decisive for settings in manifest.settings)
    given = {f"{name}.{key}": value for name, section in manifest.job.items() for key, value in section.items()}
    tables = {
        "What decides the text": {key: value for key, value in first.items() if value is not None},
        "The job's other keys": {key: value for key, value in given.items() if first.get(key) is None},
    }
    for number, decisive in enumerate(later, 1):
        changed = {key: value for key, value in decisive.items() if value != first.get(key)}
        tables[f"Changed in settings {number}"] = changed
    return {heading: dict(_setting_rows(table)) for heading, table in tables.items()}


def _setting_rows(table: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each variant has a row of its own, where it reads as it was typed."""
    for key, value in table.items():
        if key == "prompt.variants" and value:
            yield from ((f"{key}.{name}", _format_setting(prompt)) for name, prompt in value.items())
        else:
            yield key, _format_setting(value)


def _format_setting(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SETTING_CHARACTERS else f"{text[:_MAX_SETTING_CHARACTERS]}…"
