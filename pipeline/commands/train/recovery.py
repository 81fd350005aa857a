"""From a part's rows back to the prompts that the model saw and the tokens that it wrote."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ...config.fields import PromptTemplates
from ...config.job import EngineSettings
from ...documents.splitting import SplitDocument
from ...model.loading import Checkpoint
from ...ngram.passages import KnownRow
from ...rewrite.pieces import RowSplitter, SplitRow
from ...rewrite.prompts import THINK_CLOSE, THINK_OPEN, PromptEncoder
from ..cache.runs import ShardOfRun, WrittenRow, written_rows

NO_FIELDS = "rows whose prompt's columns are neither in the output nor in the input any more"
NO_PROMPT = "rows whose prompts can't be made again as the model saw them"
NO_BORDERS = "pieces of split documents, since the joined output doesn't show where they begin"
SOURCE_KEPT = "split documents in which a piece was cut or failed, and kept its source"
NO_REASONING = "rows whose reasoning can't be put back as the model wrote it"


class Rewrite(NamedTuple):
    text: str
    is_whole: bool  # or only its start


class ShardRecovery:
    """Tokenizing a text again nearly always gives what was written. The stored token counts show where it doesn't."""

    def __init__(self, shard: ShardOfRun, checkpoint: Checkpoint, left_out: Counter[str]) -> None:
        self._shard, self._tokenizer, self._left_out = shard, checkpoint.tokenizer, left_out
        decisive = shard.settings.decisive
        settings = _engine_settings(decisive, checkpoint.name)
        prompt, context = settings.prompt, decisive["model.max_context"]
        templates = PromptTemplates.parse(prompt.system, prompt.user, shard.fields, shard.fields[0])
        self._encoder = PromptEncoder(self._tokenizer, prompt, templates, shard.settings.date)
        self._splitter = RowSplitter(
            self._encoder,
            settings,
            checkpoint.max_context if context == "auto" else context,
            truncate=decisive["input.on_too_long"] == "truncate",
        )

    def rows(self) -> list[KnownRow]:
        """One for each row, or for each of its pieces."""
        rows = written_rows(self._shard)
        if not all(row.fields for row in rows):
            self._left_out[NO_FIELDS] += len(rows)
            return []
        split = self._splitter.split([row.fields for row in rows])
        return [known for own, row in zip(split, rows, strict=True) for known in self._pieces(own, row)]

    def _pieces(self, row: SplitRow, result: WrittenRow) -> list[KnownRow]:
        if "source_kept" in result.flags:
            self._left_out[SOURCE_KEPT] += 1
            return []
        prompt_tokens = sum(len(piece.prompt) for piece in row.pieces)
        was_cut = row.document or "input_truncated" in result.flags
        if row.refusal or (was_cut and prompt_tokens != result.stats["prompt_tokens"]):
            self._left_out[NO_PROMPT] += 1
            return []
        rewrites = unjoin(row.document, result.text) if row.document else [Rewrite(result.text, result.status == "ok")]
        outputs = [self._tokens(rewrite, result.reasoning) if rewrite else [] for rewrite in rewrites]
        if result.reasoning and [len(output) for output in outputs] != [result.stats["output_tokens"]]:
            self._left_out[NO_REASONING] += 1
            return []
        self._left_out[NO_BORDERS] += sum(rewrite is None for rewrite in rewrites)
        return [
            KnownRow(piece.prompt, min(len(self._encoder.prefix), len(piece.prompt)), np.array(output, np.int32))
            for piece, output in zip(row.pieces, outputs, strict=True)
            if output
        ]

    def _tokens(self, rewrite: Rewrite, reasoning: str | None) -> list[int]:
        end = self._tokenizer.eos_token_id
        ending = [end] if rewrite.is_whole and end is not None else []
        if not reasoning:
            return self._encoder.encode_text([rewrite.text])[0] + ending
        opening = "" if self._encoder.starts_in_reasoning else f"{THINK_OPEN}\n"
        written = f"{opening}{reasoning}\n{THINK_CLOSE}\n\n{rewrite.text}"  # as chat templates have it
        return self._tokenizer.encode(written, add_special_tokens=False) + ending


def unjoin(document: SplitDocument, joined: str) -> list[Rewrite | None]:
    """Each piece's rewrite as far as it is certain, since a rewrite may hold a separator too."""
    if not document.pieces:
        return []
    first, *between, last = document.separators
    text = joined.removeprefix(first).removesuffix(last)
    earliest, latest, start, stop = [], [len(text)], 0, len(text)
    for ahead, behind in zip(between, reversed(between), strict=True):
        earliest.append(end := text.find(ahead, start))
        latest.insert(0, stop := text.rfind(behind, 0, stop))
        if min(end, stop) < 0:
            return [None] * len(document.pieces)
        start = end + len(ahead)
    rewrites: list[Rewrite | None] = []
    start, is_certain = 0, True
    for end, last_end, separator in zip([*earliest, len(text)], latest, [*between, ""], strict=True):
        rewrites.append(Rewrite(text[start:end], end == last_end) if is_certain else None)
        start, is_certain = end + len(separator), end == last_end
    return rewrites


def _engine_settings(decisive: dict[str, Any], model: str) -> EngineSettings:
    sections: dict[str, dict[str, Any]] = {"prompt": {}, "sampling": {}, "chunking": {}}
    for dotted, value in decisive.items():
        section, _, key = dotted.partition(".")
        if section in sections:
            sections[section][key] = value
    return EngineSettings(model={"name": model}, **sections)
