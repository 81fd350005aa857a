"""A stretch of text as a list of words, and what stands between them."""

import unicodedata
from typing import NamedTuple

import regex

# Scripts that are written without spaces. Each of their characters counts as a word.
_UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}\xad\u200c\u200d]--{_UNSPACED_SCRIPT}]"  # or digit, of any other script

_WORD = regex.compile(rf"{_UNSPACED_SCRIPT}\p{{M}}*+|{LETTER}++(?:['\u2019]{LETTER}++)*+", regex.V1)
_UNSPACED = regex.compile(_UNSPACED_SCRIPT)
_ORDINARY = regex.compile(r"\p{L}[\p{Ll}\p{Lo}\p{Lm}\p{M}'\u200c\u200d]*+")  # no digit, and no capital inside
# What makes a word part of a path, an address, an option or a name in code.
_CODE_BEFORE = regex.compile(rf"(?<=[\\/@$%#=&<^+]|{LETTER}[.:_]++|(?<!\S)[-.]++|\d-)", regex.V1)
_CODE_AFTER = regex.compile(rf"[\\/@=(]|[.:_]++{LETTER}|-\d", regex.V1)
_WITHIN_A_WORD = regex.compile(rf"(?<={LETTER}['\u2019]?)(?=['\u2019]?{LETTER})", regex.V1)


class Word(NamedTuple):
    text: str  # with straight apostrophes and composed accents, so that neither makes a difference
    start: int
    stop: int


class Passage:
    """Its words are named by their index, and their offsets are into all of `text`."""

    def __init__(self, text: str, start: int = 0, stop: int | None = None) -> None:
        self.text = text
        self._start = start
        self._stop = stop
        self.words = [
            Word(unicodedata.normalize("NFC", word[0]).replace("\u2019", "'"), *word.span())
            for word in _WORD.finditer(text, start, stop)
        ]

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, at: int) -> Word:
        return self.words[at]

    def texts(self, some: range | None = None) -> list[str]:
        return [word.text for word in (self.words if some is None else self.words[some.start : some.stop])]

    def before(self, at: int) -> str:
        """What stands between this word and the one before. The index may be one past the last word."""
        start = self[at - 1].stop if at else self._start
        return self.text[start : self[at].start if at < len(self) else self._stop]

    def is_plain(self, at: int) -> bool:
        """Whether this is a whole word of prose, and no number, acronym or part of an identifier."""
        word, start, stop = self[at]
        if is_unspaced(word):
            return True
        is_code = _CODE_BEFORE.match(self.text, start) or _CODE_AFTER.match(self.text, stop)
        is_fragment = _WITHIN_A_WORD.match(self.text, start) or _WITHIN_A_WORD.match(self.text, stop)
        return bool(_ORDINARY.fullmatch(word)) and not is_code and not is_fragment

    def phrase(self, some: range) -> str | None:
        """These words on one line, or None unless they are plain words with only spaces or hyphens between them."""
        joints = [" " if joint.isspace() else joint for joint in map(self.before, some[1:])]
        if not all(map(self.is_plain, some)) or set(joints) - {"", " ", "-"}:
            return None
        return "".join(joint + word for joint, word in zip(["", *joints], self.texts(some), strict=True))


def is_unspaced(word: str) -> bool:
    return bool(_UNSPACED.match(word))
