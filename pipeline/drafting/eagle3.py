"""`eagle3`: a one-layer head proposes the tokens, from the target's own features."""

from functools import partial

import numpy as np
import torch

from ..config.sections import Model
from ..config.speculation import Settled
from ..model.assembly import checked_kernels
from ..model.attention import Scoring
from ..model.eagle.head import FeatureTap, HeadLayer, read_head
from ..model.kv_cache import KVCache, KVShape
from ..model.loading import Checkpoint
from ..model.packed import PackedModel
from ..model.step import PAGE, Step, pages_for, runs, step_of
from ..model.transfer import to_index
from .pages import Pages
from .protocol import LEAST_PAGES, DraftLimits, History, Kept, Pass, Resources
from .trees import PassCost, TreeDrafter


class Head:
    def __init__(self, source: Model, target: Checkpoint) -> None:
        self._stored = read_head(source, target.info)
        self.target_ids, self.page_bytes = self._stored.target_ids.numpy(), 0
        self.parameters = sum(weight.numel() for weight in self._stored.weights.values())

    def load(self, target: PackedModel) -> None:
        design, self._target, self.device = self._stored.config, target, target.shape.device
        layer, dtype = design.layer, target.shape.dtype
        self._shape = KVShape(
            1, layer.num_attention_heads, layer.num_key_value_heads, layer.head_dim, dtype, self.device
        )
        self._scoring, self.index = Scoring(design.scale, design.window), partial(to_index, device=self.device)
        self._kernels = checked_kernels(self._shape, [self._scoring])
        weights = {name: weight.to(self.device, dtype) for name, weight in self._stored.weights.items()}
        self._stored.weights.clear()
        embedding = weights.get("embed_tokens", target.module.get_input_embeddings().weight)
        self.layer = HeadLayer(design, weights, embedding, self._kernels)
        self.page_bytes, self.vocabulary = self._shape.page_bytes, target.vocabulary
        self.prefix_states = torch.zeros((0, layer.hidden_size), dtype=dtype, device=self.device)

    def settle(self, room: DraftLimits) -> None:
        # Drafts can double a pass, and graphs pad it.
        self.tap = FeatureTap(self._target, self._stored.config.target_layers or (), 3 * room.pass_tokens)
        self.cache = KVCache(self._shape, max(room.pages, LEAST_PAGES) + room.rows * pages_for(len(room.prefix)))
        with torch.inference_mode():
            state = self.prefix_states.new_ones((1, self.prefix_states.shape[1]))
            self.cost = PassCost.measure(lambda step: self.forward(step, state.repeat(len(step.tokens), 1))[1], PAGE)

    @torch.inference_mode()
    def see_prefix(self, tokens: int) -> None:
        self.prefix_states = torch.cat([self.prefix_states, self.layer.fuse(self.tap.features[:tokens])])

    def store(self, states: torch.Tensor, tokens: np.ndarray, positions: np.ndarray, slot_mapping: np.ndarray) -> None:
        """With one layer, an entry's key and value need no attention."""
        entries = self.layer.enter(states, self.index(tokens), self.index(positions))
        self.cache.store(0, self.index(slot_mapping), *self.layer.keys_and_values(entries))

    def forward(self, step: Step, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The states and logits of the step's samples."""
        layer, sampled = self.layer, self.index(step.sampled)
        entries = layer.enter(states, self.index(step.tokens), self.index(step.positions))
        attention = self._kernels.attention(self.cache, step)
        attended = attention.attend(0, layer.queries(entries), *layer.keys_and_values(entries), self._scoring)
        return layer.finish(attended[sampled], entries.residual[sampled])


class Eagle3(TreeDrafter):
    assistant = Head
    lag = 1

    def __init__(self, settings: Settled, resources: Resources) -> None:
        self._head: Head = resources.assistant
        super().__init__(settings, resources.slots, Pages(resources.slots, self._head.cache.pages), self._head.cost)
        like = self._head.prefix_states
        self._newest = like.new_zeros((resources.slots, like.shape[1]))  # the state of each row's last entry
        self._outputs = like[:0]  # of the samples since the roots
        self._ids = self._head.index(self._head.target_ids)

    def reach(self, history: History, slots: np.ndarray) -> np.ndarray:
        filled = self._pages.filled[slots]
        return np.where((filled > 0) & (filled == history.lengths[slots] - 1), self.most_nodes, 0)

    def backlog(self, history: History, slots: np.ndarray) -> np.ndarray:
        return np.ones(len(slots), np.int64)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        super().observe(history, slots, added, target)
        if target:
            with torch.inference_mode():
                self._extend(history, slots, target.kept())

    def _extend(self, history: History, slots: np.ndarray, kept: Kept) -> None:
        """Write the entries of the kept positions from the target's true features, over those of the draft."""
        head, filled, ends = self._head, self._pages.filled, kept.first_positions + kept.counts
        starts = np.minimum(filled[slots], kept.first_positions)
        # The target doesn't compute the shared prefix for each row. No other gap can be filled.
        follows = (starts == kept.first_positions) | (kept.first_positions <= len(head.prefix_states))
        follows[follows] = self._pages.reserve(slots[follows], ends[follows], slots)
        if not follows.any():
            return
        states = head.layer.fuse(head.tap.features[head.index(kept.indices[np.repeat(follows, kept.counts)])])
        slots, starts, firsts, ends = slots[follows], starts[follows], kept.first_positions[follows], ends[follows]
        self._newest[head.index(slots)] = states[head.index(np.cumsum(ends - firsts) - 1)]
        rows, positions = np.repeat(np.arange(len(slots)), ends - firsts), runs(firsts, ends - firsts)
        if len(shared := runs(starts, firsts - starts)):
            states = torch.cat([states, head.prefix_states[head.index(shared)]])
            rows = np.concatenate([rows, np.repeat(np.arange(len(slots)), firsts - starts)])
            positions = np.concatenate([positions, shared])
        slot_mapping = self._pages.of(slots)[rows, positions // PAGE] * PAGE + positions % PAGE
        head.store(states, history.tokens[slots[rows], positions + 1], positions, slot_mapping)
        filled[slots] = ends

    def _root_logits(self, history: History, slots: np.ndarray) -> torch.Tensor:
        newest, rows = history.lengths[slots] - 1, np.arange(len(slots))
        step = step_of(history.tokens[slots, newest], np.ones_like(rows), newest - 1, self._pages.of(slots), rows)
        self._outputs, logits = self._head.forward(step, self._newest[self._head.index(slots)])
        return logits

    def _tip_logits(self, step: Step, sources: np.ndarray) -> torch.Tensor:
        outputs, logits = self._head.forward(step, self._outputs[self._head.index(sources)])
        self._outputs = torch.cat([self._outputs, outputs])
        return logits

    def _target_ids(self, ids: np.ndarray) -> np.ndarray:
        return self._head.target_ids[ids]

    def _target_logits(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.new_full((len(logits), self._head.vocabulary), -torch.inf).index_copy_(1, self._ids, logits)
