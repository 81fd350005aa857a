"""How much a worker takes on at once: rows, tokens in a pass, and pages of KV cache."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ..config.sections import Workers
from ..errors import JobError
from ..model.kv_cache import KVShape
from ..model.step import pages_for

_MB = 2**20
_MIN_CACHE_TOKENS = 1024  # a GPU whose KV cache would hold fewer is refused
_GPU_HEADROOM = 0.08  # of a worker's GPU memory, for activations and CUDA's own use
_MIN_GPU_HEADROOM = 1024 * _MB
_LOGITS_SHARE = 0.125  # of the GPU memory that the weights leave
_MIN_DRAFT_SAMPLES = 32
_OPTIONAL_DRAFTING_SHARE = 0.1  # of a GPU's memory for KV caches
_CPU_IDLE_TOKENS = 8192
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Capacity:
    rows: int  # in flight
    pass_tokens: int  # known tokens in a pass; drafts may add as many again
    pages: int  # of the target's KV cache
    drafting_pages: int = 0  # of each draft model's KV cache
    samples: int = sys.maxsize  # tokens of a pass that get logits: one for each row, and the draft tokens
    idle_pages: int = sys.maxsize  # that stay cached, although no row holds them, while there are still free ones


def choose_capacity(
    settings: Workers,
    shape: KVShape,
    vocabulary: int,
    max_context: int,
    memory_share: float,
    *,
    is_int8: bool = False,
    drafting_page_bytes: int = 0,
    drafting_state_bytes: int = 0,
    drafting_is_optional: bool = False,
) -> Capacity:
    """Call this with the weights in place. `memory_share` is this worker's part of the device's memory."""
    on_cpu = shape.device.type == "cpu"
    default_rows = 64 if on_cpu else 512
    rows = default_rows if settings.batch_size == "auto" else settings.batch_size
    pass_tokens = max(512 if on_cpu else 2048, rows)
    samples = rows + pass_tokens

    left = memory_left(shape.device, memory_share)
    if shape.device.type == "cuda":
        # Logits are held three times: in a CUDA graph, in the buffer that all graphs share, and as float32 to sample.
        # An int8 head has its sums and their rescaled copy besides.
        sample_bytes = vocabulary * (2 * shape.dtype.itemsize + (18 if is_int8 else 4))
        fitting = int(_LOGITS_SHARE * left / sample_bytes)
        if settings.batch_size == "auto":
            rows = min(rows, max(fitting // 2, _MIN_DRAFT_SAMPLES))
        samples = min(rows + pass_tokens, max(fitting, rows + _MIN_DRAFT_SAMPLES))
        memory = left - samples * sample_bytes
    else:
        memory = 0.5 * left

    if settings.kv_cache_mb != "auto":
        memory = settings.kv_cache_mb * _MB
    elif not on_cpu and memory < shape.page_bytes * pages_for(min(max_context, _MIN_CACHE_TOKENS)):
        raise JobError(
            "The model's weights and a batch's logits leave no room for a KV cache in the worker's GPU memory. "
            "Raise workers.gpus, lower workers.count or workers.batch_size, or use a smaller model or a larger GPU."
        )

    page_bytes = shape.page_bytes + drafting_state_bytes
    drafting_share = drafting_page_bytes / (page_bytes + drafting_page_bytes)  # gives both as many pages
    if drafting_is_optional and not on_cpu:
        # On a GPU the KV cache bounds the batch, and in a large batch `auto` seldom asks a draft model.
        drafting_share = min(drafting_share, _OPTIONAL_DRAFTING_SHARE)
    row_pages = pages_for(max_context) + 1
    pages_alone = max(2, min(int(memory // shape.page_bytes), (rows + 1) * row_pages))
    pages_beside_drafting = int((1 - drafting_share) * memory // page_bytes)
    # Draft models take their share, but never the pages of the longest row, or they would change what can be written.
    pages = min(pages_alone, max(2 * row_pages, pages_beside_drafting))
    bytes_left = max(0, int(memory - pages * page_bytes))
    drafting_pages = min(2 * pages, bytes_left // max(1, drafting_page_bytes))
    # A CPU's pages take memory only once they are used, so caching every prompt would fill it for little gain.
    idle_pages = pages_for(_CPU_IDLE_TOKENS) if on_cpu and settings.kv_cache_mb == "auto" else pages
    return Capacity(rows, pass_tokens, pages, drafting_pages, samples, idle_pages)


def memory_left(device: torch.device, share: float) -> float:
    """The bytes that a worker with this `share` of the device may still take."""
    return _gpu_memory_left(device, share) if device.type == "cuda" else share * _host_memory_left()


def _host_memory_left() -> int:
    left = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            left = min(left, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return left


def _gpu_memory_left(device: torch.device, share: float) -> float:
    """Workers that share a card load at the same time, so each keeps to its part even while more is free."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    headroom = max(_GPU_HEADROOM * share * total, _MIN_GPU_HEADROOM)
    return min(free, share * total - torch.cuda.memory_reserved(device)) - headroom
