"""Patterns for the markup that CommonMark takes for text. Each gives up early, so that a search stays linear."""

import re


def _braces(depth: int) -> str:
    """Balanced braces within one paragraph."""
    inner = f"|{_braces(depth - 1)}" if depth else ""
    return rf"\{{(?:[^{{}}\n]++|\n(?![ \t]*+\n){inner})*+\}}"


def _between(opening: str, closing: str) -> str:
    return rf"{opening}(?:(?!{opening})[\s\S])*?{closing}"


_BRACES = _braces(5)
_IN_PARAGRAPH = r"\n(?![ \t]*+\n)"
_URL_PART = r"""[^\s<>()\[\]"`\0\u3000-\u303f\uff00-\uffef]"""

# Of HTML or MDX, whose attributes may be expressions.
TAG = re.compile(
    rf"""(?:</?>|</?[A-Za-z][\w.:-]*+(?:\s++(?:[\w:@.-]++(?:\s*+=\s*+(?:"[^"]*+"|'[^']*+'|{_BRACES}|[^\s"'<>{{]++))?"""
    rf"|{_BRACES}))*+\s*+/?>)"
)

# By kind, in the order in which they are looked for: a sign that the text must hold, and the pattern.
PATTERNS = {
    kind: [(sign, re.compile(pattern)) for sign, pattern in patterns]
    for kind, patterns in {
        "html": [
            ("<!--", _between("<!--", "-->")),
            ("</", r"(?i)<(script|style|pre|code|kbd|samp|textarea)[\s>](?:(?!<\1[\s>])[\s\S])*?</\1\s*>"),
            ("<", TAG.pattern),
        ],
        "math": [
            ("$$", rf"\$\$(?:[^$\0\n]|\$(?!\$)|{_IN_PARAGRAPH})++\$\$"),
            # Pandoc's rule, which leaves prices alone.
            ("$", rf"\$(?<![\\\w$]\$)(?![\s${{])(?:[^$\0\n]|{_IN_PARAGRAPH})++(?<![\s\\(])\$(?![\d{{])"),
            ("\\(", r"\\\((?:[^\\\n]|\\[^()\n])++\\\)"),
        ],
        "links": [
            (
                "://",
                rf"(?<![A-Za-z])[A-Za-z]{{2,10}}://(?:{_URL_PART}|\({_URL_PART}*+\))+(?<![.,;:!?*_~'])",
            ),
            ("www.", rf"www\.(?<![\w@/.]www\.)(?:{_URL_PART}|\({_URL_PART}*+\))+(?<![.,;:!?*_~'])"),
            ("@", r"(?<![\w.%+-])[\w.%+-]++@[\w-]++(?:\.[\w-]++)+"),
            ("](", r"\]\([^()\n{]*+\{[^()\n]*+\)"),  # a target with a shortcode in it
            # References whose definitions are elsewhere, footnotes, alerts and wiki links.
            ("][", r"\[[^\[\]\n]++\]\[\]|\]\[[^\[\]\n]++\]"),
            ("[", r"\[[\^!][\w-]++\]|\[\[[^\[\]\n|]++(?:\]\]|\|)"),
            ("=", r"""\b(?:href|src)=(?:"[^"\n]*+"|'[^'\n]*+')"""),
        ],
        "placeholders": [
            ("{%", _between(r"\{%", r"%\}")),
            # Three plain words in braces are prose, and a quoted key starts JSON.
            ("{", rf"""\$?(?!\{{(?:[^\W\d_]++,? ){{2,}}+[^\W\d_]++[.!?]?\}}|\{{\s*+"[^"\n]*+"\s*+:){_BRACES}"""),
            (
                "%",
                r"%(?<![\d%]%)(?:\(\w++\)|\d++\$)?[-+#0]?\d*+(?:\.\d++)?l{0,2}[sdifrxXeEgGucv@](?![A-Za-z\d])"
                r"|%[A-Z_][A-Z_\d]++%",
            ),
            ("$", r"\$(?<![\w$]\$)[A-Za-z_]\w++"),
            ("<%", _between("<%", "%>")),
            ("--8<--", r"--8<--.*"),
        ],
    }.items()
}
