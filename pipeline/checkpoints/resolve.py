"""Pinning a job's model to one version without loading it, and bringing it to a worker."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..config.sections import Model
from ..errors import JobError, brief
from ..model.weights import ADAPTER_CONFIG, adapter_error, refuse_adapter
from ..storage.files import Location, locate, node_folder

TRAINING_CHECKPOINT = "_checkpoint"
_WEIGHTS = (".safetensors", ".bin")
_MODEL_FILES = (*_WEIGHTS, ".json", ".jinja", ".model", ".txt", ".py")
_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class ServedModel:
    """What a server loads, or calls the model."""

    name: str
    fingerprint: str | None = None  # of a file or a folder


@dataclass(frozen=True)
class PinnedModel:
    """One version of a model. It is small enough to send to a worker."""

    settings: Model
    revision: str  # a hub commit, or a fingerprint of the folder's files
    config: dict[str, Any] = field(default_factory=dict, compare=False)  # its config.json
    served: ServedModel | None = None  # with a server as the backend

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def weight_bytes(self) -> int:
        """As float32, roughly."""
        return 4 * _parameters(self.text_config)

    def dtype(self, *, on_gpu: bool, has_bfloat16: bool = True) -> str:
        if self.served:  # the server decides what `auto` means
            return self.settings.dtype
        config = self.text_config
        saved_as = config.get("dtype") or config.get("torch_dtype")
        return self.settings.resolve_dtype(saved_as=saved_as, on_gpu=on_gpu, has_bfloat16=has_bfloat16)

    def local_settings(self, *, weights: bool = True) -> Model:
        """The settings with which transformers loads it on this machine. A remote folder is downloaded first."""
        if not is_folder(self.name):
            return self.settings.model_copy(update={"revision": self.revision})
        folder = locate(self.name)
        path = folder.path if folder.is_local else _download(folder, self.revision, weights)
        return self.settings.model_copy(update={"name": path})

    def load_tokenizer(self) -> Any:
        from ..model.loading import load_tokenizer  # imports torch

        return load_tokenizer(self.local_settings(weights=False))

    def read_file(self, file: str) -> bytes:
        if is_folder(self.name):
            return locate(self.name).join(file).read()
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, file, revision=self.revision)).read_bytes()

    @property
    def text_config(self) -> dict[str, Any]:
        inner = self.config.get("text_config") or self.config.get("transformer_layer_config")
        return self.config | inner if isinstance(inner, dict) else self.config


def is_folder(name: str) -> bool:
    return "://" in name or os.path.isabs(name)


def pin(model: Model, commit: str | None = None, *, weights: bool = True) -> PinnedModel:
    """Refuses a model that isn't there. A hub model is taken at `commit`, if one is given.

    Without `weights`, a tokenizer is enough.
    """
    if model.name.lower().endswith(".gguf"):
        raise JobError(
            f"{model.name} is a GGUF file. Name the transformers model that it was converted from. "
            "To run the file itself, also put it in backend.model, with backend.name: llama-server."
        )
    revision, text = _pin_folder(model, weights) if is_folder(model.name) else _pin_hub(model, commit, weights)
    try:
        return PinnedModel(model, revision, {**json.loads(text)})
    except (ValueError, TypeError) as error:
        raise JobError(f"The config.json of the model {model.name} is damaged: {brief(error)}.") from error


def _pin_hub(model: Model, commit: str | None, weights: bool) -> tuple[str, bytes]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    fetch = partial(hf_hub_download, model.name, revision=commit or model.revision)
    try:
        try:
            path = Path(fetch("config.json"))
        except EntryNotFoundError:
            if weights:
                raise
            return Path(fetch("tokenizer.json")).parent.name, b"{}"
    except Exception as error:  # the hub's client has many
        refuse_adapter(model)
        at = f" at revision {model.revision}" if model.revision else ""
        raise JobError(
            f"Can't find the model '{model.name}'{at}: it is no folder, and the Hugging Face hub didn't provide it.\n"
            f"Check the name and the connection; a gated model needs `hf auth login`. ({brief(error)})"
        ) from error
    return path.parent.name, path.read_bytes()


def _pin_folder(model: Model, weights: bool) -> tuple[str, bytes]:
    if model.revision:
        raise JobError(f"model.revision is for hub models, but {model.name} is a folder. Remove it.")
    folder = locate(model.name)
    try:
        sizes = _model_files(folder)
    except FileNotFoundError:
        raise JobError(f"The model folder {model.name} doesn't exist.") from None
    except Exception as error:  # each storage driver has its own
        raise JobError(f"Can't read the model folder {model.name}: {brief(error)}") from error
    if not weights:
        sizes = {name: size for name, size in sizes.items() if not name.endswith(_WEIGHTS)}
        if not {"config.json", "tokenizer.json"} & sizes.keys():
            raise JobError(f"{model.name} is not a transformers model folder: it needs at least a tokenizer.json.")
    elif "config.json" not in sizes or not any(name.endswith(_WEIGHTS) for name in sizes):
        if ADAPTER_CONFIG in sizes:
            raise adapter_error(model.name)
        if folder.join(TRAINING_CHECKPOINT).exists():
            raise JobError(f"The head in {model.name} is not finished. Run its `redraft train-draft` command again.")
        raise JobError(
            f"{model.name} is not a transformers model folder: it needs a config.json and safetensors weights."
        )
    config = folder.join("config.json").read() if "config.json" in sizes else b"{}"
    return fingerprint_files({name: (folder.join(name), size) for name, size in sizes.items()}), config


def fingerprint_files(files: Mapping[str, tuple[Location, int]]) -> str:
    """`files` has each one's place and size, by name."""
    digest = hashlib.sha256()
    for name, (file, size) in sorted(files.items()):
        digest.update(f"{name}:{size}".encode())
        if not size:
            continue
        # Samples of a large file will do: training changes its weights throughout.
        last = max(0, size - _SAMPLE_BYTES)
        for start in sorted({0, last // 2, last}):
            digest.update(file.read_range(start, min(size, start + _SAMPLE_BYTES)))
    return f"files-{digest.hexdigest()[:32]}"


def _model_files(folder: Location) -> dict[str, int]:
    names = {entry["name"].rpartition("/")[2]: entry for entry in folder.fs.ls(folder.path, detail=True)}
    return {
        name: entry["size"]
        for name, entry in names.items()
        if name.endswith(_MODEL_FILES) and entry["type"] != "directory"
    }


def _download(folder: Location, revision: str, weights: bool) -> str:
    """Once for each machine: its other workers wait on the lock."""
    target = node_folder("models") / (revision if weights else f"{revision}-tokenizer")
    unfinished = target.with_suffix(".partial")
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            for name in _model_files(folder):
                if weights or not name.endswith(_WEIGHTS):
                    folder.fs.get_file(folder.join(name).path, str(unfinished / name))
            unfinished.rename(target)
    return str(target)


def _parameters(config: dict[str, Any]) -> int:
    width = config.get("hidden_size") or config.get("n_embd") or 4096
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 32
    experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts") or 1
    inner = config.get("moe_intermediate_size") or config.get("intermediate_size") or 4 * width
    return layers * width * (4 * width + 3 * inner * experts) + 2 * width * (config.get("vocab_size") or 0)
