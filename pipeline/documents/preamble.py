"""Detects what a chat model says to its user around a rewrite: preambles, sign-offs and refusals. English only."""

import re

from rapidfuzz import fuzz

_EDGE_CHARACTERS = 200  # how much of a text's start or end is searched
_MIN_SIMILARITY = 80  # percent, for words to count as the source's own, which may have typos

_EDITED = "corrected|rewritten|revised|edited|simplified|updated|proofread|plain[- ]English"
_OPENER = re.compile(
    r"\W*+(?:(?:sure|certainly|of course|absolutely|okay|no problem)(?: thing)?[,.!]"
    r"|(?:(?:sure|great|alright|ok)\W+)?(?:(?:here|below)(?:'s| is| are)|the following is)\b"
    rf".*?\b(?:version|text|rewrite|revision|code|translation|{_EDITED})\b"
    r"|I(?:'(?:d|ll|m)| would| will| am)(?: be)? (?:happy|glad) to"
    r"|I(?:'ve| have) (?:corrected|rewritten|revised|renamed|fixed|made the)"
    rf"|(?:the |your |in )?(?:{_EDITED})\b.{{0,40}}?(?::|\bis\b))",
    re.IGNORECASE,
)
_ANNOUNCEMENT = re.compile(
    r"\W*+(?:(?:sure|great|alright|ok)\W+)?(?:here|below)(?:'s| is| are| it is| you go)\b(.*?):", re.IGNORECASE
)
_SIGN_OFF = re.compile(
    r"^(?:I hope (?:this|that) helps|Let me know if you(?:'d| would| need| have| want))", re.MULTILINE
)
_UNABLE = r"I(?: can't| can ?not| won't| will not|(?:'m| am) (?:unable|not able) to)"
_REFUSAL = re.compile(
    r"As an (?:AI|artificial intelligence)\b|As a (?:large )?language model"
    rf"|(?:I(?:'m| am) (?:sorry|afraid)|I apologi[sz]e|^Sorry)(?: for [^.!?\n]{{1,40}})?,? (?:but )?"
    rf"(?:{_UNABLE}|I do(?:n't| not)|as an?)\b|I(?:'m sorry| am sorry| apologi[sz]e), but (?:I|as)\b"
    rf"|{_UNABLE} (?:help|assist|comply|fulfill?|provide|rewrite|do that|(?:do|process|complete) this)"
    r"|I must decline|^Please provide the (?:text|document)"
)


def has_preamble(source: str, rewrite: str) -> bool:
    """Whether the rewrite starts with a preamble or ends with a sign-off that the source doesn't have."""
    start = _straight_quotes(rewrite[:_EDGE_CHARACTERS])
    source_start = source[:_EDGE_CHARACTERS]
    if opener := _OPENER.match(start) or _announcement(start, source_start):
        words = _letters(opener[0])
        if fuzz.ratio(words, _letters(source_start)[: len(words)]) < _MIN_SIMILARITY:
            return True
    sign_off = _SIGN_OFF.search(_straight_quotes(rewrite[-_EDGE_CHARACTERS:]))
    return _is_new(sign_off, source[-2 * _EDGE_CHARACTERS :])


def has_refusal(source: str, rewrite: str) -> bool:
    refusal = _REFUSAL.search(_straight_quotes(rewrite[:_EDGE_CHARACTERS]))
    return _is_new(refusal, source[: 2 * _EDGE_CHARACTERS])


def _announcement(start: str, source: str) -> re.Match[str] | None:
    """An opening such as 'Here are the rules:', unless the source introduces the same subject."""
    match = _ANNOUNCEMENT.match(start)
    if match is None:
        return None
    subject = set(re.findall(r"\w{4,}", match[1].lower()))
    if subject and ":" in source and all(word in source.lower() for word in subject):
        return None
    return match


def _is_new(match: re.Match[str] | None, source: str) -> bool:
    """Whether the rewrite has a match, and the source has nothing like it."""
    if match is None or match.re.search(_straight_quotes(source)):
        return False
    words = _letters(match[0])
    return fuzz.partial_ratio(words, _letters(source).ljust(len(words) + 1)) < _MIN_SIMILARITY


def _straight_quotes(text: str) -> str:
    return text.replace("\u2019", "'")


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.lower()).replace("okay", "ok")
