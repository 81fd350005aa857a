"""A checkpoint's tokenizer, which the cache needs without the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ..config.sections import Model
from ..errors import JobError, brief
from .traits import fingerprint_of


def load_tokenizer(settings: Model) -> Any:
    with explaining(settings, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            settings.name, revision=settings.revision, trust_remote_code=settings.trust_remote_code
        )
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise JobError(f"The model {settings.name} has no usable tokenizer. Save a tokenizer.json beside its weights.")
    return tokenizer


def fingerprint(tokenizer: Any) -> str:
    return fingerprint_of(tokenizer.get_vocab())


@contextmanager
def explaining(settings: Model, part: str) -> Iterator[None]:
    """Words a failure to load `part` of a model for the user."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each file format and hub failure has its own type
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise JobError(
                f"The model {settings.name} needs to run its own Python code. "
                "If you trust it, set model.trust_remote_code: true."
            ) from error
        raise JobError(f"Can't load the {part} of the model {settings.name}: {brief(error)}") from error
