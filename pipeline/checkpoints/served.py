"""Pinning what a server loads, which may be other files than those of `model.name`."""

from dataclasses import replace

from ..config.job import Job
from ..config.sections import Model
from ..config.speculation import Speculation
from ..errors import JobError, wrap_errors
from ..model.weights import refuse_adapter
from ..storage.files import locate
from .fingerprint import copy_name, fingerprint_files
from .resolve import PinnedModel, ServedModel, is_folder, node_copy, pin

_GGUF_MAGIC = b"GGUF"


def pin_for_backend(job: Job, commit: str | None = None) -> PinnedModel:
    """The job's model. Where a server loads something else, it only needs to have a tokenizer."""
    backend = job.backend
    if not backend.is_server:
        return pin(job.model, commit)
    if backend.name == "vllm" and not backend.model:
        model = _pin_for_vllm(job.model, commit)
        return replace(model, served=ServedModel(model.name, model.revision, model.files))
    name = backend.model or job.model.name
    if backend.name == "endpoint" or not is_folder(name):
        served = ServedModel(name)
    elif backend.name == "vllm":
        own = _pin_for_vllm(Model(name=name))
        served = ServedModel(name, own.revision, own.files)
    else:
        require_gguf(name, "backend.model")
        served = ServedModel(name, _fingerprint(name))
    return replace(pin(job.model, commit, weights=False), served=served)


def _pin_for_vllm(settings: Model, commit: str | None = None) -> PinnedModel:
    model = pin(settings, commit)
    refuse_adapter(model.local_settings(weights=False))  # vLLM would serve the base model beside it
    return model


def require_gguf_drafters(speculation: Speculation) -> None:
    for part in speculation.parts():
        if part.model:
            require_gguf(part.model, f"the model of '{part.name}'")


def require_gguf(url: str, role: str) -> None:
    with wrap_errors(JobError, f"read {url}, which is {role} and must be a GGUF file"):
        magic = locate(url).read_range(0, len(_GGUF_MAGIC))
    if magic != _GGUF_MAGIC:
        raise JobError(f"{url} is {role}, but it is no GGUF file. llama-server reads no other kind.")


def local_folder(served: ServedModel) -> str:
    """A path on this machine, or a hub name. A remote folder is downloaded first."""
    return PinnedModel(Model(name=served.name), served.fingerprint or "", files=served.files).local_settings().name


def local_file(url: str) -> str:
    """A path on this machine. A remote file is downloaded first."""
    file = locate(url)
    if file.is_local:
        return file.path
    name = copy_name(_fingerprint(url), [file.stamp()])
    return node_copy(name, lambda copy: file.fs.get_file(file.path, str(copy)))


def _fingerprint(url: str) -> str:
    file = locate(url)
    return fingerprint_files({"": (file, file.size())})
