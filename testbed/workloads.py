"""Workloads for the benchmarks and for the test of a real model, built from text that every Python has.

The prose is Python's language reference (`pydoc_data.topics`), and the code is its standard library. Rows are chosen
by their length and form alone, with fixed seeds, so one version of Python always builds the same rows.
"""

import ast
import json
import re
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics as TOPICS
from random import Random
from typing import Any, NamedTuple, Self

import pyarrow.parquet as pq

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    name: str
    prompt: str
    max_new_tokens: int
    rows: list[Row]

    @property
    def fields(self) -> list[str]:
        """The columns, with the text first, as an `Engine` wants them."""
        return ["text", *(name for name in self.rows[0] if name != "text")]

    def first(self, count: int | None) -> Self:
        return replace(self, rows=self.rows[:count])


def built_in(name: str) -> Workload:
    if name not in _TASKS:
        raise LookupError(f"There is no built-in workload {name!r}. Choose among {', '.join(NAMES)}.")
    task = _TASKS[name]
    rows = [{"id": f"{name}-{number}", **row} for number, row in enumerate(task.build(Random(name)))]
    return Workload(name, task.prompt, task.max_new_tokens, rows)


def from_folder(folder: Path, name: str) -> Workload:
    """Read NAME.parquet, and NAME's `prompt` and `max_new_tokens` from prompts.json.

    Both files are in `folder`, or in its subfolder `workloads`. `history` may go without an entry, and take `plain`'s.
    """
    if (folder / "workloads").is_dir():
        folder = folder / "workloads"
    for file in f"{name}.parquet", "prompts.json":
        if not (folder / file).is_file():
            raise LookupError(f"There is no {file} in {folder}.")
    tasks = json.loads((folder / "prompts.json").read_text())
    key = "plain" if name == "history" and name not in tasks else name
    if key not in tasks:
        raise LookupError(f"{folder / 'prompts.json'} has no entry for {name!r}.")
    rows = pq.read_table(folder / f"{name}.parquet").to_pylist()
    return Workload(name, tasks[key]["prompt"], tasks[key]["max_new_tokens"], rows)


# Prose


class _Passage(NamedTuple):
    topic: str
    text: str


def _prose(topic: str) -> Iterator[str]:
    """A topic's paragraphs of whole sentences, each on one line. Headings, lists, tables and code are left out."""
    for block in re.split(r"\n\s*\n", TOPICS[topic]):
        indents = {len(line) - len(line.lstrip()) for line in block.splitlines()}
        text = " ".join(re.sub(r"(?<=\w-)\n *", "", block).split())  # lines may break after a word's hyphen
        text = re.sub(r"\*(\w[\w -]*)\*", r"\1", text)  # the stars of emphasis
        if len(indents) == 1 and re.fullmatch(r"[A-Z].{60,}\.", text) and ">>>" not in text:
            yield text


@cache
def _halves() -> tuple[list[_Passage], list[_Passage]]:
    """All paragraphs, in two halves that share no topic: one for `history`, and one for the other workloads."""
    # Some topics contain others, so a paragraph counts only for the shortest topic that has it.
    topic_of: dict[str, str] = {}
    for topic in sorted(TOPICS, key=lambda topic: (len(TOPICS[topic]), topic)):
        for text in _prose(topic):
            topic_of.setdefault(text, topic)
    by_topic: dict[str, list[_Passage]] = {}
    for text, topic in topic_of.items():
        by_topic.setdefault(topic, []).append(_Passage(topic, text))

    halves: tuple[list[_Passage], list[_Passage]] = [], []
    for paragraphs in sorted(by_topic.values(), key=len, reverse=True):
        min(halves, key=len).extend(paragraphs)
    return halves


def _passages(shortest: int, longest: int, *, for_history: bool = False) -> list[_Passage]:
    """Paragraphs of so many characters. A shorter one is joined with those that follow it in its topic."""
    earlier, current = _halves()
    passages = []
    unfinished = None
    for topic, text in earlier if for_history else current:
        if unfinished and unfinished.topic == topic:
            text = f"{unfinished.text} {text}"
        unfinished = _Passage(topic, text) if len(text) < shortest else None
        if shortest <= len(text) <= longest:
            passages.append(_Passage(topic, text))
    return passages


def _row(passage: _Passage) -> Row:
    return {"text": passage.text, "source_doc": passage.topic}


def _joined(passages: list[_Passage]) -> Row:
    topics = dict.fromkeys(passage.topic for passage in passages)
    return {"text": "\n\n".join(passage.text for passage in passages), "source_doc": "; ".join(topics)}


def _misspelt(word: str, random: Random) -> str:
    """With an inner letter dropped, doubled, or swapped with the next."""
    at = random.randrange(1, len(word) - 1)
    dropped = word[:at] + word[at + 1 :]
    doubled = word[: at + 1] + word[at:]
    swapped = word[:at] + word[at + 1] + word[at] + word[at + 2 :]
    return random.choice([typo for typo in (dropped, doubled, swapped) if typo != word])


def _with_typos(row: Row, random: Random) -> Row:
    """About one typo in 150 characters, and only in plain words, so that names in code stay as they are."""
    words = row["text"].split(" ")
    plain_words = [at for at, word in enumerate(words) if re.fullmatch(r"[a-z]{5,}", word)]
    for at in random.sample(plain_words, min(len(plain_words), len(row["text"]) // 150)):
        words[at] = _misspelt(words[at], random)
    return row | {"text": " ".join(words), "clean": row["text"]}


def _plain(random: Random) -> list[Row]:
    return [_row(passage) for passage in random.sample(_passages(300, 1100), 62)]


def _explain(random: Random) -> list[Row]:
    return [_row(passage) for passage in random.sample(_passages(500, 1100), 44)]


def _proofread(random: Random) -> list[Row]:
    """Every fifth row has no typo."""
    rows = [_row(passage) for passage in random.sample(_passages(300, 1000), 64)]
    return [_with_typos(row, random) if at % 5 else row | {"clean": row["text"]} for at, row in enumerate(rows)]


def _long(random: Random) -> list[Row]:
    documents: list[list[_Passage]] = [[]]
    for passage in _passages(300, 800):
        if sum(len(own.text) for own in documents[-1]) >= 4000:
            documents.append([])
        documents[-1].append(passage)
    return [_with_typos(_joined(document), random) for document in random.sample(documents[:-1], 8)]


def _quote(random: Random) -> list[Row]:
    passages = _passages(300, 500)
    rows: list[Row] = []
    while len(rows) < 30:
        three = random.sample(passages, 3)
        sentence = random.choice(re.split(r"(?<=[^.]\.) (?=[A-Z])", random.choice(three).text))
        opening = " ".join(sentence.split()[:5])
        row = _joined(three)
        if 60 <= len(sentence) <= 300 and '"' not in opening and row["text"].count(opening) == 1:
            rows.append(row | {"opening": opening, "expected": sentence})
    return rows


def _history(random: Random) -> list[Row]:
    passages = _passages(300, 1100, for_history=True)
    return [_row(passage) for passage in random.sample(passages, len(passages))]


_OTHER_TERMS = {"Python": "Cobra", "object": "element", "method": "routine"}


def _revised(random: Random) -> list[Row]:
    """Rows of `history` with some terms replaced, as in documents that are made from a template."""
    terms = re.compile(rf"\b({'|'.join(_OTHER_TERMS)})")
    passages = [passage for passage in _passages(300, 1100, for_history=True) if terms.search(passage.text)]
    return [
        _row(passage) | {"text": terms.sub(lambda match: _OTHER_TERMS[match[0]], passage.text)}
        for passage in random.sample(passages, 62)
    ]


# Code

_MODULES = (
    *("ast", "base64", "calendar", "codecs", "colorsys", "difflib", "dis", "fileinput", "fnmatch", "genericpath"),
    *("gettext", "glob", "gzip", "heapq", "inspect", "linecache", "locale", "mimetypes", "pkgutil", "platform"),
    *("posixpath", "pydoc", "quopri", "shlex", "shutil", "statistics", "textwrap", "tokenize", "traceback"),
)


def _functions(module: str) -> Iterator[tuple[str, str]]:
    """The name and source of each public function at the top level."""
    source = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text(encoding="utf-8")
    lines = source.split("\n")
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.name.startswith("_"):
            yield node.name, "\n".join(lines[node.lineno - 1 : node.end_lineno]) + "\n"


def _rename(random: Random) -> list[Row]:
    """The old name occurs only once in a function, so there is just one right answer."""
    functions = [
        (module, name, code)
        for module in _MODULES
        for name, code in _functions(module)
        if 250 <= len(code) <= 1100 and len(re.findall(rf"\b{name}\b", code)) == 1
    ]
    rows = []
    for module, name, code in random.sample(functions, 59):
        new_name = f"{random.choice(['basic', 'default', 'legacy', 'simple'])}_{name}"
        expected = code.replace(f"def {name}(", f"def {new_name}(")
        rows.append({"text": code, "source_doc": module, "old_name": name, "new_name": new_name, "expected": expected})
    return rows


# The workloads


class _Task(NamedTuple):
    build: Callable[[Random], list[Row]]
    prompt: str
    max_new_tokens: int


_PROOFREAD = (
    "Fix the spelling mistakes in this text, and change nothing else. Answer with only the fixed text.\n\n{text}"
)
_RENAME = (
    "In this code, change the function's name from `{old_name}` to `{new_name}`. Write out all of the code, and leave "
    "the rest as it is.\n\n```python\n{text}```"
)
_QUOTE = '{text}\n\nOne sentence above begins with "{opening}". Copy out that sentence, and nothing else.'
_PLAIN = "Rewrite this paragraph of a manual in plain English.\n\n{text}"
_EXPLAIN = "{text}\n\nIn your own words, tell someone who has never programmed what this is about."

_TASKS = {
    "proofread": _Task(_proofread, _PROOFREAD, 256),
    "rename": _Task(_rename, _RENAME, 384),
    "quote": _Task(_quote, _QUOTE, 128),
    "plain": _Task(_plain, _PLAIN, 192),
    "explain": _Task(_explain, _EXPLAIN, 128),
    "long": _Task(_long, _PROOFREAD, 1024),
    "history": _Task(_history, _PLAIN, 192),  # earlier work, to build a cache from or to train a head on
    "revised": _Task(_revised, _PLAIN, 192),
}
NAMES = tuple(_TASKS)
