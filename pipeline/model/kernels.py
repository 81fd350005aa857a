"""Which kernels suit a device. They are only candidates: loading checks each."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..errors import brief
from .attention import Backend
from .cpu import attention as cpu_attention
from .cpu import elementwise as cpu_elementwise
from .elementwise import PLAIN, Elementwise
from .kv import KVShape
from .linear import LinearMaker, PlainLinear, fastest_cpu_linear
from .reference import ReferenceAttention

log = logging.getLogger(__name__)


class Kernels(NamedTuple):
    attention: Backend = ReferenceAttention
    elementwise: Elementwise = PLAIN
    linear: LinearMaker = PlainLinear
    new_recorder: Callable[[], Any] | None = None  # for steps of fixed shapes, which need this attention


def kernels_for(shape: KVShape) -> Kernels:
    if shape.device.type == "cuda":
        return gpu_kernels()
    if shape.device.type != "cpu" or shape.dtype != torch.float32:
        return Kernels()
    attention = cpu_attention.CpuAttention if cpu_attention.suits(shape) else ReferenceAttention
    return Kernels(attention, cpu_elementwise.KERNELS, fastest_cpu_linear())


def gpu_kernels() -> Kernels:
    try:
        from .gpu import attention, elementwise, graphs
    except ImportError as error:
        log.warning(f"The GPU kernels need Triton ({brief(error)}). Using plain torch, which is much slower.")
        return Kernels()
    return Kernels(attention.prepare, elementwise.KERNELS, PlainLinear, graphs.cuda_recorder)
