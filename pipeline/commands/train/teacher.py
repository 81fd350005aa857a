"""The frozen target: for a known row, the features that a head will see, and the distributions that it must learn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...engine.capacity import memory_left
from ...model.assembly import assemble
from ...model.eagle.head import FeatureTap, default_layers
from ...model.loading import Checkpoint
from ...model.runner import ModelRunner
from ...model.step import chain_step, pages_for
from ...ngram.passages import KnownRow

LONGEST_ROW = 2048
_MOST_VOCABULARY = 32000
_LABELS = 32
_COLDEST = 0.5  # a greedy job wants the best token, but the runners-up teach much


class Lesson(NamedTuple):
    """Label i is the target's distribution after the output's token i."""

    tokens: torch.Tensor  # [length]
    features: torch.Tensor  # [length, 3 * width] bfloat16
    label_ids: torch.Tensor  # [outputs - 1, _LABELS] in the draft vocabulary, the best first
    label_probs: torch.Tensor  # zeros where the target's best token is outside that vocabulary


class Teacher:
    """Keeps lessons in a quarter of the free memory, and computes the others again in each epoch."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, rows: Sequence[KnownRow], temperature: float):
        self.model = assemble(checkpoint, device)
        self.layers = default_layers(self.model.shape.layers)
        self.target_ids = _commonest_tokens(rows).to(device)
        self._tap = FeatureTap(self.model, self.layers, LONGEST_ROW)
        self._runner = ModelRunner(self.model, pages_for(LONGEST_ROW))
        self._rows, self._temperature = rows, max(temperature, _COLDEST)
        self._kept: dict[int, Lesson] = {}
        self._room = memory_left(torch.device("cpu"), 0.25)

    def lesson(self, row: int) -> Lesson:
        lesson = self._kept.get(row) or self._compute(self._rows[row])
        if row not in self._kept and self._room > 0:
            self._kept[row] = Lesson(*(tensor.cpu() for tensor in lesson))
            self._room -= sum(tensor.nbytes for tensor in lesson)
        return Lesson(*(tensor.to(self.model.shape.device) for tensor in lesson))

    def output_rows(self) -> torch.Tensor:
        """[draft vocabulary, width] of the target's last layer, whose weights may be packed by now."""
        head, shape = self.model.module.get_output_embeddings(), self.model.shape
        width = self._tap.features.shape[1] // len(self.layers)
        with torch.no_grad():
            basis = torch.eye(width + 1, width, dtype=shape.dtype, device=shape.device)  # its last row finds a bias
            columns = torch.cat([head(part)[:, self.target_ids] for part in basis.split(512)]).float()
        return (columns[:-1] - columns[-1]).T.contiguous()

    def _compute(self, row: KnownRow) -> Lesson:
        tokens = np.concatenate([row.prompt, row.output])
        step = chain_step([tokens.tolist()], [0], np.arange(self._runner.pages)[None])
        logits = self._runner.forward(step._replace(sampled=step.sampled[len(row.prompt) : -1]))
        scores, ids = logits[:, self.target_ids].topk(min(_LABELS, len(self.target_ids)))
        is_known = scores[:, :1] >= logits.amax(1, keepdim=True)
        probs = (scores.float() / self._temperature).softmax(1) * is_known
        features = self._tap.features[: len(tokens)].to(torch.bfloat16, copy=True)
        return Lesson(torch.from_numpy(tokens).long().to(logits.device), features, ids, probs)


def _commonest_tokens(rows: Sequence[KnownRow]) -> torch.Tensor:
    """In id order. A rewrite copies, so its source's tokens count too."""
    counts = np.bincount(
        np.concatenate([part for row in rows for part in (row.prompt[row.source_start :], row.output)])
    )
    commonest = np.argsort(-counts, kind="stable")[: min(_MOST_VOCABULARY, np.count_nonzero(counts))]
    return torch.from_numpy(np.sort(commonest))
