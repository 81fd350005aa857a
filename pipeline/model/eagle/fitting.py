"""Whether a head's tensors agree with its design, and the design with a target. It needs no torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from ...errors import JobError, brief
from ..traits import MOST_EXTRA_TOKENS, Traits, fingerprint_of
from .design import Design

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
