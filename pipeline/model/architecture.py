"""Which transformers class runs a checkpoint, and whether its layers can work on packed rows. It reads no weights."""

from typing import Any

import transformers
from torch import nn

_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "attention"}


def auto_class(config: Any) -> Any:
    """The class that loads the model, or None if it is no language model."""
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if has_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:  # a text model wrapped with a vision tower
        return transformers.AutoModelForImageTextToText
    return None


def config_problem(config: Any) -> str | None:
    """Why the config alone rules out packed rows, or None if it doesn't."""
    if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - _PACKABLE_LAYERS:
        return f"its {', '.join(sorted(others))} layers can't share a pass with other rows"
    return None


def layer_problem(model: Any) -> str | None:
    """The same for a model without weights. The checks in `assembly` have the last word, once those are loaded."""
    if getattr(model, "_is_stateful", False) and not hasattr(model.config.get_text_config(), "layer_types"):
        return "its recurrent layers can't share a pass with other rows"
    attentions = [module for module in model.get_decoder().modules() if _is_attention(module)]
    if any(getattr(attention, "sinks", None) is not None for attention in attentions):
        return "attention sinks are not supported"
    sizes = {(attention.head_dim, getattr(attention, "num_key_value_groups", 1)) for attention in attentions}
    if len(sizes) > 1:
        return "its attention heads differ in size from layer to layer"
    return None


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and hasattr(module, "layer_idx") and hasattr(module, "head_dim")
