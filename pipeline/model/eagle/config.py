"""Whether a head's tensors agree with its design, and the design with a target. It needs no torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from ...errors import JobError, brief
from ..compatibility import MOST_EXTRA_TOKENS, Traits, fingerprint_of

FORMAT = 1  # of the `redraft` entry in the heads that we train
_NESTS = ("eagle_config", "spec_config")  # where the flat layout keeps a head's own options
# Biases are judged by the tensors alone, since configs copied from a target claim some that the head lacks.
_UNSUPPORTED = ("norm_before_fc", "fc_norm", "use_aux_norm", "quantization_config")
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


class Layer(NamedTuple):
    """The fields are Llama's keys."""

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
class Design:
    layer: Layer
    draft_vocabulary: int
    target_width: int
    target_layers: tuple[int, ...] | None  # whose inputs are the features; None for the usual three
    norm_before_residual: bool = False
    feeds_back_normed: bool = False
    window: int = 0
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
        nested = {key: value for nest in _NESTS for key, value in (config.get(nest) or {}).items()}
        _refuse_unsupported({**config, **keys, **nested}, is_speculators)
        if own.get("format", FORMAT) != FORMAT:
            raise ValueError(f"it has format {own['format']}, and this Redraft reads format {FORMAT}; upgrade Redraft")
        layer = _layer(keys)
        return cls(
            layer,
            draft_vocabulary=config.get("draft_vocab_size") or layer.vocab_size,
            target_width=config.get("target_hidden_size") or nested.get("target_hidden_size") or layer.hidden_size,
            target_layers=_target_layers(config, nested),
            norm_before_residual=bool(config.get("norm_before_residual", is_speculators)),
            feeds_back_normed=is_speculators and bool(config.get("norm_output")),
            window=(keys.get("layer_types") == ["sliding_attention"] and keys.get("sliding_window")) or 0,
            tokenizer=own.get("tokenizer"),
        )

    def to_config(self, target: str, **own: Any) -> dict[str, Any]:
        """In the layout of vLLM's speculators."""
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


def is_head(config: Mapping[str, Any]) -> bool:
    return "speculators_model_type" in config or "draft_vocab_size" in config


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


def _layer(keys: Mapping[str, Any]) -> Layer:
    given = {key: keys[key] for key in Layer._fields if keys.get(key) is not None}
    for key in "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size":
        if not isinstance(given.get(key), int) or given[key] < 1:
            raise ValueError(f"its config.json gives no {key}")
    heads = given["num_attention_heads"]
    implied = {"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads}
    return Layer(**{**implied, **given, "rope_parameters": _rope(keys)})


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
        return tuple(layer + (given[0] != 2) for layer in given)
    return None


T = TypeVar("T")

_DECORATION = re.compile(r"^(model\.)?(midlayer\.|layers\.0\.)?|\.weight$")
_UNUSED = re.compile(r"t2d|verifier_.*|.*rotary_emb.*")


@contextmanager
def refusing_head(name: str, target: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, JobError):
        raise
    except Exception as error:  # each file format and hub failure has its own type
        raise JobError(f"Can't use {name} as an EAGLE-3 head for {target}: {brief(error)}.") from error


def plainly_named(stored: Mapping[str, T]) -> dict[str, T]:
    """The tensors that drafting uses, by the names of `Design.shapes`."""
    renamed = {_DECORATION.sub("", name): tensor for name, tensor in stored.items()}
    return {name: tensor for name, tensor in renamed.items() if not _UNUSED.fullmatch(name)}


def require_shapes(design: Design, found: Mapping[str, Sequence[int]]) -> None:
    """Raises ValueError."""
    shapes, width = design.shapes(), design.layer.hidden_size
    if design.draft_vocabulary != design.layer.vocab_size or "d2t" in found:
        shapes["d2t"] = (design.draft_vocabulary,)
    for name, shape in shapes.items():
        if name not in found:
            raise ValueError(f"it lacks the tensor {name}")
        if tuple(found[name]) != shape:
            raise ValueError(f"its {name} is {list(found[name])}, where its config.json implies {list(shape)}")
    if others := [name for name in found if name not in shapes and name != "embed_tokens"]:
        raise ValueError(f"its tensor {others[0]} belongs to a variant that is not supported")
    if tuple(found.get("embed_tokens", (0, design.target_width)))[1:] != (width,):
        raise ValueError(f"it has no embeddings of its own width, {width}")


def head_misfit(design: Design, target: Traits) -> str | None:
    if design.target_width != target.width:
        reason = f"it reads a width of {design.target_width}, not {target.width}"
    elif max(design.target_layers or [0]) == target.layers:
        return "it reads the output of the target's last layer, which is not supported"
    elif not all(0 <= layer < target.layers for layer in design.target_layers or ()):
        reason = f"it reads the layers {design.target_layers} of {target.layers}"
    elif design.tokenizer and design.tokenizer != fingerprint_of(target.token_ids):
        reason = "it was trained with another tokenizer"
    elif abs(design.layer.vocab_size - target.vocabulary) > MOST_EXTRA_TOKENS:
        reason = f"its vocabulary has {design.layer.vocab_size:,} tokens, not {target.vocabulary:,}"
    else:
        return None
    return f"{reason}, so it is another model's. `redraft train-draft` makes one for this model"
