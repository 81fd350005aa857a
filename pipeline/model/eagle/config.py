"""An EAGLE-3 head's config.json, and checks of it against the head's tensors and its target. It needs no torch.

Heads are published in two layouts: that of vLLM's speculators, which nests the layer's keys, and the flat one of
EAGLE and SpecForge.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from ...errors import JobError, brief
from ..compatibility import MOST_EXTRA_TOKENS, ModelInfo, fingerprint_of

FORMAT = 1  # of the `redraft` entry in the heads that we train
_SECTIONS = ("eagle_config", "spec_config")  # where the flat layout keeps a head's own options
# Options for biases are left out, since configs copied from a target often set them wrongly. The tensors decide.
_UNSUPPORTED = ("fc_norm", "use_aux_norm", "quantization_config")
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")

T = TypeVar("T")

_NAME_AFFIXES = re.compile(r"^(model\.)?(midlayer\.|layers\.0\.)?|\.weight$")
_UNUSED_TENSORS = re.compile(r"t2d|verifier_.*|.*rotary_emb.*")


class LayerConfig(NamedTuple):
    """The head's one decoder layer. The fields have the names of Llama's config."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    rope_parameters: dict[str, Any]
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 2048


@dataclass(frozen=True)
class HeadConfig:
    """What a head's config.json says, whichever layout it has."""

    layer: LayerConfig
    draft_vocabulary: int
    target_width: int
    target_layers: tuple[int, ...] | None  # the layers whose inputs are the features; None for the usual three
    norm_before_fc: bool = False  # one RMSNorm over all the features together
    norm_before_residual: bool = False
    norm_output: bool = False  # whether the next draft depth gets the state after the final norm
    window: int = 0
    tokenizer: str | None = None  # a fingerprint, which only our own heads have

    @property
    def scale(self) -> float:
        """The scale of the attention scores."""
        return self.layer.head_dim**-0.5

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read either layout. Raises ValueError for a head that is not supported."""
        is_speculators = "speculators_model_type" in config
        keys = config.get("transformer_layer_config") or config
        own = config.get("redraft") or {}
        nested = {key: value for section in _SECTIONS for key, value in (config.get(section) or {}).items()}
        _refuse_unsupported({**config, **keys, **nested}, is_speculators)
        if own.get("format", FORMAT) != FORMAT:
            raise ValueError(f"it has format {own['format']}, and this Redraft reads format {FORMAT}; upgrade Redraft")
        layer = _layer(keys)
        window = keys.get("sliding_window") if keys.get("layer_types") == ["sliding_attention"] else None
        return cls(
            layer,
            draft_vocabulary=config.get("draft_vocab_size") or layer.vocab_size,
            target_width=config.get("target_hidden_size") or nested.get("target_hidden_size") or layer.hidden_size,
            target_layers=_target_layers(config, nested),
            norm_before_fc=bool(config.get("norm_before_fc") or nested.get("norm_before_fc")),
            norm_before_residual=bool(config.get("norm_before_residual", is_speculators)),
            norm_output=is_speculators and bool(config.get("norm_output")),
            window=window or 0,
            tokenizer=own.get("tokenizer"),
        )

    def to_config(self, target: str, **own: Any) -> dict[str, Any]:
        """The content of config.json, in the layout of vLLM's speculators."""
        return {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "speculators_config": {"algorithm": "eagle3", "verifier": {"name_or_path": target}},
            "transformer_layer_config": {
                "model_type": "llama",
                "num_hidden_layers": 1,
                **self.layer._asdict(),
            },
            "draft_vocab_size": self.draft_vocabulary,
            "target_hidden_size": self.target_width,
            "eagle_aux_hidden_state_layer_ids": self.target_layers,
            "norm_before_residual": self.norm_before_residual,
            "redraft": {"format": FORMAT, "tokenizer": self.tokenizer, **own},
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights that the head must have, named without the layer's prefix and `.weight`."""
        layer = self.layer
        feature_layers = len(self.target_layers) if self.target_layers else 3
        width = layer.hidden_size
        inner = layer.intermediate_size
        queries = layer.num_attention_heads * layer.head_dim
        keys = layer.num_key_value_heads * layer.head_dim
        features = feature_layers * self.target_width
        return {
            **({"input_norm": (features,)} if self.norm_before_fc else {}),
            "fc": (width, features),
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


def is_head(config: Mapping[str, Any]) -> bool:
    return "speculators_model_type" in config or "draft_vocab_size" in config


@contextmanager
def wrap_head_errors(name: str, target: str) -> Iterator[None]:
    """Turn any failure to read or accept a head into a JobError."""
    try:
        yield
    except (MemoryError, JobError):
        raise
    except Exception as error:  # each file format and hub failure has its own type
        raise JobError(f"Can't use {name} as an EAGLE-3 head for {target}: {brief(error)}.") from error


def normalize_names(stored: Mapping[str, T]) -> dict[str, T]:
    """The tensors that drafting uses, renamed as in `HeadConfig.shapes`."""
    renamed = {_NAME_AFFIXES.sub("", name): tensor for name, tensor in stored.items()}
    return {name: tensor for name, tensor in renamed.items() if not _UNUSED_TENSORS.fullmatch(name)}


def require_shapes(config: HeadConfig, found: Mapping[str, Sequence[int]]) -> None:
    """Raise ValueError unless the tensors `found` are those that the config implies."""
    shapes = config.shapes()
    width = config.layer.hidden_size
    if config.draft_vocabulary != config.layer.vocab_size or "d2t" in found:
        shapes["d2t"] = (config.draft_vocabulary,)
    for name, shape in shapes.items():
        if name not in found:
            raise ValueError(f"it lacks the tensor {name}")
        if tuple(found[name]) != shape:
            raise ValueError(f"its {name} is {list(found[name])}, where its config.json implies {list(shape)}")
    if others := [name for name in found if name not in shapes and name != "embed_tokens"]:
        raise ValueError(f"its tensor {others[0]} belongs to a variant that is not supported")
    embedding_shape = found.get("embed_tokens", (0, config.target_width))  # without its own, it uses the target's
    if tuple(embedding_shape)[1:] != (width,):
        raise ValueError(f"it has no embeddings of its own width, {width}")


def head_incompatibility(config: HeadConfig, target: ModelInfo) -> str | None:
    """Why the head can't draft for `target`, or None if it can."""
    if config.target_width != target.width:
        reason = f"it reads a width of {config.target_width}, not {target.width}"
    elif max(config.target_layers or [0]) == target.layers:
        return "it reads the output of the target's last layer, which is not supported"
    elif not all(0 <= layer < target.layers for layer in config.target_layers or ()):
        reason = f"it reads the layers {config.target_layers} of {target.layers}"
    elif config.tokenizer and config.tokenizer != fingerprint_of(target.token_ids):
        reason = "it was trained with another tokenizer"
    elif abs(config.layer.vocab_size - target.vocabulary) > MOST_EXTRA_TOKENS:
        reason = f"its vocabulary has {config.layer.vocab_size:,} tokens, not {target.vocabulary:,}"
    else:
        return None
    return f"{reason}, so it is another model's. `redraft train-draft` makes one for this model"


def _refuse_unsupported(options: Mapping[str, Any], is_speculators: bool) -> None:
    if options.get("speculators_model_type", "eagle3") != "eagle3":
        raise ValueError(f"it is a '{options['speculators_model_type']}' speculator, not EAGLE-3")
    if (layers := options.get("num_hidden_layers", 1)) != 1:
        advice = "" if is_head(options) else "; a whole model goes in draft_model"
        raise ValueError(f"it has {layers} layers, not one{advice}")
    if options.get("hidden_act", "silu") != "silu":
        raise ValueError(f"its activation '{options['hidden_act']}' is not supported")
    # The flat layout has a Llama layer whatever its model_type says.
    if is_speculators and options.get("model_type") == "qwen3":
        raise ValueError("its layer has Qwen3's q and k norms, which are not supported")
    if options.get("use_aux_hidden_state") is False:
        raise ValueError("it reads only the target's last layer (use_aux_hidden_state), which is not supported")
    for option in _UNSUPPORTED:
        if options.get(option):
            raise ValueError(f"its option {option} is not supported")


def _layer(keys: Mapping[str, Any]) -> LayerConfig:
    given = {key: keys[key] for key in LayerConfig._fields if keys.get(key) is not None}
    for key in "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size":
        if not isinstance(given.get(key), int) or given[key] < 1:
            raise ValueError(f"its config.json gives no {key}")
    heads = given["num_attention_heads"]
    implied = {"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads}
    return LayerConfig(**{**implied, **given, "rope_parameters": _rope(keys)})


def _rope(keys: Mapping[str, Any]) -> dict[str, Any]:
    stated = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    rope = {"rope_type": stated.get("type", "default"), "rope_theta": keys.get("rope_theta") or 10_000.0, **stated}
    if rope["rope_type"] not in _ROPE_TYPES:
        raise ValueError(f"its rotary embedding '{rope['rope_type']}' is not supported")
    if (rope.get("partial_rotary_factor") or keys.get("partial_rotary_factor") or 1) != 1:
        raise ValueError("its option partial_rotary_factor is not supported")
    return rope


def _target_layers(config: Mapping[str, Any], nested: Mapping[str, Any]) -> tuple[int, ...] | None:
    if given := config.get("eagle_aux_hidden_state_layer_ids"):
        return tuple(given)
    if given := nested.get("eagle_aux_hidden_state_layer_ids") or nested.get("target_layer_ids"):
        # SpecForge names the layers' outputs. Some heads name their inputs here too, and then start at 2.
        shift = 0 if given[0] == 2 else 1
        return tuple(layer + shift for layer in given)
    return None
