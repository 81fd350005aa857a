"""How many tokens a model's configuration allows in one row."""

import logging
from typing import Any

from ..errors import JobError

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 4096


def usable_context(text_config: Any, asked: int | str) -> int:
    """`asked` is `model.max_context`."""
    return _within(asked, _stated_context(text_config), "the model's context")


def packed_context(text_config: Any, asked: int | str) -> int:
    """The usable context where rows share a forward pass."""
    for rope in _rotary_parameters(text_config):
        if rope.get("rope_type") == "longrope":
            # Past this length the scaling changes for a whole pass, so one long row would alter its neighbours.
            most = rope.get("original_max_position_embeddings") or text_config.original_max_position_embeddings
            why = "the length up to which this model's rotary scaling is the same for every row"
            if asked == "auto":
                log.warning(f"The context is limited to {most} tokens, {why}.")
            return _within(asked, most, why)
    return usable_context(text_config, asked)


def _stated_context(text_config: Any) -> int | None:
    lengths = [getattr(text_config, "max_position_embeddings", None) or 0]
    for rope in _rotary_parameters(text_config):
        # Model cards say to add YaRN to the config, and leave max_position_embeddings as it was.
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            lengths.append(int(rope["factor"] * rope.get("original_max_position_embeddings", 0)))
    return max(lengths) or None


def _rotary_parameters(text_config: Any) -> list[dict[str, Any]]:
    """A config has one set for all layers, or one for each kind of layer."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def _within(asked: int | str, most: int | None, why: str) -> int:
    if not isinstance(asked, int):
        return most or _UNSTATED_CONTEXT
    if most and asked > most:
        raise JobError(f"model.max_context is {asked}, but it can be at most {most}, {why}.")
    return asked
