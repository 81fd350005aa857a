"""Text and figures as a person reads them, on the page and in the terminal."""

import re
from datetime import timedelta

# Control codes but tab and line feed, the marks that reorder what follows them, and halves of surrogate pairs.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CONTROL_PICTURES = 0x2400


def inert(text: str) -> str:
    """`text` with a visible sign for each character that a terminal or browser would act on."""
    return _ACTIVE.sub(lambda match: _sign(ord(match[0])), text)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))


def share(value: float | None) -> str:
    """A few rows among millions never round to none, nor the rest to all."""
    if value is None:
        return "-"
    return "<1%" if 0 < value < 0.01 else ">99%" if 0.99 < value < 1 else f"{value:.0%}"


def _sign(code: int) -> str:
    return chr(_CONTROL_PICTURES + code) if code < 0x20 else f"<U+{code:04X}>"
