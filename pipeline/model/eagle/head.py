"""An EAGLE-3 head: its weight files, its one layer, and the hook that copies its features from the target.

The head has its own KV cache. Entry t of a row pairs the hidden state at position t with token t + 1, and predicts
token t + 2.
"""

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
from ..compatibility import ModelInfo
from ..layers import Kernels, rms_norm
from ..packed import PackedModel
from .config import HeadConfig, LayerConfig, head_incompatibility, normalize_names, require_shapes, wrap_head_errors

_OUTSIDE_THE_LAYER = ("fc", "norm", "lm_head")


@dataclass(frozen=True)
class StoredHead:
    """A head as it was read from its files."""

    config: HeadConfig
    weights: dict[str, torch.Tensor]  # by the names of `HeadConfig.shapes`, and maybe embed_tokens
    target_ids: torch.Tensor  # [draft vocabulary] the target's id of each token


def read_head(source: Model, target: ModelInfo) -> StoredHead:
    """Load a head from a folder or the hub, and refuse one that doesn't suit `target`."""
    with wrap_head_errors(source.name, target.name):
        folder = Path(source.name if Path(source.name).is_dir() else _download(source))
        config = HeadConfig.from_config(json.loads((folder / "config.json").read_bytes()))
        if reason := head_incompatibility(config, target):
            raise ValueError(reason)
        _make_rotary(config.layer)  # to fail early, since only transformers knows which parameters each type needs
        weights = {name: tensor.detach() for name, tensor in normalize_names(_read_tensors(folder)).items()}
        require_shapes(config, {name: tensor.shape for name, tensor in weights.items()})
        # d2t holds what to add to each draft id to get the target's id.
        target_ids = torch.arange(config.draft_vocabulary) + weights.pop("d2t", torch.zeros(1)).long()
        if not 0 <= target_ids.min() <= target_ids.max() < config.layer.vocab_size:
            raise ValueError("its d2t leads outside its vocabulary")
    is_known = target_ids < target.vocabulary
    if not is_known.all():  # the head's vocabulary has padding that the target's lacks
        weights["lm_head"] = weights["lm_head"][is_known]
        target_ids = target_ids[is_known]
    layers = config.target_layers or default_layers(target.layers)
    return StoredHead(replace(config, target_layers=layers, draft_vocabulary=len(target_ids)), weights, target_ids)


def encode_weights(weights: Mapping[str, torch.Tensor], target_ids: torch.Tensor, vocabulary: int) -> bytes:
    """The content of model.safetensors, in the layout of vLLM's speculators."""
    tensors = {}
    for name, tensor in weights.items():
        prefix = "" if name in _OUTSIDE_THE_LAYER else "layers.0."
        tensors[f"{prefix}{name}.weight"] = tensor.detach().to("cpu", torch.bfloat16)
    target_ids = target_ids.cpu()
    tensors["d2t"] = target_ids - torch.arange(len(target_ids))
    tensors["t2d"] = torch.isin(torch.arange(vocabulary), target_ids)
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}, {"format": "pt"})


def _download(source: Model) -> str:
    def with_weights(pattern: str) -> str:
        # Without local_files_only, huggingface_hub 1.x asks for a commit's file list even when offline.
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
    """The head's layer just before attention, for a batch of entries."""

    inputs: torch.Tensor  # [entries, 2 * width] the input of the q, k and v projections
    residual: torch.Tensor  # [entries, width]
    cos: torch.Tensor  # [entries, head_dim]
    sin: torch.Tensor

    def take(self, at: torch.Tensor | slice) -> "Entries":
        return Entries(*(tensor[at] for tensor in self))


class HeadLayer:
    """The head's layer, except for attention, which the caller runs between `enter` and `finish`.

    Drafting gives it the device's kernels, and training gives it plain torch.
    """

    def __init__(
        self, config: HeadConfig, weights: Mapping[str, torch.Tensor], embedding: torch.Tensor, kernels: Kernels
    ) -> None:
        def joined(*names: str) -> torch.nn.Module:
            parts = [weights[name] for name in names]
            return kernels.linear(torch.cat(parts) if len(parts) > 1 else parts[0], None)

        self._config = config
        self._embedding = embedding
        self._elementwise = kernels.elementwise
        self._norms = {name: weight for name, weight in weights.items() if name.endswith("norm")}
        self._rotary = _make_rotary(config.layer).to(embedding.device)
        self._query = joined("self_attn.q_proj")
        self._key_value = joined("self_attn.k_proj", "self_attn.v_proj")
        self._out = joined("self_attn.o_proj")
        self._down = joined("mlp.down_proj")
        self._gate_up = joined("mlp.gate_proj", "mlp.up_proj")
        self._lm_head = joined("lm_head")
        self._fc = joined("fc")
        self.scale = config.scale

    def fuse(self, features: torch.Tensor) -> torch.Tensor:
        """Turn the target's features into hidden states."""
        if self._config.norm_before_fc:  # in plain torch, since the kernels aren't checked on rows this wide
            features = rms_norm(features, self._norms["input_norm"], self._config.layer.rms_norm_eps)
        return self._fc(features)

    def enter(self, states: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor) -> Entries:
        """Pair each hidden state with the embedding of its next token."""
        embedded = self._embedding[tokens.clamp_max(len(self._embedding) - 1)].to(states.dtype)
        normed = self._norm(states, "hidden_norm")
        cos, sin = self._rotary(states, positions[None])
        inputs = torch.cat([self._norm(embedded, "input_layernorm"), normed], 1)
        residual = normed if self._config.norm_before_residual else states
        return Entries(inputs, residual, cos[0], sin[0])

    def queries(self, entries: Entries) -> torch.Tensor:
        return self._elementwise.rotate(self._heads(self._query(entries.inputs)), entries.cos, entries.sin)

    def keys_and_values(self, entries: Entries) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._heads(self._key_value(entries.inputs)).chunk(2, 1)
        return self._elementwise.rotate(keys, entries.cos, entries.sin), values

    def finish(self, attended: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden states for the next draft depth, and the logits over the draft vocabulary."""
        hidden = self._out(attended.flatten(1)) + residual
        inner = self._elementwise.gated_silu(self._gate_up(self._norm(hidden, "post_attention_layernorm")))
        hidden = self._down(inner) + hidden
        normed = self._norm(hidden, "norm")
        states = normed if self._config.norm_output else hidden
        return states, self._lm_head(normed)

    def _norm(self, hidden: torch.Tensor, name: str) -> torch.Tensor:
        return self._elementwise.rms_norm(hidden, self._norms[name], self._config.layer.rms_norm_eps)

    def _heads(self, projected: torch.Tensor) -> torch.Tensor:
        return projected.unflatten(1, (-1, self._config.layer.head_dim))


def _make_rotary(layer: LayerConfig) -> torch.nn.Module:
    """The config has a single attention head, since LlamaConfig refuses a width that the heads don't divide."""
    config = LlamaConfig(
        hidden_size=layer.head_dim,
        num_attention_heads=1,
        max_position_embeddings=layer.max_position_embeddings,
        rope_parameters=dict(layer.rope_parameters),
    )
    return LlamaRotaryEmbedding(config)


def default_layers(count: int) -> tuple[int, ...]:
    """EAGLE-3's low, middle and high layer, for a target of `count` layers."""
    return tuple(min(max(layer, 0), count - 1) for layer in (2, count // 2, count - 3))


class FeatureTap:
    """Copies the inputs of a few of the target's layers during each forward pass.

    It writes to one fixed buffer, so that CUDA graphs captured afterwards fill it too.
    """

    def __init__(self, target: PackedModel, layers: Sequence[int], most_tokens: int) -> None:
        shape = target.shape
        width = target.module.config.get_text_config().hidden_size
        self._buffer = torch.empty((most_tokens, len(layers), width), dtype=shape.dtype, device=shape.device)
        decoder_layers = next(
            module
            for module in target.module.get_decoder().modules()
            if isinstance(module, nn.ModuleList) and len(module) == shape.layers
        )
        for at, layer in enumerate(layers):
            decoder_layers[layer].register_forward_pre_hook(partial(self._copy, at), with_kwargs=True)

    @property
    def features(self) -> torch.Tensor:
        """[tokens, layers * width]. The first rows are those of the last pass."""
        return self._buffer.flatten(1)

    def _copy(self, at: int, layer: nn.Module, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        hidden = (positional[0] if positional else named["hidden_states"])[0]
        self._buffer[: len(hidden), at].copy_(hidden)
