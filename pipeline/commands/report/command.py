"""A report from start to end."""

import os
from typing import Any

from ...errors import JobError, wrap_errors
from ...output.folder import open_run
from ...output.status import finished_statistics, summarise
from ...storage.files import Location, locate
from .examples import choose_examples
from .page import render

_MOST_EXAMPLES = 100


def write_report(output: str | os.PathLike[str], html: str | os.PathLike[str], *, examples: int = 5) -> dict[str, Any]:
    """Write one page about the run in `output`, and return what `redraft report --json` prints.

    The page shows up to `examples` rows for each flag and status. With 0 it holds no document.
    """
    if not isinstance(examples, int) or not 0 <= examples <= _MOST_EXAMPLES:
        raise JobError(f"--examples takes a whole number from 0 to {_MOST_EXAMPLES}; got {examples!r}.")
    (folder, manifest), target = open_run(output), locate(os.fspath(html))
    _require_harmless(target, locate(folder.url))
    shards = finished_statistics(folder, manifest)
    summary = summarise(folder, manifest, shards)
    chosen = choose_examples(folder, manifest, shards, examples)
    page = render(summary, manifest, shards, chosen).encode()
    with wrap_errors(JobError, f"write the report to {target.url}"):
        target.publish(page)
    return {**summary, "html": target.url, "html_bytes": len(page), "examples": sum(map(len, chosen.values()))}


def _require_harmless(target: Location, output: Location) -> None:
    if not target.path.lower().endswith((".html", ".htm")):
        raise JobError(f"--html takes a file name that ends in .html, such as report.html; got {target.url}.")
    inner = target.url.removeprefix(f"{output.url}/")
    if inner != target.url and not inner.startswith(("_", ".")):
        raise JobError(
            f"{target.url} lies in the output folder, which parquet readers could then no longer open. "
            "Put it elsewhere, or name it _report.html."
        )
