"""The engine on its own: texts in, completions out, without Ray or storage."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, Literal

import torch

from .backends.native import load_native
from .config.fields import PromptTemplates
from .config.job import EngineSettings
from .config.lint import lint_fields, lint_speculation
from .config.sections import Workers
from .errors import JobError, listing
from .model.gpu.device import usable_device
from .model.loading import local_device
from .rewrite.completion import Completion

log = logging.getLogger(__name__)

_WORKER_KEYS = ("batch_size", "kv_cache_mb", "allow_slow_paths")


class Engine:
    """Loads a model in this process.

    `model` is a hub name or a folder and `prompt` the user prompt; either may also be its whole section of a job.
    `sampling`, `speculation`, `chunking`, `editing`, `checks` and `workers` are sections too. `extract` is the key
    `output.extract`. `fields` names what the prompt and the checks may use, the text first.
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
        fields: Sequence[str] = ("text",),
        device: str | torch.device | None = None,
    ) -> None:
        if isinstance(fields, str) or not fields:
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
        templates = PromptTemplates.parse(settings.prompt.system, settings.prompt.users_by_key, fields, fields[0])
        templates = replace(templates, checked=settings.checks.fields(fields))
        warnings = lint_fields(settings.prompt, settings.checks, fields)
        for warning in warnings + lint_speculation(settings.speculation, settings.cache):
            log.warning(warning)
        wanted = torch.device(device) if device else local_device("auto")
        chosen = usable_device(wanted, allow_slow_paths=settings.workers.allow_slow_paths)
        self._rewriter = load_native(settings, templates, chosen, today=date.today())
        self._text_field = fields[0]

    def generate(self, texts: Iterable[str | bytes | Mapping[str, Any] | None]) -> list[Completion]:
        """One completion for each text, or mapping of fields, in order. Its place in `texts` seeds a row's draws."""
        if isinstance(texts, str | bytes | Mapping):
            raise JobError("generate takes a list of texts. For one text, pass [text].")
        rows = [text if isinstance(text, Mapping) else {self._text_field: text} for text in texts]
        return self._rewriter.rewrite(rows, [("", at) for at in range(len(rows))])
