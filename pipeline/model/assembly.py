"""Builds the fastest packed model that passes its checks. `slow_paths` says whether it may fall back to a slower."""

import logging
from typing import TYPE_CHECKING, Any

import torch

from ..errors import JobError, brief
from .attention import ReferenceAttention, Scoring
from .checks import check_attention, check_logits, probe_tokens, stock_logits
from .cpu import attention as cpu_attention
from .cpu import elementwise as cpu_elementwise
from .cpu.layer import CpuLayer
from .cpu.linear import cpu_linear
from .cpu.screen import screened_output
from .cpu.threads import share_threads_with_torch
from .gpu.device import has_bfloat16, triton_fix
from .int8 import checked_product
from .kv_cache import KVShape
from .layer_parts import can_fuse, parts_of
from .layers import PLAIN, FusedLayer, Kernels, PlainLinear, replace_linears
from .packed import PackedModel, UnsupportedAttention, install_attention_hook
from .slow_paths import ALLOWED, SlowPaths

if TYPE_CHECKING:
    from .loading import Checkpoint

log = logging.getLogger(__name__)

_INT8_TOLERANCE = 0.5  # loose enough that only a broken layer fails
_SCREEN_PROBE = 4  # tokens


def assemble(
    checkpoint: "Checkpoint", device: torch.device, slow_paths: SlowPaths = ALLOWED, *, margin: float | None = None
) -> PackedModel:
    """Load the weights, refuse a model that is wrong on packed rows, and then swap in the fast layers.

    With a `margin`, the logits that are more than that below a sample's best may be estimates.
    """
    share_threads_with_torch()
    model = checkpoint.load_weights(device)
    probe = probe_tokens(checkpoint.tokenizer, checkpoint.max_context)
    try:
        expected = stock_logits(model, probe)
        if model.dtype == torch.float16 and not expected.isfinite().all():
            raise JobError(f"The model {checkpoint.name} overflows in float16. Set model.dtype: float32.")
        install_attention_hook(model)
        shape, scorings = _inspect_attention(model, checkpoint.text_config.num_hidden_layers)
        check_logits(PackedModel(model, shape, Kernels()), probe, expected)
    except (torch.OutOfMemoryError, JobError):
        raise
    except Exception as error:  # an unknown architecture can fail in any way
        raise checkpoint.unsupported(f"on packed rows {brief(error)}") from error
    if shape.dtype == torch.bfloat16 and not has_bfloat16(device):  # no error, since a stored run can't change it
        log.warning("This GPU only emulates bfloat16, which is slow. For a new run, set model.dtype: float16.")

    kernels = checked_kernels(shape, scorings, slow_paths)
    if checkpoint.quantize:
        kernels = kernels._replace(linear=checked_product(shape.device, slow_paths))
    try:
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        tuned = _tune(model, shape, scorings, kernels)
        check_logits(tuned, probe, expected, _INT8_TOLERANCE if checkpoint.quantize else None)
        if margin is not None and is_tied and (screen := screened_output(model, margin)):
            tuned.output_layer = screen
            check_logits(tuned, probe[:_SCREEN_PROBE], expected[:_SCREEN_PROBE], _INT8_TOLERANCE)
        return tuned
    except Exception as error:
        slow_paths.take(
            f"The tuned layers failed their check ({brief(error)}).",
            fix=_fix_on(device),
            instead="with the stock layers",
        )

    # Tuning replaced the weights in place to save memory, so they must be freed and loaded again.
    model = tuned = None  # type: ignore[assignment]
    model = checkpoint.load_weights(device)
    install_attention_hook(model)
    linear = kernels.linear if checkpoint.quantize else PlainLinear
    stock = PackedModel(model, shape, kernels._replace(linear=linear))
    if checkpoint.quantize:
        try:
            replace_linears(model, linear)
            check_logits(stock, probe, expected, _INT8_TOLERANCE)
        except Exception as error:
            raise checkpoint.unsupported(f"in int8 {brief(error)}; remove model.quantize") from error
    return stock


def checked_kernels(shape: KVShape, scorings: list[Scoring], slow_paths: SlowPaths) -> Kernels:
    """The device's kernels, or the plain attention and elementwise ones if its attention is wrong for this shape."""
    kernels = Kernels()
    try:
        kernels = kernels_for(shape)
        if kernels.attention is not ReferenceAttention:
            check_attention(kernels.attention, shape, scorings)
        return kernels
    except Exception as error:  # it may not even import, or compile
        slow_paths.take(
            f"The attention kernel failed its check ({brief(error)}).",
            fix=_fix_on(shape.device),
            instead="with plain attention, row by row",
        )
    return kernels._replace(attention=ReferenceAttention, elementwise=PLAIN, new_recorder=None)


def kernels_for(shape: KVShape) -> Kernels:
    """The fastest kernels for a device and dtype, not yet checked."""
    if shape.device.type == "cuda":
        return gpu_kernels()
    if shape.device.type != "cpu" or shape.dtype != torch.float32:
        return Kernels()
    attention = cpu_attention.CpuAttention if cpu_attention.supports(shape) else ReferenceAttention
    return Kernels(attention, cpu_elementwise.KERNELS, cpu_linear)


def gpu_kernels() -> Kernels:
    from .gpu import attention, elementwise, graphs  # these import Triton

    return Kernels(attention.prepare, elementwise.KERNELS, PlainLinear, graphs.cuda_recorder)


def _fix_on(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    return triton_fix() or "Try another model.dtype, and check that triton is the version that this torch asks for."


def _tune(model: Any, shape: KVShape, scorings: list[Scoring], kernels: Kernels) -> PackedModel:
    fused = can_fuse(model) and fuse_layers(model.base_model.layers, scorings, kernels)
    if kernels.linear is not PlainLinear:
        replace_linears(model, kernels.linear)
    return PackedModel(model, shape, kernels, is_fused=fused)


def fuse_layers(layers: Any, scorings: list[Scoring], kernels: Kernels) -> bool:
    """If it returns True, the model must be called with `kept_tokens`, and gives logits for those tokens alone."""
    for kind in CpuLayer, FusedLayer:
        if kind.supports(parts_of(layers[0]), kernels):
            for index, scoring in enumerate(scorings):
                stock = layers[index]
                layers[index] = kind(parts_of(stock), scoring, kernels, is_last=index == len(scorings) - 1)
                layers[index].attention_type = getattr(stock, "attention_type", None)  # some models pick masks by it
            return True
    return False


class _AttentionSpy:
    """Stands in for attention, and records how each layer calls it."""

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
def _inspect_attention(model: Any, layers: int) -> tuple[KVShape, list[Scoring]]:
    """Learn the sizes and options of attention from a forward pass, since configs have no common names for them."""
    spy = _AttentionSpy()
    model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=model.device), use_cache=False, paged=spy)
    if spy.layers != list(range(layers)):
        raise UnsupportedAttention("not every layer uses transformers' attention interface (recurrent layers don't)")
    (heads, kv_heads, head_dim, value_dim), *others = spy.sizes
    if others or head_dim != value_dim:
        raise UnsupportedAttention("its attention heads differ in size")
    return KVShape(layers, heads, kv_heads, head_dim, model.dtype, model.device), spy.scorings
