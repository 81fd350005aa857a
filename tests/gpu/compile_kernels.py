"""Compiles the kernels for a CUDA capability, without a GPU, and prints the shared memory that each needs."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pipeline.config.sections import Sampling
from pipeline.model.gpu import attention, draws, elementwise
from pipeline.model.gpu.layout import NARROW, WIDE
from pipeline.model.kv_cache import KVCache, KVShape

# The arguments that aren't tensors in the model's dtype.
ARGUMENTS = {
    **dict.fromkeys(["slot_mapping", "blocks", "pages", "positions", "subtree_ends", "part_starts"], "*i32"),
    **dict.fromkeys(["part_outputs", "part_logs"], "*fp32"),
    **dict.fromkeys(["states", "tokens"], "*i64"),
    **dict.fromkeys(["scale", "epsilon", "top_p"], "fp32"),
    **dict.fromkeys(["window", "vocabulary", "top_count"], "i32"),
}
TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


def build(kernel, dtype, constants, options=None):
    def type_of(name):
        if name in constants:
            return "constexpr"
        return "i32" if name.endswith("_stride") else ARGUMENTS.get(name, TYPES[dtype])

    signature = {name: type_of(name) for name in kernel.arg_names}
    # As at a real launch, where alignment lets loads be staged through shared memory.
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] in "*i"}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=options)
    assert compiled.asm["cubin"]
    print(compiled.name, compiled.metadata.shared)
    return compiled


for dtype, head_dim, queries, softcap in [
    (torch.bfloat16, 128, NARROW, 0),
    (torch.bfloat16, 128, WIDE, 0),
    (torch.float16, 256, WIDE, 50),
    (torch.float32, 64, NARROW, 0),
    (torch.float32, 256, WIDE, 0),
]:
    cache = KVCache(KVShape(1, 32, 8, head_dim, dtype, torch.device("meta")), 1)
    constants = attention.attend_constants(cache, queries, softcap)
    build(attention.attend_kernel, dtype, constants, attention.launch_options(cache.shape))
build(attention.store_kernel, torch.bfloat16, attention.store_constants(cache))
build(attention.merge_kernel, torch.bfloat16, attention.merge_constants(cache.shape))
for dtype, top_k, top_p in (torch.bfloat16, 20, 0.8), (torch.float32, 0, 0.8), (torch.float16, 0, 1):
    constants = draws.draw_constants(Sampling(top_k=top_k, top_p=top_p), 1000)
    compiled = build(draws.draw_kernel, dtype, constants, draws.LAUNCH_OPTIONS)
    assert "lg2.approx" not in compiled.asm["ptx"]  # it is too coarse near 1, where the waits that win lie
build(elementwise.rms_norm_kernel, torch.bfloat16, {"WIDTH": 576, "LANES": 1024})
heads = {"HEADS": 40, "HALF": 64, "HEAD_LANES": 64, "HALF_LANES": 64}
build(elementwise.rotate_kernel, torch.bfloat16, heads)
build(elementwise.rotate_kernel, torch.bfloat16, heads | {"norm_weight": None})
build(elementwise.gated_silu_kernel, torch.bfloat16, {"WIDTH": 14336, "LANES": 1024})
