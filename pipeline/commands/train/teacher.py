"""The frozen target model, which turns a row into the features that a head sees and the labels that it learns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...engine.capacity import memory_left
from ...model.assembly import assemble
from ...model.eagle.tap import FeatureTap, default_layers
from ...model.loading import Checkpoint
from ...model.runner import Runner
from ...model.step import chain_step, pages_for
from ...ngram.rows import KnownRow

MAX_ROW_TOKENS = 2048
_MAX_DRAFT_VOCABULARY = 32000
_TOP_K = 32  # the tokens of the target's distribution that a label keeps
_MIN_TEMPERATURE = 0.5  # a greedy job needs only the best token, but soft labels train better


class TrainingExample(NamedTuple):
    """One row, ready to train on. Label i is the target's distribution after the output's token i."""

    tokens: torch.Tensor  # [length]
    features: torch.Tensor  # [length, 3 * width] bfloat16
    label_ids: torch.Tensor  # [outputs - 1, _TOP_K] in the draft vocabulary, the best first
    label_probs: torch.Tensor  # zeros where the target's best token is outside that vocabulary

    def to(self, device: torch.device) -> "TrainingExample":
        return TrainingExample(*(tensor.to(device) for tensor in self))


class Teacher:
    """Caches examples in a quarter of the free memory, and computes the others again in each epoch."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, rows: Sequence[KnownRow], temperature: float):
        self.model = assemble(checkpoint, device)
        self.layers = default_layers(self.model.shape.layers)
        self.target_ids = _commonest_tokens(rows).to(device)
        self._tap = FeatureTap(self.model, self.layers, MAX_ROW_TOKENS)
        self._runner = Runner(self.model, pages_for(MAX_ROW_TOKENS))
        self._rows = rows
        self._temperature = max(temperature, _MIN_TEMPERATURE)
        self._cached: dict[int, TrainingExample] = {}
        self._free_bytes = memory_left(torch.device("cpu"), 0.25)

    def example(self, row: int) -> TrainingExample:
        example = self._cached.get(row) or self._compute(self._rows[row])
        if row not in self._cached and self._free_bytes > 0:
            self._cached[row] = example.to(torch.device("cpu"))
            self._free_bytes -= sum(tensor.nbytes for tensor in example)
        return example.to(self.model.shape.device)

    def lm_head(self) -> torch.Tensor:
        """The target's output weights for the draft vocabulary: [draft vocabulary, width].

        The layer may be packed or quantized by now, so its weights are read by running it on an identity matrix.
        """
        head = self.model.module.get_output_embeddings()
        shape = self.model.shape
        width = self._tap.features.shape[1] // len(self.layers)
        with torch.no_grad():
            # The last row is zero, and gives the bias to subtract.
            basis = torch.eye(width + 1, width, dtype=shape.dtype, device=shape.device)
            columns = torch.cat([head(part)[:, self.target_ids] for part in basis.split(512)]).float()
        return (columns[:-1] - columns[-1]).T.contiguous()

    def _compute(self, row: KnownRow) -> TrainingExample:
        tokens = np.concatenate([row.prompt, row.output])
        step = chain_step([tokens.tolist()], [0], np.arange(self._runner.pages)[None])
        logits = self._runner.forward(step._replace(sampled=step.sampled[len(row.prompt) : -1]))
        scores, ids = logits[:, self.target_ids].topk(min(_TOP_K, len(self.target_ids)))
        best_is_draftable = scores[:, :1] >= logits.amax(1, keepdim=True)
        probs = (scores.float() / self._temperature).softmax(1) * best_is_draftable
        features = self._tap.features[: len(tokens)].to(torch.bfloat16, copy=True)
        return TrainingExample(torch.from_numpy(tokens).long().to(logits.device), features, ids, probs)


def _commonest_tokens(rows: Sequence[KnownRow]) -> torch.Tensor:
    """The draft vocabulary, in id order. A rewrite copies from its source, so the source's tokens count too."""
    texts = [tokens for row in rows for tokens in (row.prompt[row.source_start :], row.output)]
    counts = np.bincount(np.concatenate(texts))
    commonest = np.argsort(-counts, kind="stable")[: min(_MAX_DRAFT_VOCABULARY, np.count_nonzero(counts))]
    return torch.from_numpy(np.sort(commonest))
