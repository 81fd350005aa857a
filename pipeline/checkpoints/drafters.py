"""The models that a job's strategies draft with."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..config.job import Job
from ..config.sections import Model
from ..config.speculation import Speculation
from ..config.strategies import REGISTRY
from ..drafting.assistants import settings_beside
from ..errors import JobError
from ..model.eagle.design import Design, is_head
from ..model.eagle.fitting import head_misfit, plainly_named, refusing_head, require_shapes
from ..model.traits import Traits, draft_misfit
from ..storage.files import locate
from .resolve import PinnedCheckpoint, is_folder, localise, pin, read_model_file

_LONGEST_HEADER = 1 << 20


class Candidate:
    """A pinned model, known by its small files."""

    def __init__(self, settings: Model, revision: str) -> None:
        self.settings, self.name, self._revision = settings, settings.name, revision

    @cached_property
    def config(self) -> dict[str, Any]:
        return json.loads(read_model_file(self.name, self._revision, "config.json"))

    @cached_property
    def skimmed(self) -> Traits | None:
        """None if its files don't state them in the usual way."""
        from tokenizers import Tokenizer

        try:
            config = self.config.get("text_config") or self.config
            sizes = config["hidden_size"], config["num_hidden_layers"], config["vocab_size"]
            tokenizer = Tokenizer.from_buffer(read_model_file(self.name, self._revision, "tokenizer.json"))
            return Traits(self.name, *sizes, tokenizer.get_vocab())
        except Exception:  # of the tokenizer's parser, the hub or a storage driver: `loaded` words it
            return None

    @cached_property
    def loaded(self) -> Traits:
        """As a worker sees them: transformers fills in defaults, and may add tokens."""
        from ..model.loading import Checkpoint  # imports torch

        return Checkpoint(localise(self.settings, self._revision, weights=False)).traits._replace(name=self.name)


def require_draft_model(draft: Candidate, target: Candidate) -> None:
    if is_head(draft.config):
        raise JobError(
            f"{draft.name} is a head, not a draft model. "
            "Put it in speculation.eagle3_head, or add --spec-type draft-eagle3."
        )
    if reason := _confirmed(draft_misfit, draft, target):
        raise JobError(reason)


def require_head(head: Candidate, target: Candidate) -> None:
    with refusing_head(head.name, target.name):
        design = Design.from_config(head.config)
        if reason := _confirmed(lambda traits: head_misfit(design, traits), target):
            raise ValueError(reason)
        if is_folder(head.name) and (shapes := _stored_shapes(head.name)):
            require_shapes(design, plainly_named(shapes))


def _confirmed(misfit: Callable[..., str | None], *models: Candidate) -> str | None:
    """Loading costs the driver 250 MB and some seconds, so it only settles a doubt."""
    skimmed = [model.skimmed for model in models]
    if all(skimmed) and not misfit(*skimmed):
        return None
    return misfit(*(model.loaded for model in models))


def _stored_shapes(folder: str) -> dict[str, list[int]] | None:
    """From the header of a single safetensors file."""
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


_MODEL_KEYS = [registered.needs for registered in REGISTRY.values() if registered.needs]
_REQUIRE_BY_KEY = {"draft_model": require_draft_model, "eagle3_head": require_head}


@dataclass(frozen=True)
class Drafters:
    """The models that draft, by name. They decide no text, so a run doesn't store them."""

    pins: Mapping[str, PinnedCheckpoint]

    @property
    def weight_bytes_hint(self) -> int:
        return sum(pinned.weight_bytes_hint for pinned in self.pins.values())

    @property
    def commits(self) -> dict[str, str]:
        """Of the hub models, so that all of a call's workers load the same ones."""
        return {name: pinned.revision for name, pinned in self.pins.items() if not is_folder(name)}

    def localised(self, speculation: Speculation) -> Speculation:
        """With the names by which they load on this machine."""
        entries = []
        for entry in speculation.chain():
            named = {key: name for key in _MODEL_KEYS if (name := getattr(entry, key)) in self.pins and is_folder(name)}
            paths = {key: localise(Model(name=name), self.pins[name].revision).name for key, name in named.items()}
            entries.append(entry.model_copy(update=paths))
        return speculation.model_copy(update={"strategies": tuple(entries)}) if entries else speculation


def resolve_drafters(job: Job, speculations: Sequence[Speculation], target: PinnedCheckpoint) -> Drafters:
    """Refuses a model or a lookup file that isn't there, or doesn't suit the job's model, which `target` pins."""
    named = {(part.name, part.model) for own in speculations for part in own.parts() if part.model}
    pins = {name: pin(Model(name=name), None) for name in sorted({name for _, name in named})}
    has_files = job.cache.lookup_static or job.cache.lookup_dynamic
    if named or has_files:
        model = Candidate(job.model, target.revision)
        for strategy, name in sorted(named):
            require = _REQUIRE_BY_KEY[str(REGISTRY[strategy].needs)]
            require(Candidate(settings_beside(job.model, name), pins[name].revision), model)
        if has_files:
            from ..cache.lookup_files import require_lookup_files  # imports numba

            require_lookup_files(job.cache, model.skimmed or model.loaded)
    return Drafters(pins)
