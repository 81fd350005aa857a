"""Invented documents and their rewrites. Random weights write nothing that a draft could guess, so these stand in."""

from itertools import count, islice, product
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline.config.sections import Sampling
from pipeline.drafting.protocol import History
from pipeline.engine.planning import Plan
from pipeline.engine.sampling import Sampler
from pipeline.requests import Request

from .task import Task

_LENGTH_SPREAD = 0.25  # rows of one length would all end in the same step
_NUMBER_EVERY = 40  # words of the vocabulary; the checks spend their time on facts


def make_tokenizer(vocabulary: int) -> Any:
    """Each token is a word. The first ones are the shortest, and `Script` draws them most often."""
    syllables = [consonant + vowel for consonant in "bcdfghklmnprstvwz" for vowel in "aeiou"]
    invented = ("".join(parts) for length in count(1) for parts in product(syllables, repeat=length))
    words = [",", ".", *islice(invented, vocabulary - 2)]
    ids = {(word if (at + 1) % _NUMBER_EVERY else str(at)): at for at, word in enumerate(words)}
    backend = Tokenizer(models.WordLevel(ids, unk_token=","))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


class Script:
    """Makes requests without end. Each one's answer copies its prompt, with a share of the tokens `edited`."""

    def __init__(self, task: Task, in_flight: int, edited: float) -> None:
        self._task = task
        self._edited = edited
        self._random = np.random.default_rng(0)
        self._cumulative = np.cumsum(1 / np.arange(3, task.shape.vocab_size + 3))  # Zipf's law
        self._ids = count()
        width = int((1 + _LENGTH_SPREAD) * (task.tokens_in + task.tokens_out)) + 3
        self.rows = np.zeros((8 * in_flight, width), np.int64)  # prompt and answer, by a request's key

    def request(self, share_left: float = 1.0) -> Request:
        scale = self._random.uniform(1 - _LENGTH_SPREAD, 1 + _LENGTH_SPREAD)
        prompt = self._words(max(1, round(scale * self._task.tokens_in)))
        answer = np.resize(prompt, max(1, round(share_left * scale * self._task.tokens_out)))
        answer = np.where(self._random.random(len(answer)) < self._edited, self._words(len(answer)), answer)
        number = next(self._ids)
        key = number % len(self.rows)
        self.rows[key, : len(prompt) + len(answer)] = np.concatenate([prompt, answer])
        return Request(number, prompt, len(answer), key)

    def _words(self, length: int) -> np.ndarray:
        return np.searchsorted(self._cumulative, self._random.random(length) * self._cumulative[-1]).astype(np.int32)


class ScriptedSampler(Sampler):
    """Samples as usual, which takes the usual time, and then gives the script's tokens instead."""

    def __init__(self, script: Script, settings: Sampling, slots: int, vocabulary: int, device: torch.device) -> None:
        super().__init__(settings, slots, vocabulary, device)
        self._script = script
        self.decoded_rows = 0  # summed over the steps

    def sample(self, logits: torch.Tensor | None, plan: Plan, history: History, keys: np.ndarray) -> np.ndarray:
        if logits is not None and (super().sample(logits, plan, history, keys) < 0).any():
            raise FloatingPointError("the model's logits are not numbers")
        self.decoded_rows += int(np.count_nonzero(np.diff(plan.sample_starts)))
        return self._script.rows[keys[plan.sample_slots], plan.step.positions[plan.step.sampled] + 1]
