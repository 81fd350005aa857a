"""The `backend` section, and which of a job's other settings each backend can honour."""

import re
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from .sections import Section, Text
from .speculation import LLAMACPP_FLAGS

if TYPE_CHECKING:
    from .job import Job

_OWN_SERVERS = ("vllm", "llama-server")
_ADDRESS_FLAGS = {"--host", "--port", "--uds"}
_SECRET_FLAGS = {"--api-key", "--api-key-file", "--hf-token", "-hft"}
# They change a server's speed or memory, and its text only by rounding. So a resumed run may change them.
_SPEED_FLAGS = {
    *("--gpu-memory-utilization", "--max-num-batched-tokens", "--max-num-seqs", "--enforce-eager", "--download-dir"),
    *("--enable-prefix-caching", "--no-enable-prefix-caching", "--cpu-offload-gb", "--max-model-len"),
    *("--threads", "-t", "--batch-size", "-b", "--ubatch-size", "-ub", "--ctx-size", "-c", "--flash-attn", "-fa"),
    *("--gpu-layers", "--n-gpu-layers", "-ngl", "--mlock", "--no-mmap"),
}


def _flag_name(word: str) -> str | None:
    """None for a flag's value. Both servers read `--a_b` as `--a-b`, and vLLM takes `--a=1` and `--a.key 1`."""
    match = re.match(r"--?[a-zA-Z][\w-]*", word)
    return match[0].replace("_", "-") if match else None


def _words(value: Any) -> Any:
    """A command line may be one text, or a list whose entries hold a flag together with its value."""
    if isinstance(value, str):
        return shlex.split(value)
    if not isinstance(value, list | tuple):
        return value
    words: list[Any] = []
    for entry in value:
        holds_value = isinstance(entry, str) and re.match(r"--?[a-zA-Z][\w.-]* ", entry)
        words += shlex.split(entry) if holds_value else [entry]
    return words


Words = Annotated[tuple[Text, ...], BeforeValidator(_words)]


class Backend(Section):
    name: Literal["native", "vllm", "llama-server", "endpoint"] = "native"
    model: Text | None = None
    command: Annotated[Words, Field(min_length=1)] | None = None
    args: Words = ()
    url: Text | None = None
    api_key_env: Text | None = None

    @property
    def is_server(self) -> bool:
        return self.name != "native"

    @property
    def decisive_args(self) -> list[str]:
        """`args` without the flags that only concern speed."""
        kept = []
        flag = None
        for word in self.args:
            flag = _flag_name(word) or flag
            if flag not in _SPEED_FLAGS:
                kept.append(word)
        return kept

    def has_flag(self, *names: str) -> bool:
        return any(_flag_name(word) in names for word in self.args)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    # These check the whole section, since the message for a single key would repeat its value, which may be a secret.

    @model_validator(mode="after")
    def _keys_suit_the_name(self) -> Self:
        users = {
            "model": (*_OWN_SERVERS, "endpoint"),
            "command": _OWN_SERVERS,
            "args": _OWN_SERVERS,
            "url": ("endpoint",),
            "api_key_env": ("endpoint",),
        }
        for key, names in users.items():
            if getattr(self, key) and self.name not in names:
                raise ValueError(f"{key} is for {' or '.join(names)}, but name is {self.name}. Change one of them")
        if self.name == "endpoint" and not self.url:
            raise ValueError("endpoint needs backend.url, such as http://host:8000/v1")
        if self.name == "llama-server" and not self.model:
            raise ValueError("llama-server needs backend.model: a GGUF file of the model, or a hub name that has one")
        if self.has_flag(*_ADDRESS_FLAGS):
            raise ValueError("args can't set the server's address, since each worker chooses a free one on loopback")
        return self

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if self.has_flag(*_SECRET_FLAGS):
            raise ValueError("args holds a key, which would be stored with the run. Take it out; the hub's is HF_TOKEN")
        if self.api_key_env and not re.fullmatch(r"[A-Za-z_]\w{0,63}", self.api_key_env, re.ASCII):
            raise ValueError("api_key_env takes the name of a variable, such as MY_API_KEY, without a $; not the key")
        if self.url:
            parts = urlsplit(self.url)
            if "@" in parts.netloc or parts.query:
                raise ValueError("url is stored with the run, so it can't hold a login or a query. Use api_key_env")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("url must be an address such as http://host:8000/v1")
        return self


def unsupported_settings(job: "Job") -> dict[str, str]:
    """A message for each dotted key that the job's backend can't honour."""
    name = job.backend.name
    refusals = list(_unsupported_by_several(job))
    if name == "vllm":
        refusals += _unsupported_by_vllm(job)
    elif name == "llama-server":
        refusals += _unsupported_by_llama_server(job)
    elif name == "endpoint":
        refusals += _unsupported_by_endpoint(job)
    return {key: f"{key} doesn't work with the backend {name}: {reason}." for key, reason in refusals}


Refusals = Iterator[tuple[str, str]]  # a dotted key, and the reason with the fix


def _unsupported_by_several(job: "Job") -> Refusals:
    if job.backend.name != "vllm" and job.workers.gpus != "auto" and job.workers.gpus > 1:
        yield "workers.gpus", "it must be at most 1. To spread a model over several GPUs, use backend: vllm"
    if job.backend.name in ("llama-server", "endpoint") and job.sampling.regex:
        yield "sampling.regex", "its API takes no pattern. Use sampling.json_schema, or the backend native or vllm"
    if job.backend.is_server:
        if job.model.quantize:
            yield "model.quantize", "remove it, and give the server a quantized checkpoint"
        if job.editing.keep_bias not in ("auto", 0):
            yield "editing.keep_bias", "a server can't follow the source. Remove it; editing.minimal works without it"
        if job.prompt.prefill and (key := job.sampling.shape_key):
            yield key, "a server would start the shape anew after prompt.prefill. Remove the prefill"
        if job.cache.lookup_dynamic:
            yield "cache.lookup_dynamic", "a server doesn't write that file. Remove it"


def _unsupported_by_vllm(job: "Job") -> Refusals:
    yield from _no_ngrams(job, "vLLM drafts from no stored text")
    fix = "vLLM's own suffix method takes only n_max. Remove it, or pass --speculative-config in backend.args"
    for entry in job.speculation.chain():
        if entry.name not in ("auto", "suffix"):
            yield "speculation.strategies", f"vLLM has no '{entry.name}'. Use suffix or none"
        yield from ((f"speculation.{key}", fix) for key in entry.changed if key != "n_max")
    if abs(job.sampling.presence_penalty) > 2:
        yield "sampling.presence_penalty", "it must lie between -2 and 2"


def _unsupported_by_llama_server(job: "Job") -> Refusals:
    if job.sampling.presence_penalty:
        yield "sampling.presence_penalty", "llama.cpp's counts the prompt too. Remove it, or use repetition_penalty"
    if job.workers.kv_cache_mb != "auto":
        yield "workers.kv_cache_mb", "llama.cpp sizes its KV cache in tokens. Pass --ctx-size in backend.args"
    if job.cache.url and job.cache.lookup_static:
        yield "cache.lookup_static", "llama.cpp reads one static file, and that is the domain's cache. Remove one"
    for entry in job.speculation.chain():
        if entry.name != "auto" and entry.name not in LLAMACPP_FLAGS:
            yield "speculation.strategies", f"llama.cpp has no '{entry.name}'. Use auto, {', '.join(LLAMACPP_FLAGS)}"
            continue
        for key in filter(entry.uses, entry.changed):
            if not any(_llamacpp_takes(part.name, key) for part in entry.parts()):
                yield f"speculation.{key}", f"llama.cpp's '{entry.name}' has no such setting. Remove it"


def _llamacpp_takes(strategy: str, key: str) -> bool:
    # `suffix` is a part of `auto` here, and ngram-simple stands in for it.
    flags = LLAMACPP_FLAGS["ngram-simple" if strategy == "suffix" else strategy]
    return key in flags or (key == "n_max" and "ngram_size_m" in flags)


def _unsupported_by_endpoint(job: "Job") -> Refusals:
    yield from _no_ngrams(job, "the server does its own drafting")
    elsewhere = "that is decided where the server is started. Remove it"
    if any(entry.name != "auto" for entry in job.speculation.chain()):
        yield "speculation.strategies", elsewhere
    for entry in job.speculation.chain():
        yield from ((f"speculation.{key}", elsewhere) for key in entry.changed)
    if job.model.dtype != "auto":
        yield "model.dtype", elsewhere
    if job.workers.kv_cache_mb != "auto":
        yield "workers.kv_cache_mb", elsewhere
    if job.workers.gpus not in ("auto", 0):
        yield "workers.gpus", "its workers only send requests. Remove it"
    if job.prompt.prefill:
        yield "prompt.prefill", "the chat API can't continue an answer. Remove it, or show the start in prompt.examples"
    unknown = "the chat API doesn't have it, so a server may ignore it. Remove it, or make it the server's default"
    if job.sampling.top_k:
        yield "sampling.top_k", unknown
    if job.sampling.repetition_penalty != 1:
        yield "sampling.repetition_penalty", unknown


def _no_ngrams(job: "Job", reason: str) -> Refusals:
    if job.cache.url and not job.reuses:
        yield "cache.url", f"{reason}, and only a greedy job with cache.reuse takes stored results. Remove it"
    if job.cache.lookup_static:
        yield "cache.lookup_static", f"{reason}. Remove it"
