"""Tells texts that only look like Markdown from those that are. A row has no file name to say so."""

import textwrap

import regex

_SAMPLE = 1 << 16  # characters; a text's start shows what it is

# Not indented, no comment, and no lead-in such as "for example:", which both prose and programs have.
_MARGIN_LINE = regex.compile(r"^(?!#|//|/\*|--|[a-z ]++:\n\n)\S.*", regex.MULTILINE)
_STATEMENT = regex.compile(
    r"""(?x)
    (?:async\ )?def\ \w+\( | class\ \w+(?:[(:]|\ [{<]) | import\ [\w.]+(?:\ as\ \w+)?[,;]?$ | from\ [\w.]+\ import\b
    | @[\w.]+(?:\(|$) | (?:(?:const|let|var)\ )?[A-Za-z_$][\w.\[\]]*+\ ?[-+:]?=\ ?[^\s=]++(?!\ \p{L}+\ \p{L}+\b)
    | (?:if|elif|for|while|with)\ .*[\w)\]]:$ | [a-zA-Z][\w.]*+\(.*\)[;:]?$ | [a-z][\w.-]*+:(?:\ \S++)?$
    | (?:SELECT|UPDATE\ \S+\ SET|INSERT\ INTO|DELETE\ FROM|CREATE\ TABLE|ALTER\ TABLE)\b
    | [\[{]++\s*+"[^"]*+"\s*+[:,] | (?:\[|[{}][\])]*+|\)++)[;,]?$ | .*(?:\ \{|\w\([^()]*+\)++;)$
    """
)
_MARKDOWN_ONLY = regex.compile(r"^[ \t>]*+(?:```|~~~)|^<[A-Z][a-z]|\A---$", regex.MULTILINE)
_MARKDOWN_SIGN = regex.compile(r"^#{1,6} \S|^[ \t>]*+```|\]\([^\s()]++\)|`[^`'\n]++`", regex.MULTILINE)
_INDENTED_SENTENCE = regex.compile(
    r"""(?mx)
    (?(DEFINE)(?P<word>["'(\p{Pi}]?[\p{L}\d$€£][\p{L}\p{M}\d'\u2019-]*+(?:[.,]\d++)*+["')\p{Pf}%]?[,;:]?))
    ^(?:\ {4}|\ {0,3}\t)[ \t]*+
    (?: (?:(?:\(?\w{1,4}[.)]|\d[\d.]*+|[-*•])[ \t]++)?
        (?: (?=["\p{Pi}]?\p{Lu}\P{Lu}|\p{Lo}) (?:(?&word)\.?\ ++){2} (?&word) (?:[.!?]|\ ++(?&word))
          | (?:(?&word)\ ++){3,7}+ (?&word) (?:[.!?]|(?<=[,;]))\ *+$
          | (?:(?&word)\ ++){8} )
      | \p{Lu}\p{Ll}++,?(?:\ (?&word))++[.!?]?\ *+$
      | \(\w{1,4}\)[ \t]++(?&word)\ (?&word)
      | [\p{Lo}\p{Lm}\p{M}\d\u3001\uff0c]{6,}+\p{STerm} )
    """
)


def is_program(text: str) -> bool:
    """Whether it is source code or data: a third of the lines at its margin are statements."""
    sample = text[:_SAMPLE]
    if sample.startswith("#!"):
        return True
    lines = _MARGIN_LINE.findall(sample) or _MARGIN_LINE.findall(textwrap.dedent(sample))
    statements = sum(1 for line in lines if _STATEMENT.match(line[:200].rstrip()))
    return 3 * statements >= len(lines) and statements > 0 and not _MARKDOWN_ONLY.search(sample)


def indents_prose(text: str) -> bool:
    """Whether it is plain text with indented paragraphs, as contracts and letters often are."""
    if "    " not in text and "\t" not in text:
        return False
    return not _MARKDOWN_SIGN.search(text, 0, _SAMPLE) and bool(_INDENTED_SENTENCE.search(text))
