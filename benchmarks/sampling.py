"""The CPU's sampling kernel beside plain torch, on one core.

The logits follow Zipf's law, from rows in which one token has nearly all the weight to rows with a wide nucleus.
"""

import time
from collections import defaultdict
from statistics import median

import numba
import numpy as np
import torch

from pipeline.config.sections import Sampling
from pipeline.engine.sampling import Sampler
from pipeline.model import draws
from pipeline.model.cpu import draws as cpu_draws

from .common import show, show_header

_SAMPLES = 64
_REPEATS = 7
_SETTINGS = {
    "top-p 0.9": Sampling(temperature=0.7, top_p=0.9),
    "top-k 20, top-p 0.8": Sampling(temperature=0.7, top_k=20, top_p=0.8),
}


def measure(settings: Sampling, vocabulary: int) -> tuple[float, float, int]:
    """Microseconds a sample for plain torch and for the kernel, and how many of their tokens differ."""
    times = defaultdict(list)
    differing = 0
    for repeat in range(_REPEATS):
        ranks = torch.stack([torch.randperm(vocabulary) + 1 for _ in range(_SAMPLES)])
        logits = -torch.linspace(1, 4, _SAMPLES)[:, None] * ranks.log()
        tokens = []
        for draw in draws.draw_tokens, cpu_draws.draw_tokens:
            sampler = Sampler(settings, _SAMPLES, vocabulary, logits.device, draw)
            started = time.process_time()
            tokens.append(sampler._sample(logits, None, np.arange(_SAMPLES, dtype=np.uint64), np.full(1, repeat)))
            times[draw].append(1e6 * (time.process_time() - started) / _SAMPLES)
        differing += int((tokens[0] != tokens[1]).sum())
    return median(times[draws.draw_tokens]), median(times[cpu_draws.draw_tokens]), differing


def main() -> None:
    torch.set_num_threads(1)
    numba.set_num_threads(1)
    torch.manual_seed(0)
    show_header("settings", "vocabulary", "plain torch, µs", "kernel, µs", "ratio", "tokens that differ")
    for label, settings in _SETTINGS.items():
        for vocabulary in 49_152, 151_936:
            plain, kernel, differing = measure(settings, vocabulary)
            show(label, f"{vocabulary:,}", f"{plain:.0f}", f"{kernel:.0f}", f"{plain / kernel:.1f}", differing)


if __name__ == "__main__":
    main()
