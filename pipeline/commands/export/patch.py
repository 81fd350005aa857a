"""Unified diffs that `git apply` takes. They are bytes, since each file keeps its own encoding."""

import io
import re
from collections.abc import Iterator, Sequence

from ...documents.lines import Block, align

_CONTEXT = 3  # lines
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f\x7f]')


def file_diff(folder: str, name: str, before: bytes, after: bytes) -> bytes:
    """The diff of the file `name`, to be applied in `folder`."""
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()  # only a line feed ends a line
    hunks = _hunks([block for block in align(old, new) if not block.is_same])
    return _header(folder, name) + b"".join(line for hunk in hunks for line in _hunk_lines(hunk, old, new))


def _header(folder: str, name: str) -> bytes:
    """Without a `diff --git` line, after which git would start paths at the repository's top, and skip ours."""
    old, new = f"a/{name}", f"b/{name}"
    # In a repository's folder docs/, git takes a/docs/x.md for its own x.md. It doesn't guess so if the two names
    # disagree on how many folders to strip, and then goes by the new name.
    steps = folder.split("/")
    endings = tuple("/".join([*steps[start:], ""]) for start in range(1, len(steps)))
    if name.startswith(endings) or new.startswith(endings):
        old = name.rpartition("/")[2]
    return f"--- {_quoted(old)}\n+++ {_quoted(new)}\n".encode(errors="surrogateescape")


def _quoted(path: str) -> str:
    if _NEEDS_ESCAPE.search(path):
        return '"' + _NEEDS_ESCAPE.sub(lambda match: f"\\{ord(match[0]):03o}", path) + '"'
    return f"{path}\t" if " " in path else path  # the tab keeps the name's end from being read as a date


def _hunks(changes: Sequence[Block]) -> list[list[Block]]:
    """The changes, in groups whose contexts touch."""
    hunks: list[list[Block]] = []
    for change in changes:
        last = hunks[-1][-1] if hunks else None
        if last is None or change.old.start - last.old.stop > 2 * _CONTEXT:
            hunks.append([change])
        elif change.old.start > last.old.stop:
            hunks[-1].append(change)
        else:
            hunks[-1][-1] = Block(False, range(last.old.start, change.old.stop), range(last.new.start, change.new.stop))
    return hunks


def _hunk_lines(changes: Sequence[Block], old: Sequence[bytes], new: Sequence[bytes]) -> Iterator[bytes]:
    first, last = changes[0], changes[-1]
    lead, trail = min(_CONTEXT, first.old.start), min(_CONTEXT, len(old) - last.old.stop)
    old_span = range(first.old.start - lead, last.old.stop + trail)
    new_span = range(first.new.start - lead, last.new.stop + trail)
    yield f"@@ -{old_span.start + 1},{len(old_span)} +{new_span.start + 1},{len(new_span)} @@\n".encode()
    done = old_span.start
    for change in changes:
        yield from _marked(b" ", old[done : change.old.start])
        yield from _marked(b"-", old[change.old.start : change.old.stop])
        yield from _marked(b"+", new[change.new.start : change.new.stop])
        done = change.old.stop
    yield from _marked(b" ", old[done : old_span.stop])


def _marked(mark: bytes, lines: Sequence[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line if line.endswith(b"\n") else mark + line + b"\n\\ No newline at end of file\n"
