"""The inputs of a few of the target's layers, copied aside during each pass."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from huggingface_hub import constants, snapshot_download
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ...config.sections import Model
from ..compatibility import Traits
from ..layers import Kernels
from ..packed import PackedModel
from .config import Design, Layer, head_misfit, plainly_named, refusing_head, require_shapes

_OUTSIDE_THE_LAYER = ("fc", "norm", "lm_head")


@dataclass(frozen=True)
class StoredHead:
    design: Design
    weights: dict[str, torch.Tensor]  # by the names of `Design.shapes`, and maybe embed_tokens
    target_ids: torch.Tensor  # [draft vocabulary]


def read_head(source: Model, target: Traits) -> StoredHead:
    with refusing_head(source.name, target.name):
        folder = Path(source.name if Path(source.name).is_dir() else _download(source))
        design = Design.from_config(json.loads((folder / "config.json").read_bytes()))
        if reason := head_misfit(design, target):
            raise ValueError(reason)
        rotary_of(design.layer)  # only transformers knows what each kind needs
        weights = {name: tensor.detach() for name, tensor in plainly_named(_read_tensors(folder)).items()}
        require_shapes(design, {name: tensor.shape for name, tensor in weights.items()})
        target_ids = torch.arange(design.draft_vocabulary) + weights.pop("d2t", torch.zeros(1)).long()
        if not 0 <= target_ids.min() <= target_ids.max() < design.layer.vocab_size:
            raise ValueError("its d2t leads outside its vocabulary")
    if not (is_known := target_ids < target.vocabulary).all():  # padding that the target lacks
        weights["lm_head"], target_ids = weights["lm_head"][is_known], target_ids[is_known]
    layers = design.target_layers or default_layers(target.layers)
    return StoredHead(replace(design, target_layers=layers, draft_vocabulary=len(target_ids)), weights, target_ids)


def encode_weights(weights: Mapping[str, torch.Tensor], target_ids: torch.Tensor, vocabulary: int) -> bytes:
    """As safetensors, in the layout of `Design.to_config`."""
    tensors = {
        f"{'' if name in _OUTSIDE_THE_LAYER else 'layers.0.'}{name}.weight": tensor.detach().to("cpu", torch.bfloat16)
        for name, tensor in weights.items()
    }
    target_ids = target_ids.cpu()
    tensors["d2t"] = target_ids - torch.arange(len(target_ids))
    tensors["t2d"] = torch.isin(torch.arange(vocabulary), target_ids)
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}, {"format": "pt"})


def _download(source: Model) -> str:
    def with_weights(pattern: str) -> str:
        # Given a commit, the hub's version 1 asks for its files even when offline.
        return snapshot_download(
            source.name,
            revision=source.revision,
            allow_patterns=["config.json", pattern],
            local_files_only=constants.HF_HUB_OFFLINE,
        )

    folder = with_weights("model*.safetensors")
    return folder if any(Path(folder).glob("model*.safetensors")) else with_weights("pytorch_model.bin")


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    if files := sorted(folder.glob("model*.safetensors")):
        return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}
    if not (folder / "pytorch_model.bin").is_file():
        raise ValueError("it has neither model.safetensors nor pytorch_model.bin")
    try:
        return torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
    except Exception as error:  # torch's own message advises running the pickle
        raise ValueError("its pytorch_model.bin is damaged, or holds more than weights") from error


class Entries(NamedTuple):
    inputs: torch.Tensor  # [entries, 2 * width] what attention projects
    residual: torch.Tensor  # [entries, width]
    cos: torch.Tensor  # [entries, head_dim]
    sin: torch.Tensor

    def take(self, at: torch.Tensor | slice) -> "Entries":
        return Entries(*(tensor[at] for tensor in self))


def rotary_of(layer: Layer) -> torch.nn.Module:
    """Of one attention head, since LlamaConfig refuses a width that the heads don't divide."""
    config = LlamaConfig(
        hidden_size=layer.head_dim,
        num_attention_heads=1,
        max_position_embeddings=layer.max_position_embeddings,
        rope_parameters=dict(layer.rope_parameters),
    )
    return LlamaRotaryEmbedding(config)


class HeadLayer:
    def __init__(
        self, design: Design, weights: Mapping[str, torch.Tensor], embedding: torch.Tensor, kernels: Kernels
    ) -> None:
        def joined(*names: str) -> torch.nn.Module:
            return kernels.linear(
                torch.cat([weights[name] for name in names]) if names[1:] else weights[names[0]], None
            )

        self._design, self._embedding, self._elementwise = design, embedding, kernels.elementwise
        self._norms = {name: weight for name, weight in weights.items() if name.endswith("norm")}
        self._rotary = rotary_of(design.layer).to(embedding.device)
        self._query, self._key_value = joined("self_attn.q_proj"), joined("self_attn.k_proj", "self_attn.v_proj")
        self._out, self._down = joined("self_attn.o_proj"), joined("mlp.down_proj")
        self._gate_up, self._scores = joined("mlp.gate_proj", "mlp.up_proj"), joined("lm_head")
        self.fuse = joined("fc")  # from the target's features to a state
        self.scale = design.scale

    def enter(self, states: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor) -> Entries:
        embedded = self._embedding[tokens.clamp_max(len(self._embedding) - 1)].to(states.dtype)
        normed = self._norm(states, "hidden_norm")
        cos, sin = self._rotary(states, positions[None])
        inputs = torch.cat([self._norm(embedded, "input_layernorm"), normed], 1)
        return Entries(inputs, normed if self._design.norm_before_residual else states, cos[0], sin[0])

    def queries(self, entries: Entries) -> torch.Tensor:
        return self._elementwise.rotate(self._heads(self._query(entries.inputs)), entries.cos, entries.sin)

    def keys_and_values(self, entries: Entries) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._heads(self._key_value(entries.inputs)).chunk(2, 1)
        return self._elementwise.rotate(keys, entries.cos, entries.sin), values

    def finish(self, attended: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The states for the next depth, and the logits over the draft vocabulary."""
        hidden = self._out(attended.flatten(1)) + residual
        inner = self._elementwise.gated_silu(self._gate_up(self._norm(hidden, "post_attention_layernorm")))
        hidden = self._down(inner) + hidden
        normed = self._norm(hidden, "norm")
        return normed if self._design.feeds_back_normed else hidden, self._scores(normed)

    def _norm(self, hidden: torch.Tensor, name: str) -> torch.Tensor:
        return self._elementwise.rms_norm(hidden, self._norms[name], self._design.layer.rms_norm_eps)

    def _heads(self, projected: torch.Tensor) -> torch.Tensor:
        return projected.unflatten(1, (-1, self._design.layer.head_dim))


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
