"""What a head's config.json says, in either published layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import transformers

FORMAT = 1  # of the `redraft` entry in the heads that we train
_LLAMA_KEYS = (
    "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps",
    "vocab_size", "max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters",
)  # fmt: skip


@dataclass(frozen=True)
class Design:
    layer: Any  # a LlamaConfig
    draft_vocabulary: int
    target_width: int
    target_layers: tuple[int, ...] | None  # whose inputs are the features; None for the usual three
    norm_before_residual: bool = False
    feeds_back_normed: bool = False
    tokenizer: str | None = None  # a fingerprint, which only our own heads have

    @property
    def scale(self) -> float:
        """Of the attention scores."""
        return self.layer.head_dim**-0.5

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Raises ValueError."""
        is_speculators = "speculators_model_type" in config
        keys, own = config.get("transformer_layer_config") or config, config.get("redraft") or {}
        _refuse_unsupported(config, keys)
        if own.get("format", FORMAT) != FORMAT:
            raise ValueError(f"it has format {own['format']}, and this Redraft reads format {FORMAT}; upgrade Redraft")
        layer = transformers.LlamaConfig(**{key: keys[key] for key in _LLAMA_KEYS if keys.get(key) is not None})
        return cls(
            layer,
            draft_vocabulary=config.get("draft_vocab_size") or layer.vocab_size,
            target_width=config.get("target_hidden_size") or layer.hidden_size,
            target_layers=_target_layers(config),
            norm_before_residual=bool(config.get("norm_before_residual", is_speculators)),
            feeds_back_normed=is_speculators and bool(config.get("norm_output")),
            tokenizer=own.get("tokenizer"),
        )

    def to_config(self, target: str, **own: Any) -> dict[str, Any]:
        """In the layout of vLLM's speculators."""
        keys = self.layer.to_dict()
        return {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "speculators_config": {"algorithm": "eagle3", "verifier": {"name_or_path": target}},
            "transformer_layer_config": {
                "model_type": "llama",
                "num_hidden_layers": 1,
                **{key: keys[key] for key in _LLAMA_KEYS if key in keys},
            },
            "draft_vocab_size": self.draft_vocabulary,
            "target_hidden_size": self.target_width,
            "eagle_aux_hidden_state_layer_ids": self.target_layers,
            "norm_before_residual": self.norm_before_residual,
            "redraft": {"format": FORMAT, "tokenizer": self.tokenizer, **own},
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights that every head has, named without the layer's prefix and `.weight`."""
        layer = self.layer
        width, inner = layer.hidden_size, layer.intermediate_size
        queries, keys = layer.num_attention_heads * layer.head_dim, layer.num_key_value_heads * layer.head_dim
        return {
            "fc": (width, len(self.target_layers or range(3)) * self.target_width),
            "self_attn.q_proj": (queries, 2 * width),
            "self_attn.k_proj": (keys, 2 * width),
            "self_attn.v_proj": (keys, 2 * width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
            **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm", "norm"), (width,)),
            "lm_head": (self.draft_vocabulary, width),
        }


def _refuse_unsupported(config: Mapping[str, Any], keys: Mapping[str, Any]) -> None:
    if config.get("speculators_model_type", "eagle3") != "eagle3":
        raise ValueError(f"it is a '{config['speculators_model_type']}' speculator, not EAGLE-3")
    if keys.get("num_hidden_layers", 1) != 1:
        raise ValueError(f"it has {keys['num_hidden_layers']} layers, not one; a whole model goes in draft_model")
    if keys.get("hidden_act", "silu") != "silu":
        raise ValueError(f"its activation '{keys['hidden_act']}' is not supported")
    for option in "norm_before_fc", "fc_norm":
        if config.get(option) or (config.get("eagle_config") or {}).get(option):
            raise ValueError(f"its option {option} is not supported")


def _target_layers(config: Mapping[str, Any]) -> tuple[int, ...] | None:
    if given := config.get("eagle_aux_hidden_state_layer_ids"):
        return tuple(given)
    if nested := (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids"):
        # SpecForge names the layers' outputs. Some heads name their inputs here too, and then start at 2.
        return tuple(layer + (nested[0] != 2) for layer in nested)
    return None
