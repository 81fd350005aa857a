"""The engine on its own: texts in, completions out, without Ray or storage."""

import logging
import os
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Literal

import torch

from .backends.native import load_native
from .config.job import EngineSettings
from .config.lint import lint_speculation
from .config.sections import Workers
from .errors import JobError, listing
from .model.gpu.device import usable_device
from .model.loading import local_device
from .rewrite.completion import Completion
from .rewrite.rows import RowMaker

log = logging.getLogger(__name__)

_WORKER_KEYS = ("batch_size", "kv_cache_mb", "allow_slow_paths")


class Engine:
    """Loads a model in this process.

    `model` is a hub name or a folder and `prompt` the user prompt; either may also be its whole section of a job.
    `sampling`, `speculation`, `chunking`, `editing`, `checks` and `workers` are sections too. `extract` is the key
    `output.extract`. `fields` names what the prompt and the checks may use, the text first; by default, those
    that the prompt names.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Mapping[str, Any],
        prompt: str | Mapping[str, Any] = "{text}",
        *,
        sampling: Mapping[str, Any] | None = None,
        speculation: Mapping[str, Any] | None = None,
        chunking: Mapping[str, Any] | None = None,
        editing: Mapping[str, Any] | None = None,
        checks: Mapping[str, Any] | Literal[False] | None = None,
        extract: str | None = None,
        workers: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        if fields is not None and (isinstance(fields, str) or not len(fields)):
            raise JobError(f"fields must be a list of names, the text first; got {fields!r}.")
        if unused := set(workers or ()) & (Workers.model_fields.keys() - set(_WORKER_KEYS)):
            raise JobError(f"workers.{min(unused)} only applies to a job. An Engine takes {listing(_WORKER_KEYS)}.")
        settings = EngineSettings(
            model=model if isinstance(model, Mapping) else {"name": model},
            prompt=prompt if isinstance(prompt, Mapping) else {"user": prompt},
            sampling=sampling,
            speculation=speculation,
            chunking=chunking,
            editing=editing,
            checks=checks,
            output={"extract": extract},
            workers=workers,
        )
        self._rows = RowMaker(settings.prompt, settings.checks, fields)
        for warning in lint_speculation(settings.speculation, settings.cache):
            log.warning(warning)
        wanted = torch.device(device) if device else local_device("auto")
        chosen = usable_device(wanted, allow_slow_paths=settings.workers.allow_slow_paths)
        self._rewriter = load_native(settings, self._rows.templates, chosen, today=date.today())

    def generate(self, texts: Any) -> list[Completion]:
        """One completion for each row, variant and sample, in that order. Its place in `texts` seeds a row's draws.

        `texts` holds texts or mappings of fields. It may be a table or a column of pandas, Polars or Arrow, or Ray
        Data's batch of numpy arrays.
        """
        rows = self._rows.rows_of(texts)
        return self._rewriter.rewrite(rows, [("", at) for at in range(len(rows))])
