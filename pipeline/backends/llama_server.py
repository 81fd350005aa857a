"""llama.cpp's `llama-server` on a worker's GPU or cores. The flags and fields are those of build 9222."""

import logging
import re
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from ..cache.lookup_files import static_lookup_file
from ..cache.versions import PinnedVersion
from ..checkpoints.resolve import is_folder
from ..checkpoints.served import local_file
from ..cluster.placement import WorkerResources
from ..config.job import Job
from ..config.speculation import LLAMACPP_FLAGS, LLAMACPP_NAMES, Strategy, StrategySettings
from ..errors import JobError, RedraftError
from ..requests import BackendInfo, FinishReason, Generation, Request
from ..rewrite.codec import RowCodec
from .api import Server, from_tokens, require_same_tokenizer, schema_of, seed_of, stop_strings, wait_until_healthy
from .process import ServerProcess, find_program

log = logging.getLogger(__name__)

_CPU_BATCH_SIZE = 8
_GPU_BATCH_SIZE = 32
# The rows in flight share one KV cache. It has so many tokens for each, and holds a long row alone.
_TOKENS_FOR_EACH_ROW = 2048
_LONG_ROW_TOKENS = 32_768
_CACHE_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
# llama.cpp has no `suffix`, so `auto` drafts with ngram-simple. Its own default waits for a match of 12 tokens.
_AUTO_MATCH_TOKENS = 3
_AUTO_DRAFT_TOKENS = 8
_FINISH_REASONS = {"eos": FinishReason.END_TOKEN, "word": FinishReason.STOP_STRING, "limit": FinishReason.LIMIT}


def start_llama_server(
    job: Job,
    cache_version: PinnedVersion | None,
    codec: RowCodec,
    end_tokens: Sequence[int],
    resources: WorkerResources,
    cleanup: ExitStack,
) -> Server:
    if codec.shape and codec.encoder.expects_reasoning:
        raise JobError(
            "sampling.json_schema doesn't work with the backend llama-server and a model that reasons, since the "
            "reasoning would get the shape too. Turn prompt.thinking off, or reach the server with backend: endpoint."
        )
    program = find_program(job.backend.command or ["llama-server"], "Install llama.cpp, as from conda-forge.")
    if resources.gpus:
        _require_gpu(program, job)
    batch_size = job.workers.batch_size
    if batch_size == "auto":
        batch_size = _GPU_BATCH_SIZE if resources.gpus else _CPU_BATCH_SIZE
    longest_row = codec.splitter.context
    if job.model.max_context == "auto":
        longest_row = min(longest_row, _LONG_ROW_TOKENS)
    kv_cache_tokens = max(longest_row, batch_size * min(longest_row, _TOKENS_FOR_EACH_ROW))

    lookup_file, version = _static_lookup(job, cache_version)
    strategies = _strategies(job, has_static_cache=bool(lookup_file))
    command = [
        *program,
        *_model_flags(job),
        *("--threads", str(resources.threads), "--parallel", str(batch_size)),
        *("--kv-unified", "--ctx-size", str(kv_cache_tokens), "--cache-ram", "0"),
        *_speculation_flags(strategies),
        *(["--lookup-cache-static", lookup_file] if lookup_file else []),
        *job.backend.args,
    ]
    process = ServerProcess("llama-server", command, "LLAMA_API_KEY")
    client = wait_until_healthy(process, cleanup)
    require_same_tokenizer(client, job, codec, "content")

    properties = client.ask("/props")
    row_tokens = properties["default_generation_settings"]["n_ctx"]
    info = BackendInfo(
        name="llama-server",
        kernels={"server": f"llama.cpp {properties.get('build_info', '')}".strip()},
        batch_size=batch_size,
        max_request_tokens=row_tokens,
        how_to_get_room="pass a larger --ctx-size in backend.args",
        # When its KV cache is full, llama-server fails every running request.
        kv_cache_tokens=row_tokens if job.backend.has_flag("--ctx-size", "-c") else kv_cache_tokens,
        vocabulary=2**31,
        cache_version=version,
    )
    # It counts the drafts of all strategies together.
    label = "+".join(dict.fromkeys(part.name for part in strategies)) or "llama-server"
    return Server(client, _Completion(job, codec, end_tokens, label), info, process)


def _require_gpu(program: Sequence[str], job: Job) -> None:
    """A build for the CPU would run on the CPU without a word, while the GPU is paid for."""
    listed = subprocess.run([*program, "--list-devices"], capture_output=True, text=True, errors="replace").stdout
    if re.search(r"\([1-9]\d* MiB", listed):
        return
    cause = f"The worker has a GPU, but `{program[0]} --list-devices` shows none"
    if not job.workers.allow_slow_paths:
        raise JobError(f"{cause}. Install a build of llama.cpp for that GPU, or set workers.gpus: 0.")
    log.warning(f"{cause}, so it runs on the CPU.")


def _model_flags(job: Job) -> list[str]:
    name = job.backend.model
    assert name
    flags = ["--model", local_file(name)] if is_folder(name) else ["--hf-repo", name]
    if cache_type := _CACHE_TYPES.get(job.model.dtype):
        flags += ["--cache-type-k", cache_type, "--cache-type-v", cache_type]
    return flags


def _static_lookup(job: Job, pinned: PinnedVersion | None) -> tuple[str | None, int | None]:
    """The file that `ngram-cache` drafts from, and which version of the domain's cache it holds."""
    if not any(entry.name in ("auto", "ngram-cache") for entry in job.speculation.chain()):
        return None, None
    if job.cache.lookup_static:
        return local_file(job.cache.lookup_static), None
    try:
        return (str(static_lookup_file(pinned)), pinned.version.number) if pinned else (None, None)
    except RedraftError as error:
        log.warning(f"{error} Going on without the cache.")
        return None, None


def _strategies(job: Job, *, has_static_cache: bool) -> list[StrategySettings]:
    strategies = []
    for entry in job.speculation.chain():
        for part in entry.parts():
            if part.name != "suffix":
                strategies.append(part)
                continue
            if entry.n_max != 0:
                length = entry.n_max or _AUTO_DRAFT_TOKENS
                strategies += Strategy(
                    name="ngram-simple", ngram_size_n=_AUTO_MATCH_TOKENS, ngram_size_m=length
                ).parts()
            if has_static_cache:
                strategies += Strategy(name="ngram-cache").parts()
    return [part for part in strategies if part.n_max]


def _speculation_flags(strategies: Sequence[StrategySettings]) -> list[str]:
    names = dict.fromkeys(LLAMACPP_NAMES.get(part.name, part.name) for part in strategies)
    flags = ["--spec-type", ",".join(names)] if names else []
    for part in strategies:
        values = part._asdict() | {"ngram_size_m": min(part.ngram_size_m, part.n_max)}
        group = "draft" if part.model else part.name
        for key, ending in LLAMACPP_FLAGS[part.name].items():
            value = local_file(part.model) if part.model and ending == "model" else values[key]
            flags += [f"--spec-{group}-{ending}", str(value)]
    return flags


@dataclass(frozen=True)
class _Completion:
    """Tokens go in and come out, so the prompt is exactly the native backend's."""

    job: Job
    codec: RowCodec
    end_tokens: Sequence[int]
    strategy: str
    path: str = "/completion"

    def body(self, request: Request) -> dict[str, Any]:
        sampling = self.job.sampling
        body = {
            "prompt": request.prompt.tolist(),
            "n_predict": request.max_new_tokens,
            "samplers": ["penalties", "top_k", "temperature", "top_p"],  # as the native backend applies them
            "temperature": sampling.temperature,
            "top_k": sampling.top_k if sampling.temperature else 1,
            "top_p": sampling.top_p,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": -1,  # the whole row
            "seed": seed_of(request),
            "stop": stop_strings(self.job, self.codec),
            "return_tokens": True,
        }
        schema = schema_of(self.codec)
        return body if schema is None else body | {"json_schema": schema}

    def generation(self, request: Request, reply: Any) -> Generation:
        generation = from_tokens(request, reply["tokens"], _FINISH_REASONS[reply["stop_type"]], self.end_tokens)
        timings = reply["timings"]
        generation = replace(generation, prefill_tokens=timings["prompt_n"])
        if not timings.get("draft_n"):
            return generation
        return replace(
            generation,
            drafted_by_strategy={self.strategy: timings["draft_n"]},
            accepted_by_strategy={self.strategy: timings["draft_n_accepted"]},
        )
