"""The inputs of a few of the target's layers, copied aside during each pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..packed import PackedModel


def default_layers(count: int) -> tuple[int, ...]:
    return tuple(min(max(layer, 0), count - 1) for layer in (2, count // 2, count - 3))


class FeatureTap:
    """It writes to one fixed buffer, so that CUDA graphs recorded afterwards fill it too."""

    def __init__(self, target: PackedModel, layers: Sequence[int], most_tokens: int) -> None:
        shape, width = target.shape, target.module.config.get_text_config().hidden_size
        self._buffer = torch.empty((most_tokens, len(layers), width), dtype=shape.dtype, device=shape.device)
        stack = next(
            module
            for module in target.module.get_decoder().modules()
            if isinstance(module, nn.ModuleList) and len(module) == shape.layers
        )
        for at, layer in enumerate(layers):
            stack[layer].register_forward_pre_hook(partial(self._copy, at), with_kwargs=True)

    @property
    def features(self) -> torch.Tensor:
        """[tokens, layers * width]. The first rows are those of the last pass."""
        return self._buffer.flatten(1)

    def _copy(self, at: int, layer: nn.Module, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        hidden = (positional[0] if positional else named["hidden_states"])[0]
        self._buffer[: len(hidden), at].copy_(hidden)
