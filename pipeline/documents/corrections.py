"""Whether other words are a correction of some words, or say something else. All words are in lower case.

There is no dictionary, so the rules go by how alike two spellings are, in any alphabet.
"""

import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import regex
from rapidfuzz.distance import OSA, Indel, Prefix

from . import lexicon
from .passage import is_unspaced

Kind = Literal["spelling", "variant", "grammar"]  # a variant is right too, in another country

_ACCENTS = regex.compile(r"[\u0300-\u036f]")
_NEGATED = regex.compile(r"n't$|^n'|^(?:ca|wo|do|does|did|is|are|was|were|has|have|had|could|should|would|must)nt$")
_NUMBER_ENDING = regex.compile(r"(?:s|ths?)$")
_LONG_WORD = 6  # letters; shorter words are too often one letter away from another word
_LONGEST_ENDING = 3


def correction(old: Sequence[str], new: Sequence[str]) -> Kind | None:
    """For words that take the place of others. Neither side is empty."""
    if len(old) == len(new) == 1:
        return _of_one_word(old[0], new[0])
    if is_unspaced(old[0]) or "".join(old) != "".join(new):
        return None
    # Split or joined, though "now here" isn't "nowhere", nor "not able" "notable".
    return "spelling" if sum(map(is_negation, old)) == sum(map(is_negation, new)) else None


def is_small_word(word: str) -> bool:
    return word in lexicon.SMALL_WORDS or (is_unspaced(word) and not is_weighty(word))


def is_negation(word: str) -> bool:
    return word in lexicon.NEGATIONS or bool(_NEGATED.search(word))


def is_number(word: str) -> bool:
    return word in lexicon.NUMBERS or _NUMBER_ENDING.sub("", word) in lexicon.NUMBERS or word.isnumeric()


def is_weighty(word: str) -> bool:
    return is_negation(word) or is_number(word)


def is_slip(old: str, new: str) -> bool:
    """Whether only the fingers can have made `old` of `new`: letters swapped or doubled, or lost from a long word."""
    if old[0] != new[0] or old.startswith(new) or new.startswith(old):
        return False
    has_lost_one = len(new) >= _LONG_WORD and len(old) == len(new) - 1 and Indel.distance(old, new) == 1
    is_swapped = sorted(old) == sorted(new) and OSA.distance(old, new) == 1
    return has_lost_one or is_swapped or (len(new) >= _LONG_WORD and _outline(old) == _outline(new))


def _of_one_word(old: str, new: str) -> Kind | None:
    if old.replace("'", "") == new.replace("'", ""):
        return "spelling"
    if any({old, new} <= group for group in lexicon.FORMS):
        return "grammar"
    if is_weighty(old):
        return "spelling" if is_negation(old) and is_negation(new) and len(old) > 4 and is_slip(old, new) else None
    if is_weighty(new):
        return "spelling" if is_slip(old, new) else None
    if _are_opposed(old, new):
        return None
    if is_unspaced(old) or is_unspaced(new):  # a wrong character sounds like the right one, which can't be seen here
        return "grammar" if is_unspaced(old) and is_unspaced(new) else None
    if _american(old) == new or _american(new) == old:
        return "variant"
    if _differ_in_ending(old, new):
        return "grammar"
    if not _are_spelled_alike(old, new):
        return None
    return "grammar" if old in lexicon.COMMON else "spelling"


def _american(word: str) -> str:
    for british, american in lexicon.BRITISH_SPELLINGS.items():
        word = regex.sub(british, american, word)
    return word


def _differ_in_ending(old: str, new: str) -> bool:
    stem = Prefix.similarity(old, new)
    shorter, longer = sorted((len(old) - stem, len(new) - stem))
    is_swapped = sorted(old) == sorted(new)
    return stem >= max(3, shorter + 2) and longer <= min(stem, _LONGEST_ENDING) and not is_swapped


def _are_spelled_alike(old: str, new: str) -> bool:
    if OSA.distance(old, new) == 1 and max(len(old), len(new)) > 1:
        return True
    old_outline, new_outline = _outline(old), _outline(new)
    if old_outline == new_outline:
        return True
    if min(len(old), len(new)) < _LONG_WORD - 1 or old_outline[0] != new_outline[0]:
        return False
    most = 3 if min(len(old), len(new)) > _LONG_WORD else 2
    return Indel.distance(old_outline, new_outline) <= most or sorted(old_outline) == sorted(new_outline)


def _outline(word: str) -> str:
    """Without accents and doubled letters, which are what people most often get wrong."""
    bare = _ACCENTS.sub("", unicodedata.normalize("NFD", word)).replace("ß", "ss")
    return "".join(letter for letter, _ in groupby(bare)) or word


def _are_opposed(old: str, new: str) -> bool:
    if any({old, new} <= group for group in lexicon.CONTRASTS):
        return True
    shorter, longer = sorted((old, new), key=len)
    if len(shorter) > 3 and longer.removesuffix(shorter) in lexicon.NEGATING_PREFIXES:
        return True
    return _is_opposite(old, new) or _is_opposite(new, old)


def _is_opposite(word: str, other: str) -> bool:
    """As "export" is of "import", and "lessee" of "lessor"."""
    starts = (b + word.removeprefix(a) for a, b in lexicon.OPPOSED_STARTS if word.startswith(a))
    ends = (word.removesuffix(a) + b for a, b in lexicon.OPPOSED_ENDS if word.endswith(a))
    return other in starts or other in ends
