"""The folder that a head is written to. It holds a checkpoint during training, and the finished head afterwards."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import safetensors.torch
import torch

from ...checkpoints.resolve import TRAINING_CHECKPOINT
from ...errors import JobError, RedraftError, listing, wrap_errors
from ...storage.files import locate

FORMAT = 1
_WEIGHTS = "model.safetensors"
_CONFIG = "config.json"


class SavedState(NamedTuple):
    """What a checkpoint holds: the next step, and the student's weights and optimiser state."""

    step: int
    state: dict[str, torch.Tensor]


class HeadFolder:
    """`recipe` is everything that decides the weights. A folder that was trained with another is refused."""

    def __init__(
        self,
        url: str,
        recipe: Mapping[str, Any],
        *,
        restart: bool,
        is_same_model: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`is_same_model` knows the recipe's model by the fingerprint that an earlier release has stored."""
        self._is_same_model = is_same_model
        self._root = locate(url)
        self._recipe = dict(recipe)
        self.url = self._root.url
        self.saved: SavedState | None = None
        self.result: dict[str, Any] | None = None  # of a training that has finished
        with wrap_errors(JobError, f"use {url} as the head's folder"):
            self._open(restart)

    def save(self, step: int, state: Mapping[str, torch.Tensor]) -> None:
        """Write the checkpoint: a header of one line of JSON, and then safetensors."""
        header = json.dumps({"format": FORMAT, "recipe": self._recipe, "step": step}).encode()
        with wrap_errors(RedraftError, f"write a checkpoint to {self.url}"):
            self._root.join(TRAINING_CHECKPOINT).publish(header + b"\n" + safetensors.torch.save(dict(state)))

    def finish(self, weights: bytes, config: Mapping[str, Any]) -> None:
        with wrap_errors(RedraftError, f"write the head to {self.url}"):
            self._root.join(_CONFIG).remove()  # so that no reader pairs an earlier config with these weights
            self._root.join(_WEIGHTS).publish(weights)
            self._root.join(_CONFIG).publish(json.dumps(config, indent=2).encode())
            self._root.join(TRAINING_CHECKPOINT).remove()

    def _open(self, restart: bool) -> None:
        if self._root.fs.isfile(self._root.path):
            raise JobError(f"--to names the file {self.url}. Name a folder.")
        names = [name for name in self._root.names() if not name.startswith(".")]
        # A finished head's config records its training under this key.
        finished = json.loads(self._root.join(_CONFIG).read()).get("redraft") if _CONFIG in names else None
        if names and not finished and TRAINING_CHECKPOINT not in names:
            raise JobError(f"{self.url} holds files of no head of ours ({listing(names, 3)}). Choose a new folder.")
        if restart:
            return
        if TRAINING_CHECKPOINT in names:
            self.saved = self._read_checkpoint()
        elif finished:
            self._require_same_recipe(finished)
            if _WEIGHTS not in names:
                raise JobError(f"The head in {self.url} has lost its {_WEIGHTS}. Train it again with --restart.")
            self.result = finished["result"]

    def _read_checkpoint(self) -> SavedState:
        line, _, tensors = self._root.join(TRAINING_CHECKPOINT).read().partition(b"\n")
        try:
            header = json.loads(line)
            self._require_same_recipe(header)
            return SavedState(header["step"], safetensors.torch.load(tensors))
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise JobError(f"The checkpoint in {self.url} is damaged. Begin again with --restart.") from error

    def _require_same_recipe(self, header: Mapping[str, Any]) -> None:
        if header["format"] != FORMAT:
            raise JobError(f"The training in {self.url} has format {header['format']}, not {FORMAT}. Upgrade Redraft.")
        changed = [key for key, value in self._recipe.items() if header["recipe"].get(key) != value]
        if "model" in changed and self._is_same_model(header["recipe"]["model"]):
            changed.remove("model")
        if changed:
            raise JobError(
                f"{self.url} holds a training with other {listing(changed)}. "
                "Choose another folder, or replace it with --restart."
            )
