"""A head's weights in its folder, and whether they suit a target."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import constants, snapshot_download

from ...config.sections import Model
from ..traits import Traits
from .design import Design
from .fitting import head_misfit, plainly_named, refusing_head, require_shapes
from .layer import rotary_of
from .tap import default_layers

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
