"""Reads a checkpoint with transformers, and refuses a model that can't run correctly on packed rows."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ..config.sections import Model, Sampling
from ..errors import JobError, brief
from .architecture import auto_class, config_problem, layer_problem
from .compatibility import ModelInfo, fingerprint_of
from .context import packed_context, usable_context
from .files import read_json, tensor_headers
from .gpu.device import has_bfloat16
from .weights import (
    FP8_KEY_MAPPING,
    USE_A_SERVER,
    as_fp8_blocks,
    quantization_of,
    refuse_adapter,
    require_all_loaded,
    require_scales,
    require_supported_quantization,
)

log = logging.getLogger(__name__)


class Checkpoint:
    """A model that the native engine can run: its configuration and tokenizer, and on request its weights."""

    def __init__(self, settings: Model) -> None:
        self.name = settings.name
        self.quantize = settings.quantize
        self.settings = settings
        refuse_adapter(settings)
        self.config = load_config(settings)
        self.text_config = self.config.get_text_config()
        require_supported_quantization(settings, self.config.to_dict())
        require_packable(settings, self.config)
        self.tokenizer = load_tokenizer(settings)
        self.generation = load_generation_config(settings)
        self.end_tokens = end_tokens(self.config, self.generation, self.tokenizer)
        self.max_context = packed_context(self.text_config, settings.max_context)

    @property
    def info(self) -> ModelInfo:
        return _model_info(self.name, self.text_config, self.tokenizer)

    def load_weights(self, device: torch.device) -> Any:
        """The stock model with eager attention, because that implementation applies soft caps."""
        settings = self.settings
        saved_as = str(self.text_config.dtype or self.config.dtype).removeprefix("torch.")
        dtype = settings.resolve_dtype(
            saved_as=saved_as, on_gpu=device.type != "cpu", has_bfloat16=has_bfloat16(device)
        )
        config = copy.deepcopy(self.config)
        with _wrap_load_errors(settings, "weights"):
            if quantization := quantization_of(config.to_dict()):
                require_scales(settings, quantization, tensor_headers(settings))
                config.quantization_config = as_fp8_blocks(quantization)
            model, report = auto_class(config).from_pretrained(
                self.name,
                config=config,
                revision=settings.revision,
                trust_remote_code=settings.trust_remote_code,
                dtype=dtype,
                attn_implementation="eager",
                key_mapping=FP8_KEY_MAPPING if quantization else None,
                ignore_mismatched_sizes=True,  # so that they are reported, and refused by name
                output_loading_info=True,
            )
        require_all_loaded(settings, report, self.text_config)
        return model.to(device).eval().requires_grad_(False)

    def count_parameters(self) -> int:
        return _without_weights(self.settings, self.config).num_parameters()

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
        """The error to raise for a model that fails its check at load."""
        return _unsupported(self.settings, self.config, f"{reason}. `backend: vllm` may be able to run it")


def require_packable(settings: Model, config: Any) -> None:
    """Refuse an architecture that the native engine can't run, as far as that shows without the weights."""
    if getattr(config, "is_encoder_decoder", False):
        raise _unsupported(settings, config, "it is an encoder-decoder, and only decoder-only models work")
    if not auto_class(config):
        raise _unsupported(settings, config, "it doesn't generate text. Name a causal language model")
    if problem := config_problem(config) or layer_problem(_without_weights(settings, config)):
        raise _unsupported(settings, config, f"{problem}. {USE_A_SERVER}")


def _unsupported(settings: Model, config: Any, reason: str) -> JobError:
    return JobError(f"The native backend can't run {settings.name} (a '{config.model_type}' model): {reason}.")


def _without_weights(settings: Model, config: Any) -> Any:
    with _wrap_load_errors(settings, "configuration"), torch.device("meta"):
        return auto_class(config).from_config(
            copy.deepcopy(config), trust_remote_code=settings.trust_remote_code, attn_implementation="eager"
        )


def load_config(settings: Model) -> Any:
    with _wrap_load_errors(settings, "configuration"):
        return transformers.AutoConfig.from_pretrained(
            settings.name, revision=settings.revision, trust_remote_code=settings.trust_remote_code
        )


def model_info(settings: Model) -> ModelInfo:
    return _model_info(settings.name, load_config(settings).get_text_config(), load_tokenizer(settings))


def _model_info(name: str, text_config: Any, tokenizer: Any) -> ModelInfo:
    return ModelInfo(
        name=name,
        width=text_config.hidden_size,
        layers=text_config.num_hidden_layers,
        vocabulary=text_config.vocab_size,
        token_ids=tokenizer.get_vocab(),
    )


def model_context(settings: Model) -> int:
    """The most tokens in a row on any backend: `model.max_context`, or for `auto` what the config allows."""
    return usable_context(load_config(settings).get_text_config(), settings.max_context)


def end_tokens(config: Any, generation: Any, tokenizer: Any) -> list[int]:
    """Every token that one of the checkpoint's files names as the end of an answer."""
    found: set[int] = set()
    for source in generation, config, config.get_text_config(), tokenizer:
        ids = getattr(source, "eos_token_id", None)
        if isinstance(ids, int):
            found.add(ids)
        elif ids is not None:
            found.update(ids)
    return sorted(found)


def load_generation_config(settings: Model) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(settings.name, revision=settings.revision)
    except OSError:
        return transformers.GenerationConfig()


def load_tokenizer(settings: Model) -> Any:
    with _wrap_load_errors(settings, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            settings.name,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            mistral_format=False,  # else installing mistral-common, as vLLM does, swaps in a class without templates
        )
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise JobError(f"The model {settings.name} has no usable tokenizer. Save a tokenizer.json beside its weights.")
    if not tokenizer.chat_template:
        # A model that also reads images may keep it in a file that only its processor reads.
        tokenizer.chat_template = read_json(settings, "chat_template.json").get("chat_template")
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
    except (JobError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each file format and hub failure has its own type
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise JobError(
                f"The model {settings.name} needs to run its own Python code. "
                "If you trust it, set model.trust_remote_code: true."
            ) from error
        # transformers says what to install only on the later lines of an ImportError.
        cause = " ".join(str(error).split()) if isinstance(error, ImportError) else brief(error)
        raise JobError(f"Can't load the {part} of the model {settings.name}: {cause}") from error
