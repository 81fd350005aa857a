"""The rows of a preview in a terminal: each one's verdict, its prompts, and what its rewrite changed."""

from itertools import groupby
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..commands.report.diffs import Diff, Passage, beginning, describe_changes, short_diff, show_line_breaks
from ..commands.report.wording import escape_controls
from ..errors import counted

_MAX_DIFF_CHARACTERS = 6000
_MAX_CELL_CHARACTERS = 1200
_COLUMN_WIDTH = 36  # at least
_MARGIN = "  │ "  # so that no line of a document can be mistaken for the command's own output


def show_rows(rows: list[dict[str, Any]], console: Console) -> None:
    for (file, number), group in groupby(rows, key=lambda row: (row["file"], row["row"])):
        rewrites = list(group)
        heading = Text.assemble((escape_controls(f"{file}, row {number}: "), "bold"))
        if len(rewrites) == 1:
            _show_rewrite(heading, rewrites[0], console)
        else:
            _show_side_by_side(heading, rewrites, console)
        console.print()


def _show_rewrite(heading: Text, row: dict[str, Any], console: Console) -> None:
    source, rewrite = row["source"], row["output"]
    console.print(heading + _verdict(row))
    if row["error"]:
        console.print(Text(f"  {escape_controls(row['error'])}"))
    for prompt in row.get("prompts", ()):
        _show_block("prompt", prompt, console)
    if row["reasoning"]:
        _show_block("reasoning", row["reasoning"], console)
    if rewrite is not None:
        diff = short_diff(source, rewrite, _MAX_DIFF_CHARACTERS)
        _show_diff(describe_changes(source, rewrite, diff), diff, console)
    elif source.strip():
        _show_diff("source begins", beginning(source), console)


def _show_side_by_side(heading: Text, rewrites: list[dict[str, Any]], console: Console) -> None:
    """A column for each variant, as far as the terminal is wide, and a line of the table for each sample."""
    console.print(heading + Text(counted(len(rewrites), "rewrite")))
    _show_diff("source begins", beginning(rewrites[0]["source"]), console)
    variants = [list(samples) for _, samples in groupby(rewrites, key=lambda row: row["prompt"])]
    for first, *_ in variants:
        for prompt in first.get("prompts", ()):
            _show_block(f"prompt of {first['prompt']}", prompt, console)
    across = max(1, console.width // _COLUMN_WIDTH)
    for start in range(0, len(variants), across):
        columns = variants[start : start + across]
        table = Table(expand=True, show_lines=True)
        for first, *_ in columns:
            table.add_column(Text(first["prompt"]), ratio=1, overflow="fold")
        for samples in zip(*columns, strict=True):
            table.add_row(*map(_cell, samples))
        console.print(table, soft_wrap=False)


def _cell(row: dict[str, Any]) -> Text:
    text = row["output"] or row["error"] or ""
    if len(text) > _MAX_CELL_CHARACTERS:
        text = f"{text[:_MAX_CELL_CHARACTERS]} …"
    return Text.assemble(_verdict(row), f", {counted(row['output_tokens'], 'token')}\n", escape_controls(text))


def _verdict(row: dict[str, Any]) -> Text:
    verdict = ", ".join([row["status"], *row["flags"]])
    return Text.assemble((verdict, "green" if verdict == "ok" else "yellow"))


def _show_block(title: str, text: str, console: Console) -> None:
    console.print(Text(f"  {title}"))
    for line in escape_controls(text).split("\n"):
        console.print(Text.assemble(_MARGIN, (line, "dim")))


def _show_diff(title: str, diff: Diff, console: Console) -> None:
    """Where there is more than one passage, each begins with its line number in the source."""
    width = max((len(str(part.line)) for part in diff if isinstance(part, Passage)), default=0) if diff[1:] else 0
    console.print(Text(f"  {title}"))
    for part in diff:
        if isinstance(part, Passage):
            text = _marked(part, in_colour=bool(console.color_system and not console.no_color))
            for at, line in enumerate(text.split(allow_blank=True)):
                number = f"{part.line if at == 0 else '':>{width + 2}} " if width else "  "
                console.print(Text.assemble((number, "dim"), _MARGIN.lstrip(), line))
        else:
            console.print(Text(f"{'':{width + 2}} ⋮ {part.note}", "yellow" if part.changes else "dim"))


def _marked(passage: Passage, *, in_colour: bool) -> Text:
    text = Text()
    for kind, before, after in passage.spans:
        if kind == "same":
            text.append(escape_controls(before))
            continue
        if before:
            removed = escape_controls(show_line_breaks(before))
            text.append(removed if in_colour else f"[-{removed}-]", "red strike")
        if after:
            added = escape_controls(show_line_breaks(after))
            text.append(added if in_colour else f"{{+{added}+}}", "green underline")
    return text
