"""Samples tokens on the device.

A draw's random numbers depend only on its row's key and its position in the output. That is why neither drafts nor
batching change the text. `model/draws.py` defines the draw itself.
"""

from functools import partial

import numpy as np
import torch

from ..compiling import kernel
from ..config.sections import Sampling
from ..drafting.protocol import History
from ..errors import brief
from ..model.checks import check_draws
from ..model.cpu import draws as cpu_draws
from ..model.draws import UNDECIDED, DrawKernel, draw_tokens, mix
from ..model.kv_cache import KVShape
from ..model.slow_paths import SlowPaths
from ..model.transfer import to_device, to_index
from .planning import Plan

_LIKELY_NUCLEUS = 512  # top tokens in which the nucleus is sought before the whole vocabulary is sorted
_CHUNK_LOGITS = 1 << 25  # logits handled at once: bounds the memory of their float32 copies
# For the penalties: where a token has occurred. 0 is nowhere.
_IN_PROMPT = 1
_IN_OUTPUT = 2


def checked_draw(settings: Sampling, vocabulary: int, shape: KVShape, slow_paths: SlowPaths) -> DrawKernel:
    """The device's kernel for a `Sampler`, or the plain one if that is wrong. A greedy job compiles none."""
    if not settings.temperature:
        return draw_tokens
    try:
        draw = _draw_kernel_for(shape.device)
        check_draws(draw, settings, vocabulary, shape, _LIKELY_NUCLEUS)
        return draw
    except Exception as error:  # it may not even import, or compile
        slow_paths.take(f"The sampling kernel failed its check ({brief(error)}).", instead="with plain sampling")
    return draw_tokens


def _draw_kernel_for(device: torch.device) -> DrawKernel:
    if device.type == "cuda":
        from ..model.gpu import draws as gpu_draws  # imports Triton

        return gpu_draws.draw_tokens
    return cpu_draws.draw_tokens if device.type == "cpu" else draw_tokens


class Sampler:
    """Applies the job's penalties, temperature, top-k and top-p, and draws."""

    def __init__(
        self, settings: Sampling, slots: int, vocabulary: int, device: torch.device, draw: DrawKernel = draw_tokens
    ) -> None:
        self._settings = settings
        self._draw = draw
        self._penalties = None
        if settings.repetition_penalty != 1 or settings.presence_penalty:
            self._penalties = Penalties(
                settings.repetition_penalty, settings.presence_penalty, slots, vocabulary, device
            )
        self.is_greedy = not settings.temperature and not self._penalties

    def begin(self, slots: np.ndarray) -> None:
        if self._penalties:
            self._penalties.begin(slots)

    def sample(self, logits: torch.Tensor, plan: Plan, history: History, keys: np.ndarray) -> np.ndarray:
        """A token for each of the plan's samples, or -1 where the logits aren't numbers.

        It makes one transfer to the host, and a second only if the kernel leaves a wide nucleus undecided.
        """
        if not len(logits):
            if logits.is_cuda:
                torch.cuda.synchronize(logits.device)  # or the step would be timed as if it were free
            return np.zeros(0, np.int64)
        if self.is_greedy:
            return greedy(logits)
        seen = self._penalties.seen_by(plan, history) if self._penalties else None
        positions = plan.step.positions[plan.step.sampled] + 1 - history.prompt_lengths[plan.sample_slots]
        return self._sample(logits, seen, keys[plan.sample_slots], positions)

    def sample_like_target(
        self, history: History, keys: np.ndarray, logits: torch.Tensor, slots: np.ndarray, paths: np.ndarray
    ) -> np.ndarray:
        """What `sample` would choose from another model's logits, after the draft tokens `paths` [samples, depth]."""
        seen = self._penalties.seen_after(history, slots, paths) if self._penalties else None
        positions = history.lengths[slots] + paths.shape[1] - history.prompt_lengths[slots]
        return self._sample(logits, seen, keys[slots], positions)

    def _sample(
        self, logits: torch.Tensor, seen: torch.Tensor | None, keys: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        mixed_positions = mix(torch.from_numpy(positions).long()).numpy()
        states = to_device(keys.view(np.int64) ^ mixed_positions, logits.device)
        drawn = self._choose(logits, seen, states, _LIKELY_NUCLEUS)
        wide = np.flatnonzero(drawn == UNDECIDED)
        if len(wide):
            at = to_device(wide, logits.device)
            drawn[wide] = self._choose(logits[at], None if seen is None else seen[at], states[at], None)
        return drawn

    def _choose(
        self, logits: torch.Tensor, seen: torch.Tensor | None, states: torch.Tensor, max_sorted: int | None
    ) -> np.ndarray:
        chosen = []
        size = max(1, _CHUNK_LOGITS // logits.shape[1])
        for start in range(0, len(logits), size):
            part = slice(start, start + size)
            scores = logits[part]
            if self._penalties and seen is not None:
                scores = self._penalties.apply(scores, seen[part])
            if self._settings.temperature:
                chosen.append(self._draw(scores, self._settings, states[part], max_sorted))
            else:
                chosen.append(_argmax(scores))
        return torch.cat(chosen).cpu().numpy()


class Penalties:
    """The repetition penalty counts the prompt and the output, as in transformers; presence counts only the output."""

    def __init__(self, repetition: float, presence: float, slots: int, vocabulary: int, device: torch.device) -> None:
        self._repetition = repetition
        self._presence = presence
        self._index = partial(to_index, device=device)
        self._seen = torch.zeros((slots, vocabulary), dtype=torch.uint8, device=device)
        # The marks as tensors, since assigning a Python number would copy it to the device and wait for that.
        self._marks = torch.arange(3, dtype=torch.uint8, device=device)
        self._marked = np.zeros(slots, np.int32)  # leading tokens of each row that are in `_seen`

    def begin(self, slots: np.ndarray) -> None:
        self._seen.index_fill_(0, self._index(slots), 0)
        self._marked[slots] = 0

    def seen_by(self, plan: Plan, history: History) -> torch.Tensor:
        """[samples, vocabulary] where each token has occurred before each sample, counting its draft ancestors."""
        step = plan.step
        ancestors = _draft_ancestors(step.tokens, step.subtree_ends, step.sampled, plan.sample_starts)
        return self._seen_with(history, plan.slots, plan.sample_slots, ancestors)

    def seen_after(self, history: History, slots: np.ndarray, paths: np.ndarray) -> torch.Tensor:
        """The same, after the draft tokens `paths` [samples, depth]."""
        samples = np.indices(paths.shape)[0]
        return self._seen_with(history, np.unique(slots), slots, np.stack([samples, paths]))

    def _seen_with(self, history: History, rows: np.ndarray, slots: np.ndarray, drafted: np.ndarray) -> torch.Tensor:
        """Bring the slots `rows` up to date, and return the marks of `slots` with the (sample, token) pairs added."""
        for mark, ends in (_IN_PROMPT, history.prompt_lengths), (_IN_OUTPUT, history.lengths):
            token_slots, tokens = self._index(_tokens_between(history.tokens, rows, self._marked, ends))
            self._seen[token_slots, tokens] = self._marks[mark]
            self._marked[rows] = np.maximum(self._marked, ends)[rows]
        seen = self._seen[self._index(slots)]
        samples, tokens = self._index(drafted)
        seen[samples, tokens] = self._marks[_IN_OUTPUT]
        return seen

    def apply(self, logits: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        logits = logits.float()
        seen = seen[:, : logits.shape[1]]
        if self._repetition != 1:
            penalised = torch.where(logits < 0, logits * self._repetition, logits / self._repetition)
            logits = logits.where(seen == 0, penalised)
        if self._presence:
            logits = logits - self._presence * (seen == _IN_OUTPUT)
        return logits


@kernel
def _tokens_between(tokens: np.ndarray, slots: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """[2, n]: slots and their tokens."""
    pairs = np.empty((2, np.maximum(ends[slots] - starts[slots], 0).sum()), np.int64)
    count = 0
    for slot in slots:
        for at in range(starts[slot], ends[slot]):
            pairs[0, count] = slot
            pairs[1, count] = tokens[slot, at]
            count += 1
    return pairs


@kernel
def _draft_ancestors(
    tokens: np.ndarray, subtree_ends: np.ndarray, sampled: np.ndarray, sample_starts: np.ndarray
) -> np.ndarray:
    """[2, n]: samples, and the draft tokens that lead to them."""
    pairs = np.empty((2, (subtree_ends[sampled] - sampled).sum()), np.int64)
    count = 0
    for row in range(len(sample_starts) - 1):
        for sample in range(sample_starts[row] + 1, sample_starts[row + 1]):
            node = sampled[sample]
            for below in range(subtree_ends[node] - node):
                pairs[0, count] = sample + below
                pairs[1, count] = tokens[node]
                count += 1
    return pairs[:, :count]


def greedy(logits: torch.Tensor) -> np.ndarray:
    return _argmax(logits).cpu().numpy()


def _argmax(logits: torch.Tensor) -> torch.Tensor:
    """Each row's best token, or -1 where its logit isn't finite."""
    if logits.is_cpu and logits.dtype == torch.float32:
        scores = logits.numpy()  # numpy's argmax is vectorised and ten times faster than torch's
        tokens = scores.argmax(-1)
        return torch.from_numpy(np.where(np.isfinite(scores[np.arange(len(scores)), tokens]), tokens, -1))
    best, indices = logits.max(-1)
    return indices.where(best.isfinite(), -1)
