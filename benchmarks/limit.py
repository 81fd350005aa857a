"""A CPU's limit: the time that a workload's arithmetic takes at the speed of the fastest matrix product."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_WIDTH = 384  # of square matrices that stay in a core's caches
_TRIES = 3
_PRODUCTS = 200  # on each core, in each try


class Arithmetic(NamedTuple):
    """A model's floating-point operations."""

    per_token: int  # in the linear layers
    per_sample: int  # in the output layer
    per_pair: int  # of a query and a key

    def of_rows(self, prompts: Sequence[int], outputs: Sequence[int], prefix: int) -> float:
        """What plain decoding needs for rows of these lengths, if their shared `prefix` is free. Drafts don't count."""
        total = 0.0
        for prompt, output in zip(prompts, outputs, strict=True):
            end = prompt + output - 1  # the last token is never computed
            pairs = (end * (end + 1) - prefix * (prefix + 1)) / 2
            total += (end - prefix) * self.per_token + output * self.per_sample + pairs * self.per_pair
        return total


def arithmetic_of(name: str) -> Arithmetic:
    """For a model without experts or sliding windows."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    layers = model.base_model.layers
    return Arithmetic(
        per_token=2 * sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2),
        per_sample=2 * model.get_output_embeddings().weight.numel(),
        per_pair=4 * sum(layer.self_attn.q_proj.out_features for layer in layers),
    )


def measure_peak() -> float:
    """Operations a second on all cores in float32, with torch's product or Redraft's, whichever is faster."""
    import torch

    from pipeline.model.cpu.linear import PanelLinear

    torch.set_num_threads(1)
    cores = os.cpu_count() or 1
    matrix = torch.rand(_WIDTH, _WIDTH)

    def speed(product: Callable[[torch.Tensor], torch.Tensor]) -> float:
        def repeat(_: int) -> None:
            for _ in range(_PRODUCTS):
                product(matrix)

        started = time.perf_counter()
        with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(repeat, range(cores)))
        return cores * _PRODUCTS * 2 * _WIDTH**3 / (time.perf_counter() - started)

    return max(max(speed(matrix.mm), speed(PanelLinear(matrix, None))) for _ in range(_TRIES))
