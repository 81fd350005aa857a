"""The rows of a preview in a terminal: each one's verdict, its prompts, and what its rewrite changed."""

from typing import Any

from rich.console import Console
from rich.text import Text

from ..commands.report.diffs import Diff, Passage, beginning, describe_changes, short_diff, show_line_breaks
from ..commands.report.wording import escape_controls

_MAX_DIFF_CHARACTERS = 6000
_MARGIN = "  │ "  # so that no line of a document can be mistaken for the command's own output


def show_rows(rows: list[dict[str, Any]], console: Console) -> None:
    for row in rows:
        source, rewrite = row["source"], row["output"]
        verdict = ", ".join([row["status"], *row["flags"]])
        heading = Text.assemble((escape_controls(f"{row['file']}, row {row['row']}: "), "bold"))
        console.print(heading.append(verdict, "green" if verdict == "ok" else "yellow"))
        if row["error"]:
            console.print(Text(f"  {escape_controls(row['error'])}"))
        blocks = [("prompt", prompt) for prompt in row.get("prompts", ())]
        if row["reasoning"]:
            blocks.append(("reasoning", row["reasoning"]))
        for title, text in blocks:
            console.print(Text(f"  {title}"))
            for line in escape_controls(text).split("\n"):
                console.print(Text.assemble(_MARGIN, (line, "dim")))
        if rewrite is not None:
            diff = short_diff(source, rewrite, _MAX_DIFF_CHARACTERS)
            _show_diff(describe_changes(source, rewrite, diff), diff, console)
        elif source.strip():
            _show_diff("source begins", beginning(source), console)
        console.print()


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
