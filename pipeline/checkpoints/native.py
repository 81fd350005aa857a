"""Refusing a model that the native backend can't run, before Ray starts and before any weights are downloaded."""

from collections.abc import Mapping
from typing import Any

from ..model.weights import refuse_adapter, require_supported_quantization
from .resolve import PinnedModel

# Looking at a model's layers costs the driver some seconds and 250 MB for transformers. These are known to pass.
_COMMON_TYPES = {
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt2",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
}


def require_native(model: PinnedModel) -> None:
    """A worker makes the same checks again, and more once it has the weights."""
    settings = model.local_settings(weights=False)
    refuse_adapter(settings)
    require_supported_quantization(settings, model.config)
    # A checkpoint's own code may need packages that only the workers have.
    if model.config.get("model_type") and not _is_common(model.config) and not settings.trust_remote_code:
        from ..model.loading import load_config, require_packable  # imports torch

        require_packable(settings, load_config(settings))


def _is_common(config: Mapping[str, Any]) -> bool:
    if config["model_type"] == "granitemoehybrid":  # Granite 4.0 shares this type with the hybrid 4.0-H
        return set(config.get("layer_types") or ()) == {"attention"}
    return config["model_type"] in _COMMON_TYPES
