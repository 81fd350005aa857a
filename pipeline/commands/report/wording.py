"""Formatting of text and figures, for the page and for the terminal. `--help` imports this, so it must stay light."""

import re
from datetime import timedelta

# Control codes but tab and line feed, the marks that reorder what follows them, and halves of surrogate pairs.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CONTROL_PICTURES = 0x2400


def escape_controls(text: str) -> str:
    """`text` with a visible sign for each character that a terminal or browser would act on."""
    return _CONTROLS.sub(lambda match: _sign(ord(match[0])), text)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))


def share(value: float | None) -> str:
    """A percentage. A few rows among millions never round to 0%, nor the rest to 100%."""
    if value is None:
        return "-"
    if 0 < value < 0.01:
        return "<1%"
    if 0.99 < value < 1:
        return ">99%"
    return f"{value:.0%}"


def _sign(code: int) -> str:
    return chr(_CONTROL_PICTURES + code) if code < 0x20 else f"<U+{code:04X}>"
