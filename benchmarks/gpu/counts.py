"""Counts what a step asks of a GPU, without one, for Qwen3-4B's shape in bfloat16.

The code runs on torch's meta device, which has shapes and no values. A call is a torch operator that computes or
copies, or the launch of a Triton kernel. Its bytes are those of its inputs and outputs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import KernelInterface

from pipeline.config.sections import Sampling
from pipeline.engine.sampling import Sampler
from pipeline.model import draws
from pipeline.model.assembly import fuse_layers, gpu_kernels
from pipeline.model.attention import Scoring
from pipeline.model.gpu import attention
from pipeline.model.gpu import draws as gpu_draws
from pipeline.model.gpu.layout import BLOCK_FIELDS, StepViews
from pipeline.model.kv_cache import KVCache, KVShape
from pipeline.model.step import chain_step, pages_for

from .task import SHAPES, show

SAMPLES = 512
SETTINGS = {
    "top-k 20, top-p 0.8": Sampling(temperature=0.7, top_k=20, top_p=0.8),
    "top-p 0.8": Sampling(temperature=0.7, top_p=0.8),
    "temperature alone": Sampling(temperature=0.7),
}
_META = torch.device("meta")
_QWEN = SHAPES["qwen3-4b"]
_KV_SHAPE = KVShape(1, _QWEN.num_attention_heads, _QWEN.num_key_value_heads, _QWEN.head_dim, torch.bfloat16, _META)
_H100_PROCESSORS = 132
_KERNEL_PASSES = 2  # the sampling kernel goes through the logits at most this often


@dataclass
class Counts:
    calls: int = 0
    bytes: int = 0
    waits: int = 0  # transfers to the host. Any other look at a meta tensor raises


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.counts.waits += 1
            result = torch.zeros(args[0].shape, dtype=args[0].dtype)
        else:
            result = function(*args, **kwargs or {})
        if not function.is_view and "empty" not in function.__name__:
            is_gather = function is torch.ops.aten.index.Tensor  # it reads no more than it returns
            self.add([result, result] if is_gather else [args, result])
        return result

    def add(self, operands: Any, passes: int = 1) -> None:
        tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        self.counts.calls += bool(tensors)
        self.counts.bytes += passes * sum(tensor.nbytes for tensor in tensors)


@contextmanager
def counting() -> Iterator[Counts]:
    def launcher(kernel: Any, grid: Any) -> Any:
        return lambda *operands, **constants: counter.add(operands, _KERNEL_PASSES)

    with _Counter() as counter, patch.object(KernelInterface, "__getitem__", launcher):
        yield counter.counts


def count_sampling(settings: Sampling, draw: draws.DrawKernel) -> Counts:
    logits = torch.empty(SAMPLES, _QWEN.vocab_size, dtype=torch.bfloat16, device=_META)
    sampler = Sampler(settings, SAMPLES, _QWEN.vocab_size, _META, draw)
    with counting() as counts:
        sampler._sample(logits, None, np.zeros(SAMPLES, np.uint64), np.zeros(SAMPLES, np.int64))
    return counts


def count_layer(rows: int, cached: int) -> tuple[int, int]:
    """In a step of decoding on an H100: a layer's kernels, and the thread blocks of attention that have work."""
    config = transformers.AutoConfig.for_model(**_QWEN._replace(num_hidden_layers=2)._asdict())
    with _META:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
        hidden = torch.empty(1, rows, _QWEN.hidden_size, dtype=torch.bfloat16)
        angles = torch.empty(1, rows, _QWEN.head_dim, dtype=torch.bfloat16)
    fuse_layers(model.base_model.layers, [Scoring(1.0)] * 2, gpu_kernels())

    step = chain_step([[0]] * rows, [cached] * rows, np.zeros((rows, pages_for(cached + 1))))
    with patch.object(attention, "_PROCESSORS_WITHOUT_GPU", _H100_PROCESSORS):
        layout = attention.layout_for(_KV_SHAPE, rows, rows, rows)
        packed = layout.pack(step)
        paged = attention.TritonAttention(KVCache(_KV_SHAPE, 1), layout.split(torch.from_numpy(packed).to(_META)))
    with counting() as counts:
        model.base_model.layers[0](hidden, position_embeddings=(angles, angles), paged=paged, kept_tokens=None)
    return counts.calls, _blocks_with_queries(layout.split(packed)) * _KV_SHAPE.kv_heads


def _blocks_with_queries(views: StepViews) -> int:
    blocks = np.concatenate([views.narrow_blocks, views.wide_blocks]).reshape(-1, BLOCK_FIELDS)
    return int((blocks[:, 1] > blocks[:, 0]).sum())


def main() -> None:
    print(f"Sampling {SAMPLES} tokens of {_QWEN.vocab_size:,}.")
    for label, settings in SETTINGS.items():
        for way, draw in ("plain torch", draws.draw_tokens), ("Triton", gpu_draws.draw_tokens):
            counts = count_sampling(settings, draw)
            show(f"{label}, {way}", f"{counts.calls} calls, {counts.bytes / 1e9:.2f} GB, {counts.waits} wait")
    print("A layer, in a step of decoding on an H100")
    for rows, cached in (1, 8192), (8, 8192), (512, 700):
        kernels, blocks = count_layer(rows, cached)
        unsplit = rows * _KV_SHAPE.kv_heads
        show(f"{rows} x {cached:,} keys", f"{kernels} kernels, attention in {blocks} thread blocks ({unsplit} unsplit)")


if __name__ == "__main__":
    main()
