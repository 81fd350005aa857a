"""The models that a job's strategies draft with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..config.job import Job
from ..config.sections import Model
from ..config.speculation import Speculation
from ..config.strategies import REGISTRY
from ..drafting.assistants import settings_beside
from .matching import Candidate, require_draft_model, require_head
from .resolve import Pinned, is_folder, localise, pin

_MODEL_KEYS = [registered.needs for registered in REGISTRY.values() if registered.needs]
_REQUIRE_BY_KEY = {"draft_model": require_draft_model, "eagle3_head": require_head}


@dataclass(frozen=True)
class Assistants:
    """The models that draft, by name. They decide no text, so a run doesn't store them."""

    pins: Mapping[str, Pinned]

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


def find_assistants(job: Job, speculations: Sequence[Speculation], target: Pinned) -> Assistants:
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
    return Assistants(pins)
