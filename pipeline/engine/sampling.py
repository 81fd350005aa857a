"""Choosing tokens on the device. A draw depends on its row's key and its position, and on nothing else."""

from functools import partial

import numba
import numpy as np
import torch
import torch.nn.functional as F

from ..config.sections import Sampling
from ..drafting.protocol import History
from ..model.transfer import to_device, to_index
from .planning import Plan

_IN_PROMPT, _IN_OUTPUT = 1, 2


class Penalties:
    """Repetition counts the prompt and the output, as in transformers; presence counts the output alone."""

    def __init__(self, repetition: float, presence: float, slots: int, vocabulary: int, device: torch.device) -> None:
        self._repetition, self._presence = repetition, presence
        self._index = partial(to_index, device=device)
        self._seen = torch.zeros((slots, vocabulary), dtype=torch.uint8, device=device)
        self._marks = torch.arange(
            3, dtype=torch.uint8, device=device
        )  # a Python number would be copied and waited for
        self._noted = np.zeros(slots, np.int32)  # tokens of each row that `_seen` knows

    def begin(self, slots: np.ndarray) -> None:
        self._seen.index_fill_(0, self._index(slots), 0)
        self._noted[slots] = 0

    def seen_by(self, plan: Plan, history: History) -> torch.Tensor:
        """[samples, vocabulary] marks of where each token has stood."""
        step = plan.step
        ancestors = _draft_ancestors(step.tokens, step.subtree_ends, step.sampled, plan.sample_starts)
        return self._seen_with(history, plan.slots, plan.sample_slots, ancestors)

    def seen_after(self, history: History, slots: np.ndarray, paths: np.ndarray) -> torch.Tensor:
        """The same, after the draft tokens `paths` [samples, depth]."""
        return self._seen_with(history, np.unique(slots), slots, np.stack([np.indices(paths.shape)[0], paths]))

    def _seen_with(self, history: History, rows: np.ndarray, slots: np.ndarray, drafted: np.ndarray) -> torch.Tensor:
        for mark, ends in (_IN_PROMPT, history.prompt_lengths), (_IN_OUTPUT, history.lengths):
            own, tokens = self._index(_tokens_between(history.tokens, rows, self._noted, ends))
            self._seen[own, tokens] = self._marks[mark]
            self._noted[rows] = np.maximum(self._noted, ends)[rows]
        seen, (samples, tokens) = self._seen[self._index(slots)], self._index(drafted)
        seen[samples, tokens] = self._marks[_IN_OUTPUT]
        return seen

    def apply(self, logits: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        logits, seen = logits.float(), seen[:, : logits.shape[1]]
        if self._repetition != 1:
            penalised = torch.where(logits < 0, logits * self._repetition, logits / self._repetition)
            logits = logits.where(seen == 0, penalised)
        return logits - self._presence * (seen == _IN_OUTPUT) if self._presence else logits


@numba.njit(cache=True)
def _tokens_between(tokens: np.ndarray, slots: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """[2, n]: slots and their tokens."""
    pairs, count = np.empty((2, np.maximum(ends[slots] - starts[slots], 0).sum()), np.int64), 0
    for slot in slots:
        for at in range(starts[slot], ends[slot]):
            pairs[0, count], pairs[1, count] = slot, tokens[slot, at]
            count += 1
    return pairs


@numba.njit(cache=True)
def _draft_ancestors(
    tokens: np.ndarray, subtree_ends: np.ndarray, sampled: np.ndarray, sample_starts: np.ndarray
) -> np.ndarray:
    """[2, n]: samples, and the draft tokens that lead to them."""
    pairs, count = np.empty((2, (subtree_ends[sampled] - sampled).sum()), np.int64), 0
    for row in range(len(sample_starts) - 1):
        for sample in range(sample_starts[row] + 1, sample_starts[row + 1]):
            node = sampled[sample]
            for below in range(subtree_ends[node] - node):
                pairs[0, count], pairs[1, count] = sample + below, tokens[node]
                count += 1
    return pairs[:, :count]


_BLOCK = 256
_LIKELY_NUCLEUS = 512
_UNDECIDED = -2
_CHUNK_LOGITS = 1 << 25  # logits handled at once: bounds the memory of their float32 copies


class Sampler:
    def __init__(self, settings: Sampling, slots: int, vocabulary: int, device: torch.device) -> None:
        self._settings = settings
        self._penalties = None
        if settings.repetition_penalty != 1 or settings.presence_penalty:
            self._penalties = Penalties(
                settings.repetition_penalty, settings.presence_penalty, slots, vocabulary, device
            )
        self.takes_the_best = not settings.temperature and not self._penalties

    def begin(self, slots: np.ndarray) -> None:
        if self._penalties:
            self._penalties.begin(slots)

    def sample(self, logits: torch.Tensor, plan: Plan, history: History, keys: np.ndarray) -> np.ndarray:
        """A token for each of the plan's samples, or -1 where the logits aren't numbers.

        One transfer to the host, and a second only where a nucleus is too wide for the head that is tried first.
        """
        if not len(logits):
            if logits.is_cuda:
                torch.cuda.synchronize(logits.device)  # or the step would be timed as if it were free
            return np.zeros(0, np.int64)
        if self.takes_the_best:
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
        states = to_device(keys.view(np.int64) ^ _mix(torch.from_numpy(positions).long()).numpy(), logits.device)
        drawn = self._choose(logits, seen, states, _LIKELY_NUCLEUS)
        if len(wide := np.flatnonzero(drawn == _UNDECIDED)):
            at = to_device(wide, logits.device)
            drawn[wide] = self._choose(logits[at], None if seen is None else seen[at], states[at], None)
        return drawn

    def _choose(
        self, logits: torch.Tensor, seen: torch.Tensor | None, states: torch.Tensor, head: int | None
    ) -> np.ndarray:
        chosen, size = [], max(1, _CHUNK_LOGITS // logits.shape[1])
        for part in (slice(start, start + size) for start in range(0, len(logits), size)):
            own = (
                self._penalties.apply(logits[part], seen[part])
                if self._penalties and seen is not None
                else logits[part]
            )
            if self._settings.temperature:
                chosen.append(draw(distribution(own, self._settings, head), states[part]))
            else:
                chosen.append(_best(own))
        return torch.cat(chosen).cpu().numpy()


def greedy(logits: torch.Tensor) -> np.ndarray:
    return _best(logits).cpu().numpy()


def _best(logits: torch.Tensor) -> torch.Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:
        scores = logits.numpy()  # numpy's argmax is vectorised and ten times faster than torch's
        tokens = scores.argmax(-1)
        return torch.from_numpy(np.where(np.isfinite(scores[np.arange(len(scores)), tokens]), tokens, -1))
    best, indices = logits.max(-1)
    return indices.where(best.isfinite(), -1)


def distribution(logits: torch.Tensor, settings: Sampling, head: int | None = None) -> torch.Tensor:
    """Temperature, then top-k, then nucleus, as in transformers. Ties at a border stay in. Not normalised.

    Sorting a whole vocabulary costs more than a small model. With `head`, only so many tokens are, and a row whose
    nucleus is wider comes back as zeros.
    """
    logits = logits.float()
    probs = ((logits - logits.amax(-1, keepdim=True)) / max(settings.temperature, 1e-30)).softmax(-1)
    if 0 < settings.top_k < probs.shape[1]:
        top = probs.topk(settings.top_k).values
        mass = probs.masked_fill(probs < top[:, -1:], 0).sum(-1, keepdim=True)
        least = _nucleus_border(top / mass, top, settings.top_p) if settings.top_p < 1 else top[:, -1:]
    elif settings.top_p < 1 and head and head < probs.shape[1]:
        top = probs.topk(head).values
        is_wider = top.cumsum(-1)[:, -1:] < settings.top_p
        least = _nucleus_border(top, top, settings.top_p).masked_fill(is_wider, torch.inf)
    elif settings.top_p < 1:
        top = probs.sort(descending=True).values
        least = _nucleus_border(top, top, settings.top_p)
    else:
        return probs
    return probs.masked_fill(probs < least, 0)


def _nucleus_border(shares: torch.Tensor, values: torch.Tensor, top_p: float) -> torch.Tensor:
    """The value of the token whose share crosses `top_p`."""
    before = (shares.cumsum(-1) < top_p).sum(-1, keepdim=True)
    return values.gather(1, before.clamp_max(values.shape[1] - 1))


def draw(weights: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """One token for each row of `weights`, decided by the row's int64 state.

    An exponential race picks a block of the vocabulary, and another a token in it. Unlike inverting the cumulative
    sum, a race changes its winner under rounding only at a near tie; and two small ones need little noise.
    """
    blocks = F.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    lanes = torch.arange(1, blocks.shape[1] + _BLOCK + 1, device=weights.device)
    bits = _mix(_mix(states)[:, None] + lanes * _signed(0x9E3779B97F4A7C15)) & (2**23 - 1)
    waits = -((bits + 0.5) / 2**23).log()
    best, block = (blocks.sum(-1) / waits[:, _BLOCK:]).max(-1)
    within = (blocks[torch.arange(len(blocks), device=weights.device), block] / waits[:, :_BLOCK]).argmax(-1)
    return (block * _BLOCK + within).where(best.isfinite(), -1).where(best != 0, _UNDECIDED)


def _mix(value: torch.Tensor) -> torch.Tensor:
    """SplitMix64's finaliser on int64, whose products wrap alike on every device."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        value = (value ^ ((value >> shift) & (2 ** (64 - shift) - 1))) * _signed(factor)
    return value


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value
