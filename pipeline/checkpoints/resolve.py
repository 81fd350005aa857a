"""Pinning a job's model to one version without loading it, and bringing it to a worker."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..config.sections import Model
from ..errors import JobError, RedraftError, brief, wrap_errors
from ..model.weights import ADAPTER_CONFIG, adapter_error, refuse_adapter
from ..storage.files import Location, locate, node_folder
from .fingerprint import (
    ModelFile,
    copy_name,
    decisive_files,
    fingerprint_folder,
    had_old_fingerprint,
    is_old_fingerprint,
    list_model_files,
)

TRAINING_CHECKPOINT = "_checkpoint"


@dataclass(frozen=True)
class ServedModel:
    """What a server loads, or calls the model."""

    name: str
    fingerprint: str | None = None  # of a file or a folder
    files: tuple[ModelFile, ...] = ()  # of a folder


@dataclass(frozen=True)
class PinnedModel:
    """One version of a model. It is small enough to send to a worker."""

    settings: Model
    revision: str  # a hub commit, or a fingerprint of the folder's files
    config: dict[str, Any] = field(default_factory=dict, compare=False)  # its config.json
    served: ServedModel | None = None  # with a server as the backend
    files: tuple[ModelFile, ...] = ()  # of a folder: those that `revision` stands for

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def weight_bytes(self) -> int:
        """As float32, roughly."""
        return 4 * _parameters(self.text_config)

    def has_revision(self, stored: str) -> bool:
        """Whether this is the version that a run or a head has stored, perhaps in an earlier release's terms."""
        if stored == self.revision or not (self.files and is_old_fingerprint(stored)):
            return stored == self.revision
        with wrap_errors(JobError, f"read the model folder {self.name}"):
            return had_old_fingerprint(locate(self.name), self.files, stored)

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
        if not folder.is_local:
            return self.settings.model_copy(update={"name": self._download(folder, weights)})
        if weights:
            self._require_unchanged(folder)
        return self.settings.model_copy(update={"name": folder.path})

    def _download(self, folder: Location, weights: bool) -> str:
        def fetch(copy: Path) -> None:
            shutil.rmtree(copy, ignore_errors=True)
            copy.mkdir()
            for file in list_model_files(folder):
                if weights or not file.has_weights:
                    folder.fs.get_file(folder.join(file.name).path, str(copy / file.name))
            self._require_unchanged(folder)

        stamps = [file.stamp for file in self.files]
        return node_copy(copy_name(self.revision, stamps) if weights else f"{self.revision}-tokenizer", fetch)

    def _require_unchanged(self, folder: Location) -> None:
        """A worker may start hours after the driver has pinned the folder."""
        if not self.files:
            return
        names = {file.name for file in self.files}
        with wrap_errors(RedraftError, f"read the model folder {self.name}"):
            now = tuple(file for file in list_model_files(folder) if file.name in names)
            if now != self.files and fingerprint_folder(folder, now) != self.revision:
                raise RedraftError(f"The model in {self.name} has changed since the job began. Restore it.")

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


def node_copy(name: str, fetch: Callable[[Path], object]) -> str:
    """The path of this machine's copy of a file or folder. One worker writes it with `fetch`, and the others wait."""
    target = node_folder("models") / name
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            unfinished = target.with_suffix(".partial")
            fetch(unfinished)
            unfinished.rename(target)
    return str(target)


def pin(model: Model, commit: str | None = None, *, weights: bool = True) -> PinnedModel:
    """Refuses a model that isn't there. A hub model is taken at `commit`, if one is given.

    Without `weights`, a tokenizer is enough.
    """
    if model.name.lower().endswith(".gguf"):
        raise JobError(
            f"{model.name} is a GGUF file. Name the transformers model that it was converted from. "
            "To run the file itself, also put it in backend.model, with backend.name: llama-server."
        )
    files: tuple[ModelFile, ...] = ()
    if is_folder(model.name):
        revision, text, files = _pin_folder(model, weights)
    else:
        revision, text = _pin_hub(model, commit, weights)
    try:
        return PinnedModel(model, revision, {**json.loads(text)}, files=files)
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


def _pin_folder(model: Model, weights: bool) -> tuple[str, bytes, tuple[ModelFile, ...]]:
    """Its fingerprint, its config.json, and the files that the fingerprint stands for."""
    if model.revision:
        raise JobError(f"model.revision is for hub models, but {model.name} is a folder. Remove it.")
    folder = locate(model.name)
    with wrap_errors(JobError, f"read the model folder {model.name}"):
        try:
            listed = list_model_files(folder)
        except FileNotFoundError:
            raise JobError(f"The model folder {model.name} doesn't exist.") from None
        files = decisive_files(folder, [file for file in listed if weights or not file.has_weights])
        _require_model(model.name, folder, files, weights)
        config = folder.join("config.json").read() if any(file.name == "config.json" for file in files) else b"{}"
        return fingerprint_folder(folder, files), config, files


def _require_model(name: str, folder: Location, files: Sequence[ModelFile], weights: bool) -> None:
    names = {file.name for file in files}
    if not weights:
        if not {"config.json", "tokenizer.json"} & names:
            raise JobError(f"{name} is not a transformers model folder: it needs at least a tokenizer.json.")
    elif "config.json" not in names or not any(file.has_weights for file in files):
        if ADAPTER_CONFIG in names:
            raise adapter_error(name)
        if folder.join(TRAINING_CHECKPOINT).exists():
            raise JobError(f"The head in {name} is not finished. Run its `redraft train-draft` command again.")
        raise JobError(f"{name} is not a transformers model folder: it needs a config.json and safetensors weights.")


def _parameters(config: dict[str, Any]) -> int:
    width = config.get("hidden_size") or config.get("n_embd") or 4096
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 32
    experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts") or 1
    inner = config.get("moe_intermediate_size") or config.get("intermediate_size") or 4 * width
    return layers * width * (4 * width + 3 * inner * experts) + 2 * width * (config.get("vocab_size") or 0)
