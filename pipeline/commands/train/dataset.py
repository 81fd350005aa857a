"""The training rows: the prompts that the model saw and the tokens that it wrote, rebuilt from stored runs."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...config.job import EngineSettings
from ...documents.splitting import SplitDocument
from ...errors import JobError, listing
from ...model.loading import Checkpoint
from ...ngram.passages import KnownRow
from ...rewrite.pieces import RowSplitter, SplitRow
from ..cache.runs import FinishedRun, ShardOfRun, WrittenRow, written_rows
from .teacher import MAX_ROW_TOKENS

log = logging.getLogger(__name__)

# Why rows are left out, as the warnings say it.
_NO_FIELDS = "rows whose prompt's columns are neither in the output nor in the input any more"
_NO_PROMPT = "rows whose prompts can't be made again as the model saw them"
_NO_BORDERS = "pieces of split documents, since the joined output doesn't show where they begin"
_SOURCE_KEPT = "rows in which a piece was cut, failed or was flagged, and kept its source"
_NOT_THE_REPLY = "rows with minimal edits or output.extract, whose output is not what the model wrote"
_NO_REASONING = "rows whose reasoning can't be put back as the model wrote it"


class PieceOutput(NamedTuple):
    """What the model wrote for one piece of a document, or for a row that wasn't split."""

    text: str
    is_whole: bool  # if not, `text` is only its start


def sample_rows(runs: Sequence[FinishedRun], checkpoint: Checkpoint, max_rows: int) -> tuple[list[KnownRow], int]:
    """Returns rows in a fixed random order, each cut to what the teacher reads, and how many were left out."""
    max_tokens = min(MAX_ROW_TOKENS, checkpoint.max_context)
    rng = random.Random(0)
    shards = [(run, shard) for run in runs for shard in sorted(run.shards)]
    rng.shuffle(shards)
    rows: list[KnownRow] = []
    left_out: Counter[str] = Counter()
    for run, shard in shards:
        if len(rows) >= max_rows:
            break
        for row in _RowRebuilder(run.shard(shard), checkpoint, left_out).rows():
            if len(row.prompt) + 1 >= max_tokens:
                left_out[f"rows whose prompt alone fills the {max_tokens:,} tokens that are read of a row"] += 1
            elif len(row.output) > 1:
                rows.append(row._replace(output=row.output[: max_tokens - len(row.prompt)]))
    warnings = [f"Left out {cause} ({count:,})." for cause, count in left_out.most_common() if count]
    if not rows:
        causes = " ".join(warnings) or "That takes finished rows with an output of more than one token."
        raise JobError(f"{listing(run.url for run in runs)} has no row to learn from. {causes}")
    for warning in warnings:
        log.warning(warning)
    rng.shuffle(rows)
    return rows[:max_rows], left_out.total()


class _RowRebuilder:
    """Splits and tokenizes a shard's rows as its run did, and counts in `left_out` those that it can't.

    Tokenizing a text again nearly always gives the model's tokens. The stored token counts show where it doesn't.
    """

    def __init__(self, shard: ShardOfRun, checkpoint: Checkpoint, left_out: Counter[str]) -> None:
        self._shard = shard
        self._tokenizer = checkpoint.tokenizer
        self._left_out = left_out
        self._is_edited = shard.settings.decisive["editing.minimal"] or shard.settings.decisive["output.extract"]
        sections = {name: shard.section(name) for name in ("prompt", "sampling", "chunking")}
        settings = EngineSettings(model={"name": checkpoint.name}, **sections)
        context = shard.settings.decisive["model.max_context"]
        self._encoder = shard.prompt_encoder(self._tokenizer)
        context = checkpoint.max_context if context == "auto" else context
        truncate = shard.settings.decisive["input.on_too_long"] == "truncate"
        self._splitters = [RowSplitter(own, settings, context, truncate=truncate) for own in self._encoder.variants()]

    def rows(self) -> list[KnownRow]:
        """One for each row, or for each piece of a split row."""
        results = written_rows(self._shard)
        if not all(result.fields for result in results):
            self._left_out[_NO_FIELDS] += len(results)
            return []
        known = []
        for result in results:
            [row] = self._splitters[result.variant].split([result.fields])
            known += self._pieces(row, result)
        return known

    def _pieces(self, row: SplitRow, result: WrittenRow) -> list[KnownRow]:
        if "source_kept" in result.flags:
            self._left_out[_SOURCE_KEPT] += 1
            return []
        prompt_tokens = sum(len(piece.prompt) for piece in row.pieces)
        was_cut = row.document or "input_truncated" in result.flags or any(piece.is_shortened for piece in row.pieces)
        if row.refusal or (was_cut and prompt_tokens != result.stats["prompt_tokens"]):
            self._left_out[_NO_PROMPT] += 1
            return []
        if row.document:
            texts = unjoin(row.document, result.text)
        else:
            texts = [PieceOutput(result.text, is_whole=result.status == "ok")]
        outputs = [self._tokenize(text, result.reasoning) if text else [] for text in texts]
        if result.reasoning and [len(output) for output in outputs] != [result.stats["output_tokens"]]:
            self._left_out[_NO_REASONING] += 1
            return []
        if self._is_edited and sum(map(len, outputs)) != result.stats["output_tokens"]:
            self._left_out[_NOT_THE_REPLY] += 1
            return []
        self._left_out[_NO_BORDERS] += texts.count(None)
        return [
            KnownRow(piece.prompt, min(len(self._encoder.prefix), len(piece.prompt)), np.array(output, np.int32))
            for piece, output in zip(row.pieces, outputs, strict=True)
            if output
        ]

    def _tokenize(self, output: PieceOutput, reasoning: str | None) -> list[int]:
        eos = self._tokenizer.eos_token_id
        end_tokens = [eos] if output.is_whole and eos is not None else []
        if not reasoning:
            return self._encoder.encode_text([output.text])[0] + end_tokens
        written = self._encoder.reasoning.join(reasoning, output.text)
        return self._tokenizer.encode(written, add_special_tokens=False) + end_tokens


def unjoin(document: SplitDocument, joined: str) -> list[PieceOutput | None]:
    """Split a joined rewrite into its pieces' outputs, with None for a piece whose start is uncertain.

    An output may itself contain a separator. So the separators are matched both as early and as late as they can be,
    and a border is certain only where the two agree.
    """
    if not document.pieces:
        return []
    first, *between, last = document.separators
    text = joined.removeprefix(first).removesuffix(last)

    earliest_ends = []
    start = 0
    for separator in between:
        end = text.find(separator, start)
        if end < 0:
            return [None] * len(document.pieces)
        earliest_ends.append(end)
        start = end + len(separator)
    earliest_ends.append(len(text))

    # Every separator was found from the left, so each is found from the right too.
    latest_ends = [len(text)]
    for separator in reversed(between):
        latest_ends.insert(0, text.rfind(separator, 0, latest_ends[0]))

    outputs: list[PieceOutput | None] = []
    start = 0
    start_is_certain = True
    for end, latest_end, separator in zip(earliest_ends, latest_ends, [*between, ""], strict=True):
        end_is_certain = end == latest_end
        outputs.append(PieceOutput(text[start:end], is_whole=end_is_certain) if start_is_certain else None)
        start = end + len(separator)
        start_is_certain = end_is_certain
    return outputs
