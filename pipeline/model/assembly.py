"""From a checkpoint to the fastest packed model that passes its checks."""

import logging
from typing import Any

import torch

from ..errors import brief
from . import hook
from .attention import cpu
from .attention.protocol import Backend, Scoring
from .attention.reference import ReferenceAttention
from .checks import check_attention, check_logits, probe_tokens, stock_logits
from .fused import can_fuse, fuse_layers
from .kv import KVShape
from .linear import PlainLinear, fastest_linear, replace_linears
from .loading import Checkpoint
from .packed import PackedModel
from .simd import share_threads_with_torch

log = logging.getLogger(__name__)


def assemble(checkpoint: Checkpoint, device: torch.device) -> PackedModel:
    share_threads_with_torch()
    model = checkpoint.load_weights(device)
    probe = probe_tokens(checkpoint.tokenizer, checkpoint.max_context)
    try:
        expected = stock_logits(model, probe)
        hook.install(model)
        shape, scorings = _survey(model, checkpoint.text_config.num_hidden_layers)
        check_logits(PackedModel(model, shape, ReferenceAttention), probe, expected)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unknown architecture can fail in any way
        raise checkpoint.refusal(f"on packed rows {brief(error)}") from error

    backend = _fastest_attention(shape, scorings)
    try:
        tuned = _tune(model, shape, scorings, backend)
        check_logits(tuned, probe, expected)
        return tuned
    except Exception as error:
        log.warning(f"The tuned layers failed their check ({brief(error)}). Using the stock layers, which are slower.")
    # Tuning replaces the weights in place, to keep memory flat.
    model = tuned = None  # type: ignore[assignment]
    model = checkpoint.load_weights(device)
    hook.install(model)
    return PackedModel(model, shape, backend)


class _Surveyor:
    """Stands in for attention, and notes what each layer asks of it."""

    def __init__(self) -> None:
        self.layers: list[int] = []
        self.sizes: set[tuple[int, ...]] = set()
        self.scorings: list[Scoring] = []

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        self.layers.append(layer)
        self.sizes.add((query.shape[1], key.shape[1], key.shape[2], value.shape[2]))
        self.scorings.append(scoring)
        return value.new_zeros(*query.shape[:2], value.shape[2])


@torch.inference_mode()
def _survey(model: Any, layers: int) -> tuple[KVShape, list[Scoring]]:
    surveyor = _Surveyor()
    model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=model.device), use_cache=False, paged=surveyor)
    if surveyor.layers != list(range(layers)):
        raise hook.Unpackable("not every layer uses transformers' attention interface (recurrent layers don't)")
    (heads, kv_heads, head_dim, value_dim), *others = surveyor.sizes
    if others or head_dim != value_dim:
        raise hook.Unpackable("its attention heads differ in size")
    return KVShape(layers, heads, kv_heads, head_dim, model.dtype, model.device), surveyor.scorings


def _fastest_attention(shape: KVShape, scorings: list[Scoring]) -> Backend:
    if not cpu.suits(shape):
        return ReferenceAttention
    try:
        check_attention(cpu.CpuAttention, shape, scorings)
        return cpu.CpuAttention
    except Exception as error:
        log.warning(f"The attention kernel failed its check ({brief(error)}). Using plain attention, which is slower.")
        return ReferenceAttention


def _tune(model: Any, shape: KVShape, scorings: list[Scoring], backend: Backend) -> PackedModel:
    make_linear = fastest_linear(shape.device, shape.dtype)
    fused = can_fuse(model)
    if fused:
        fuse_layers(model, scorings, make_linear)
    if make_linear is not PlainLinear:
        replace_linears(model, make_linear)
    return PackedModel(model, shape, backend, trims_last_layer=fused)
