"""What a chat model says to its user, rather than as part of the document. In English."""

import re

from rapidfuzz import fuzz

_EDGE = 200  # characters at a text's start or end in which such words are looked for
_ALIKE = 80  # percent; the source may say the same with typos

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
    """Or a sign-off."""
    start, own = _plain(rewrite[:_EDGE]), source[:_EDGE]
    if opener := _OPENER.match(start) or _announcement(start, own):
        words = _letters(opener[0])
        if fuzz.ratio(words, _letters(own)[: len(words)]) < _ALIKE:
            return True
    return _is_new(_SIGN_OFF.search(_plain(rewrite[-_EDGE:])), source[-2 * _EDGE :])


def has_refusal(source: str, rewrite: str) -> bool:
    return _is_new(_REFUSAL.search(_plain(rewrite[:_EDGE])), source[: 2 * _EDGE])


def _announcement(start: str, source: str) -> re.Match[str] | None:
    """'Here are the rules:' is the document's own where the source introduces rules."""
    said = _ANNOUNCEMENT.match(start)
    subject = set(re.findall(r"\w{4,}", said[1].lower())) if said else set()
    return None if subject and ":" in source and all(word in source.lower() for word in subject) else said


def _is_new(said: re.Match[str] | None, source: str) -> bool:
    if said is None or said.re.search(_plain(source)):
        return False
    words = _letters(said[0])
    return fuzz.partial_ratio(words, _letters(source).ljust(len(words) + 1)) < _ALIKE


def _plain(text: str) -> str:
    return text.replace("\u2019", "'")


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.lower()).replace("okay", "ok")
