"""Pinning a job's draft models and heads, and refusing those that don't suit its model.

This reads no weights, and nearly always does without torch.
"""

import json
from collections.abc import Callable, Sequence
from functools import cached_property

from ..config.sections import Cache
from ..config.speculation import Speculation
from ..errors import JobError
from ..model.compatibility import ModelInfo, draft_incompatibility
from ..model.eagle.config import (
    HeadConfig,
    head_incompatibility,
    is_head,
    normalize_names,
    require_shapes,
    wrap_head_errors,
)
from ..storage.files import locate
from .native import require_native
from .resolve import PinnedModel, is_folder, pin

_LONGEST_HEADER = 1 << 20


def pin_drafters(target: PinnedModel, speculations: Sequence[Speculation], cache: Cache) -> dict[str, PinnedModel]:
    """By name. They decide no text, so a run doesn't store them. A lookup file that doesn't suit is refused too."""
    named = {(part.name, part.model) for own in speculations for part in own.parts() if part.model}
    drafters = {name: pin(target.settings.for_drafter(name)) for name in sorted({name for _, name in named})}
    target_info = _InfoReader(target)
    for strategy, name in sorted(named):
        if strategy == "eagle3":
            _require_head(drafters[name], target_info)
        else:
            _require_draft_model(drafters[name], target_info)
    if cache.lookup_static or cache.lookup_dynamic:
        from ..cache.lookup_files import require_lookup_files  # imports numba

        require_lookup_files(cache, target_info.from_files or target_info.from_transformers)
    return drafters


class _InfoReader:
    """A model's sizes and tokens, read in a quick way and in a sure one."""

    def __init__(self, model: PinnedModel) -> None:
        self.model = model

    @cached_property
    def from_files(self) -> ModelInfo | None:
        """None if its files don't state them in the usual way."""
        from tokenizers import Tokenizer

        try:
            config = self.model.config.get("text_config") or self.model.config
            sizes = config["hidden_size"], config["num_hidden_layers"], config["vocab_size"]
            tokenizer = Tokenizer.from_buffer(self.model.read_file("tokenizer.json"))
            return ModelInfo(self.model.name, *sizes, tokenizer.get_vocab())
        except Exception:  # of the tokenizer's parser, the hub or a storage driver: `from_transformers` words it
            return None

    @cached_property
    def from_transformers(self) -> ModelInfo:
        """As a worker sees them: transformers fills in defaults, and may add tokens."""
        from ..model.loading import model_info  # imports torch

        return model_info(self.model.local_settings(weights=False))._replace(name=self.model.name)


def _require_draft_model(draft: PinnedModel, target: _InfoReader) -> None:
    if is_head(draft.config):
        raise JobError(
            f"{draft.name} is a head, not a draft model. "
            "Put it in speculation.eagle3_head, or add --spec-type draft-eagle3."
        )
    require_native(draft)
    if reason := _confirmed_incompatibility(draft_incompatibility, _InfoReader(draft), target):
        raise JobError(reason)


def _require_head(head: PinnedModel, target: _InfoReader) -> None:
    with wrap_head_errors(head.name, target.model.name):
        config = HeadConfig.from_config(head.config)
        if reason := _confirmed_incompatibility(lambda info: head_incompatibility(config, info), target):
            raise ValueError(reason)
        if is_folder(head.name) and (shapes := _stored_shapes(head.name)):
            require_shapes(config, normalize_names(shapes))


def _confirmed_incompatibility(check: Callable[..., str | None], *models: _InfoReader) -> str | None:
    """Importing transformers costs the driver 250 MB and some seconds, so it only settles a doubt."""
    quick = [model.from_files for model in models]
    if all(quick) and not check(*quick):
        return None
    return check(*(model.from_transformers for model in models))


def _stored_shapes(folder: str) -> dict[str, list[int]] | None:
    """From the header of a single safetensors file. That library would need the whole file on this machine."""
    file = locate(folder).join("model.safetensors")
    if not file.exists():
        return None
    try:
        length = int.from_bytes(file.read_range(0, 8), "little")
        header = json.loads(file.read_range(8, 8 + min(length, _LONGEST_HEADER)))
        tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
        if file.size() != 8 + length + max(entry["data_offsets"][1] for entry in tensors.values()):
            raise ValueError
        return {name: entry["shape"] for name, entry in tensors.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError("its model.safetensors is damaged or incomplete") from error
