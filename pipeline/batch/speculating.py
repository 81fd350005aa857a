"""The models that a job's strategies draft with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..config.job import Job
from ..config.sections import Model
from ..config.speculation import Speculation
from ..config.strategies import REGISTRY
from ..errors import JobError
from ..storage.files import failing_as, locate
from .checkpoint import Pinned, is_folder, localise, pin

_MODEL_KEYS = [registered.needs for registered in REGISTRY.values() if registered.needs]


@dataclass(frozen=True)
class Assistants:
    """The models that draft, by name. They decide no text, so a run doesn't store them."""

    pins: Mapping[str, Pinned]

    @property
    def weight_bytes_hint(self) -> int:
        return sum(pinned.weight_bytes_hint for pinned in self.pins.values())

    def localised(self, speculation: Speculation) -> Speculation:
        """With the names by which they load on this machine."""
        entries = []
        for entry in speculation.chain():
            named = {key: name for key in _MODEL_KEYS if (name := getattr(entry, key)) in self.pins and is_folder(name)}
            paths = {key: localise(Model(name=name), self.pins[name].revision).name for key, name in named.items()}
            entries.append(entry.model_copy(update=paths))
        return speculation.model_copy(update={"strategies": tuple(entries)}) if entries else speculation


def find_assistants(job: Job, speculations: Sequence[Speculation]) -> Assistants:
    """Refuses a model or a static cache file that isn't there."""
    if url := job.cache.lookup_static:
        with failing_as(JobError, f"read the static lookup cache {url}"):
            locate(url).read_range(0, 1)
    names = {part.model for speculation in speculations for part in speculation.parts() if part.model}
    return Assistants({name: pin(Model(name=name), None) for name in sorted(names)})
