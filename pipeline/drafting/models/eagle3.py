"""`eagle3`: a one-layer head proposes the tokens, from the target's own hidden states (its features).

The head's entry at a position pairs the state there with the next token, so it lags one position behind the target.
The target doesn't compute a cached prefix again, so the states are kept for as long as its pages are.
"""

from functools import partial

import numpy as np
import torch

from ...config.sections import Model
from ...config.speculation import StrategySettings
from ...model.assembly import checked_kernels
from ...model.attention import Scoring
from ...model.eagle.head import FeatureTap, HeadLayer, read_head
from ...model.kv_cache import KVCache, KVShape
from ...model.loading import Checkpoint
from ...model.packed import PackedModel
from ...model.slow_paths import SlowPaths
from ...model.step import PAGE, Step, pages_for, runs, step_of
from ...model.transfer import to_index
from ..protocol import CommittedTokens, DraftLimits, History, Resources, TargetPass
from .cost import PassCost
from .pages import MIN_PAGES, DraftPages
from .trees import TreeDrafter


class Eagle3Head:
    """A `DraftModel` that is an EAGLE-3 head."""

    def __init__(self, source: Model, target: Checkpoint) -> None:
        self._stored = read_head(source, target.info)
        self.target_ids = self._stored.target_ids.numpy()  # the target's token for each of the head's
        self.parameters = sum(weight.numel() for weight in self._stored.weights.values())
        self.page_bytes = self.state_bytes = 0
        self.kernel_names: dict[str, str] = {}

    def load(self, target: PackedModel, slow_paths: SlowPaths) -> None:
        config = self._stored.config
        layer = config.layer
        dtype = target.shape.dtype
        device = target.shape.device
        self._target = target
        self.vocabulary = target.vocabulary
        self.index = partial(to_index, device=device)

        self._shape = KVShape(1, layer.num_attention_heads, layer.num_key_value_heads, layer.head_dim, dtype, device)
        self._scoring = Scoring(config.scale, config.window)
        self._kernels = checked_kernels(self._shape, [self._scoring], slow_paths)
        self.kernel_names = self._kernels.names(is_fused=True)
        self.page_bytes = self._shape.page_bytes
        self.state_bytes = PAGE * layer.hidden_size * dtype.itemsize

        weights = {name: weight.to(device, dtype) for name, weight in self._stored.weights.items()}
        self._stored.weights.clear()
        embedding = weights.get("embed_tokens", target.module.get_input_embeddings().weight)
        self.layer = HeadLayer(config, weights, embedding, self._kernels)

    def allocate(self, limits: DraftLimits) -> None:
        self.max_context = limits.max_context
        self.pass_tokens = limits.pass_tokens
        # Drafts can double the tokens of a pass, and CUDA graphs pad them.
        self.tap = FeatureTap(self._target, self._stored.config.target_layers or (), 3 * limits.pass_tokens)
        self.cache = KVCache(self._shape, max(limits.pages, MIN_PAGES) + pages_for(len(limits.prefix)))
        size = (limits.target_pages, PAGE, self._stored.config.layer.hidden_size)
        self.states = torch.empty(size, dtype=self._shape.dtype, device=self._shape.device)  # by the target's pages
        self.cost = PassCost.measure(self._probe, limits.rows, self.cache.pages, limits.max_context)

    @torch.inference_mode()
    def _probe(self, step: Step) -> torch.Tensor:
        return self.forward(step, self.states.new_ones((len(step.tokens), self.states.shape[2])))[1]

    def store(self, states: torch.Tensor, tokens: np.ndarray, positions: np.ndarray, slot_mapping: np.ndarray) -> None:
        """Write entries into the KV cache. With only one layer, their keys and values need no attention."""
        entries = self.layer.enter(states, self.index(tokens), self.index(positions))
        self.cache.store(0, self.index(slot_mapping), *self.layer.keys_and_values(entries))

    def forward(self, step: Step, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the states and the logits of the step's samples."""
        layer = self.layer
        sampled = self.index(step.sampled)
        entries = layer.enter(states, self.index(step.tokens), self.index(step.positions))
        attention = self._kernels.attention(self.cache, step)
        attended = attention.attend(0, layer.queries(entries), *layer.keys_and_values(entries), self._scoring)
        return layer.finish(attended[sampled], entries.residual[sampled])


class Eagle3Drafter(TreeDrafter):
    """Follows every pass of the target, since the features can't be had later."""

    model_class = Eagle3Head
    position_lag = 1

    def __init__(self, settings: StrategySettings, resources: Resources) -> None:
        head: Eagle3Head = resources.draft_model
        max_length = head.max_context + settings.n_max
        pages = DraftPages(resources.slots, head.cache.pages, max_length, position_lag=self.position_lag)
        super().__init__(settings, resources.slots, pages, head.cost)
        self._head = head
        self._last_states = head.states.new_zeros((resources.slots, head.states.shape[2]))  # by slot
        self._sample_states = self._last_states[:0]  # of the samples since the roots
        self._target_index = head.index(head.target_ids)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: TargetPass | None) -> None:
        super().observe(history, slots, added, target)
        if target:
            with torch.inference_mode():
                committed = target.committed()
                self._keep_states(slots, committed)
                self._store_entries(history, slots, committed)

    def max_depths(self, history: History, slots: np.ndarray) -> np.ndarray:
        computed = self._pages.computed[slots]
        is_up_to_date = (computed > 0) & (computed == history.lengths[slots] - 1)
        return np.where(is_up_to_date, self.max_nodes, 0)

    def uncomputed_tokens(self, history: History, slots: np.ndarray) -> np.ndarray:
        return np.ones(len(slots), np.int64)

    def _keep_states(self, slots: np.ndarray, committed: CommittedTokens) -> None:
        """Do to the states what the target's pass did to its KV cache."""
        head = self._head
        if committed.copies.size:
            sources, targets = head.index(committed.copies)
            head.states[targets] = head.states[sources]
        states = head.layer.fuse(head.tap.features[head.index(committed.indices)])
        rows = np.repeat(np.arange(len(slots)), committed.counts)
        positions = runs(committed.first_positions, committed.counts)
        head.states.flatten(0, 1)[head.index(_cache_slots(committed.row_pages, rows, positions))] = states
        self._last_states[head.index(slots)] = states[head.index(np.cumsum(committed.counts) - 1)]

    def _store_entries(self, history: History, slots: np.ndarray, committed: CommittedTokens) -> None:
        """Write the committed positions' entries over those that drafting wrote, and any that are missing before."""
        head = self._head
        ends = committed.first_positions + committed.counts
        usable = np.flatnonzero(self._pages.reserve(history, slots, ends, slots))
        if not len(usable):
            return
        starts = np.minimum(self._pages.computed[slots], committed.first_positions)[usable]
        rows = np.repeat(usable, ends[usable] - starts)
        positions = runs(starts, ends[usable] - starts)
        tokens = history.tokens[slots[rows], positions + 1]
        sources = _cache_slots(committed.row_pages, rows, positions)
        targets = _cache_slots(self._pages.row_pages(slots), rows, positions)
        most = 2 * head.pass_tokens  # a pass with its drafts. Only a long cached prefix takes more than one turn
        for start in range(0, len(rows), most):
            part = slice(start, start + most)
            states = head.states.flatten(0, 1)[head.index(sources[part])]
            head.store(states, tokens[part], positions[part], targets[part])
        self._pages.computed[slots[usable]] = ends[usable]

    def _root_logits(self, history: History, slots: np.ndarray) -> torch.Tensor:
        newest = history.lengths[slots] - 1
        rows = np.arange(len(slots))
        tokens = history.tokens[slots, newest]
        step = step_of(tokens, np.ones_like(rows), newest - 1, self._pages.row_pages(slots), rows)
        self._sample_states, logits = self._head.forward(step, self._last_states[self._head.index(slots)])
        return logits

    def _tip_logits(self, step: Step, parent_samples: np.ndarray) -> torch.Tensor:
        states, logits = self._head.forward(step, self._sample_states[self._head.index(parent_samples)])
        self._sample_states = torch.cat([self._sample_states, states])
        return logits

    def _target_ids(self, ids: np.ndarray) -> np.ndarray:
        return self._head.target_ids[ids]

    def _target_logits(self, logits: torch.Tensor) -> torch.Tensor:
        impossible = logits.new_full((len(logits), self._head.vocabulary), -torch.inf)
        return impossible.index_copy_(1, self._target_index, logits)


def _cache_slots(row_pages: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return row_pages[rows, positions // PAGE] * PAGE + positions % PAGE
