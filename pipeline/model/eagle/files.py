"""A head's weights in its folder, and whether they suit a target."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import snapshot_download

from ...errors import JobError, brief
from ..loading import Checkpoint
from ..tokenizer import fingerprint
from .design import Design
from .tap import default_layers

_DECORATION = re.compile(r"^(model\.)?(midlayer\.|layers\.0\.)?|\.weight$")
_OUTSIDE_THE_LAYER = ("fc", "norm", "lm_head")
_UNUSED = re.compile(r"t2d|verifier_.*|.*rotary_emb.*")


@dataclass(frozen=True)
class StoredHead:
    design: Design
    weights: dict[str, torch.Tensor]  # by the names of `Design.shapes`, and maybe embed_tokens
    target_ids: torch.Tensor  # [draft vocabulary]


def read_head(name: str, target: Checkpoint) -> StoredHead:
    """`name` is a folder or a hub name."""
    try:
        folder = Path(name if Path(name).is_dir() else _download(name))
        design = Design.from_config(json.loads((folder / "config.json").read_bytes()))
        weights = {_DECORATION.sub("", key): tensor.detach() for key, tensor in _read_tensors(folder).items()}
        weights = {key: tensor for key, tensor in weights.items() if not _UNUSED.fullmatch(key)}
        _check_shapes(design, weights)
        target_ids = torch.arange(design.draft_vocabulary) + weights.pop("d2t", torch.zeros(1)).long()
        layers = design.target_layers or default_layers(target.text_config.num_hidden_layers)
        head = StoredHead(replace(design, target_layers=layers), weights, target_ids)
        _check_fit(head, target)
    except MemoryError:
        raise
    except Exception as error:  # each file format and hub failure has its own type
        raise JobError(f"Can't use {name} as an EAGLE-3 head for {target.name}: {brief(error)}.") from error
    return head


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


def _download(name: str) -> str:
    folder = snapshot_download(name, allow_patterns=["config.json", "model*.safetensors"])
    has_weights = any(Path(folder).glob("model*.safetensors"))
    return folder if has_weights else snapshot_download(name, allow_patterns=["config.json", "pytorch_model.bin"])


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    if files := sorted(folder.glob("model*.safetensors")):
        return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}
    if not (folder / "pytorch_model.bin").is_file():
        raise ValueError("it has neither model.safetensors nor pytorch_model.bin")
    try:
        return torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
    except Exception as error:  # torch's own message advises running the pickle
        raise ValueError("its pytorch_model.bin is damaged, or holds more than weights") from error


def _check_shapes(design: Design, weights: Mapping[str, torch.Tensor]) -> None:
    shapes = design.shapes()
    if design.draft_vocabulary != design.layer.vocab_size or "d2t" in weights:
        shapes["d2t"] = (design.draft_vocabulary,)
    for name, shape in shapes.items():
        if name not in weights:
            raise ValueError(f"it lacks the tensor {name}")
        if weights[name].shape != shape:
            raise ValueError(f"its {name} is {list(weights[name].shape)}, where its config.json implies {list(shape)}")
    if others := [name for name in weights if name not in shapes and name != "embed_tokens"]:
        raise ValueError(f"its tensor {others[0]} belongs to a variant that is not supported")


def _check_fit(head: StoredHead, target: Checkpoint) -> None:
    design, config = head.design, target.text_config
    embedding = head.weights.get("embed_tokens")
    if design.target_width != config.hidden_size:
        reason = f"it reads a width of {design.target_width}, not {config.hidden_size}"
    elif not all(0 <= layer < config.num_hidden_layers for layer in design.target_layers or ()):
        reason = f"it reads the layers {design.target_layers} of {config.num_hidden_layers}"
    elif design.tokenizer not in (None, fingerprint(target.tokenizer)):
        reason = "it was trained with another tokenizer"
    elif (
        design.layer.vocab_size != config.vocab_size
        or not 0 <= head.target_ids.min() <= head.target_ids.max() < config.vocab_size
    ):
        reason = f"its vocabulary has {design.layer.vocab_size:,} tokens, not {config.vocab_size:,}"
    elif (config.hidden_size if embedding is None else embedding.shape[1]) != design.layer.hidden_size:
        reason = "it has no embeddings of its own width"
    else:
        return
    raise ValueError(f"{reason}, so it is another model's. `redraft train-draft` makes one for this model")
