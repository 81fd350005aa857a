"""Reads a checkpoint with transformers, and refuses a model that can't run correctly on packed rows."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ..config.sections import Model, Sampling
from ..errors import JobError, brief
from .compatibility import ModelInfo, fingerprint_of
from .context import packed_context, usable_context
from .gpu.device import has_bfloat16

log = logging.getLogger(__name__)

_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "attention"}


class Checkpoint:
    """A model's configuration and tokenizer. Its weights are read only on request."""

    def __init__(self, settings: Model) -> None:
        self.name = settings.name
        self.quantize = settings.quantize
        self.settings = settings
        self._options = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
        self.config = load_config(settings)
        self.text_config = self.config.get_text_config()
        self._refuse_unpackable()
        self.tokenizer = load_tokenizer(settings)
        self.generation = _load_generation_config(settings)
        self.end_tokens = end_tokens(settings, self.tokenizer)
        self.max_context = packed_context(self.text_config, settings.max_context)

    @property
    def info(self) -> ModelInfo:
        config = self.text_config
        return ModelInfo(
            name=self.name,
            width=config.hidden_size,
            layers=config.num_hidden_layers,
            vocabulary=config.vocab_size,
            token_ids=self.tokenizer.get_vocab(),
        )

    def load_weights(self, device: torch.device) -> Any:
        """The stock model with eager attention, because that implementation applies soft caps."""
        saved_as = str(self.text_config.dtype or self.config.dtype).removeprefix("torch.")
        on_gpu = device.type != "cpu"
        dtype = self.settings.resolve_dtype(saved_as=saved_as, on_gpu=on_gpu, has_bfloat16=has_bfloat16(device))
        with _wrap_load_errors(self.settings, "weights"):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, attn_implementation="eager", output_loading_info=True, **self._options
            )
        if report["missing_keys"]:
            raise JobError(
                f"The model {self.name} lacks weights for {min(report['missing_keys'])}, which would be left random. "
                "Use a complete causal language model."
            )
        return model.to(device).eval().requires_grad_(False)

    def count_parameters(self) -> int:
        trusts = self.settings.trust_remote_code
        with _wrap_load_errors(self.settings, "configuration"), torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(self.config, trust_remote_code=trusts).num_parameters()

    def warn_of_unused_defaults(self, sampling: Sampling) -> None:
        """Warn where generation_config.json differs from the job's sampling, since only the job's applies."""
        keys = ["temperature", "top_k", "top_p"] if self.generation.do_sample else []
        defaults = {key: getattr(self.generation, key) for key in [*keys, "repetition_penalty"]}
        if self.generation.do_sample and defaults["temperature"] is None:
            defaults["temperature"] = 1.0
        differing = [f"{key}={value}" for key, value in defaults.items() if value not in (None, getattr(sampling, key))]
        if differing:
            log.warning(
                f"The checkpoint suggests {', '.join(differing)}. The job's own sampling section applies instead."
            )

    def unsupported(self, reason: str) -> JobError:
        """The error to raise for a model that Redraft can't run."""
        return JobError(f"Redraft can't run {self.name} (a '{self.config.model_type}' model): {reason}.")

    def _refuse_unpackable(self) -> None:
        if getattr(self.config, "is_encoder_decoder", False):
            raise self.unsupported("it is an encoder-decoder, and only decoder-only models work")
        others = set(getattr(self.text_config, "layer_types", None) or ()) - _PACKABLE_LAYERS
        if others:
            raise self.unsupported(f"its {', '.join(sorted(others))} layers can't share a pass with other rows")


def load_config(settings: Model) -> Any:
    with _wrap_load_errors(settings, "configuration"):
        return transformers.AutoConfig.from_pretrained(
            settings.name, revision=settings.revision, trust_remote_code=settings.trust_remote_code
        )


def model_context(settings: Model) -> int:
    """The most tokens in a row on any backend: `model.max_context`, or for `auto` what the config allows."""
    return usable_context(load_config(settings).get_text_config(), settings.max_context)


def end_tokens(settings: Model, tokenizer: Any) -> list[int]:
    """Every token that one of the checkpoint's files names as the end of an answer."""
    config = load_config(settings)
    found: set[int] = set()
    for source in _load_generation_config(settings), config, config.get_text_config(), tokenizer:
        ids = getattr(source, "eos_token_id", None)
        if isinstance(ids, int):
            found.add(ids)
        elif ids is not None:
            found.update(ids)
    return sorted(found)


def _load_generation_config(settings: Model) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(settings.name, revision=settings.revision)
    except OSError:
        return transformers.GenerationConfig()


def load_tokenizer(settings: Model) -> Any:
    with _wrap_load_errors(settings, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            settings.name, revision=settings.revision, trust_remote_code=settings.trust_remote_code
        )
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise JobError(f"The model {settings.name} has no usable tokenizer. Save a tokenizer.json beside its weights.")
    return tokenizer


def fingerprint(tokenizer: Any) -> str:
    return fingerprint_of(tokenizer.get_vocab())


def local_device(gpus: float | str) -> torch.device:
    """The device for a model that runs in this process, given `workers.gpus`."""
    if gpus not in ("auto", 0) and not torch.cuda.is_available():
        raise JobError(f"workers.gpus is {gpus}, but torch sees no GPU. Set it to 0 or auto.")
    return torch.device("cuda" if gpus != 0 and torch.cuda.is_available() else "cpu")


@contextmanager
def _wrap_load_errors(settings: Model, part: str) -> Iterator[None]:
    """Turn a failure to load `part` of a model into a JobError."""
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
