"""A checkpoint's small files and its tensors' headers, in a local folder or on the hub. It needs no torch."""

import json
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..config.sections import Model
from ..errors import JobError, wrap_errors

log = logging.getLogger(__name__)

_SINGLE_FILE = "model.safetensors"


class TensorHeader(NamedTuple):
    dtype: str  # as safetensors names it, such as BF16 or F8_E4M3
    shape: list[int]


def _find_file(settings: Model, name: str) -> Path | None:
    """One of the model's files, downloaded if need be, or None if the model has no such file."""
    if Path(settings.name).is_dir():
        path = Path(settings.name, name)
        return path if path.is_file() else None

    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    try:
        # The cache also remembers which files a commit lacks, which spares each worker a request.
        is_commit = re.fullmatch("[0-9a-f]{40}", settings.revision or "")
        if is_commit and (cached := try_to_load_from_cache(settings.name, name, revision=settings.revision)):
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(settings.name, name, revision=settings.revision))
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError):  # loading the config explains a wrong name
        return None


def read_json(settings: Model, name: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    with wrap_errors(JobError, f"read {name} of the model {settings.name}"):
        path = _find_file(settings, name)
        return {**json.loads(path.read_bytes())} if path else {}


def tensor_names(settings: Model) -> list[str]:
    """As far as they can be known without downloading any weights."""
    path = Path(settings.name, _SINGLE_FILE)
    if not path.is_file():
        return list(_files_by_tensor(settings))
    try:
        return list(_read_header(path))
    except Exception:  # loading the weights explains a damaged file
        return []


def tensor_headers(settings: Model) -> dict[str, TensorHeader]:
    """By name. This downloads the weights of a model on the hub."""
    paths = [_find_file(settings, name) for name in _weight_files(settings)]
    return {name: header for path in paths if path for name, header in _read_header(path).items()}


@contextmanager
def downloading_weights(settings: Model) -> Iterator[None]:
    """Bring a hub model's weights to this machine while the block runs."""
    thread = threading.Thread(target=_download_weights, args=(settings,), daemon=True)
    thread.start()
    yield
    thread.join()


def _download_weights(settings: Model) -> None:
    if Path(settings.name).is_dir():
        return
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    with suppress(Exception):  # loading the weights tries again, and explains
        names = _weight_files(settings)
        if not all(try_to_load_from_cache(settings.name, name, revision=settings.revision) for name in names):
            log.info(f"Downloading {settings.name}")
            snapshot_download(settings.name, revision=settings.revision, allow_patterns=names)


def _weight_files(settings: Model) -> list[str]:
    return sorted(set(_files_by_tensor(settings).values())) or [_SINGLE_FILE]


def _files_by_tensor(settings: Model) -> dict[str, str]:
    return read_json(settings, f"{_SINGLE_FILE}.index.json").get("weight_map", {})


def _read_header(path: Path) -> dict[str, TensorHeader]:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        return {name: TensorHeader(own.get_dtype(), own.get_shape()) for name, own in slices.items()}
