"""`vllm serve` on a worker's GPUs. The flags and fields are those of vLLM 0.35."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from ..checkpoints.resolve import PinnedModel, is_folder
from ..checkpoints.served import local_folder
from ..cluster.placement import WorkerResources
from ..config.job import Job
from ..errors import JobError
from ..requests import BackendInfo, FinishReason, Generation, Request
from ..rewrite.codec import RowCodec
from .api import (
    Server,
    from_text,
    from_tokens,
    list_models,
    require_same_tokenizer,
    schema_of,
    seed_of,
    stop_strings,
    wait_until_healthy,
    with_usage,
)
from .process import HOST, ServerProcess, find_program

_SERVED_NAME = "redraft"
_BATCH_SIZE = 512
_DRAFT_TOKENS = 8
_STEP_TOKENS = 8192  # on smaller GPUs, vLLM's default has no room for a full batch's drafts
_MEMORY_SHARE = 0.9  # of a GPU
_OWN_SPECULATION = ("--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens")
_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST}


def start_vllm(
    job: Job,
    model: PinnedModel,
    codec: RowCodec,
    end_tokens: Sequence[int],
    resources: WorkerResources,
    cleanup: ExitStack,
) -> Server:
    program = find_program(job.backend.command or ["vllm"], "Install vLLM, which pins its own version of torch.")
    batch_size = _BATCH_SIZE if job.workers.batch_size == "auto" else job.workers.batch_size
    command = [
        *program,
        *([] if program[-1] == "serve" else ["serve"]),
        *_model_flags(job, model),
        *_memory_flags(job, resources.gpus, batch_size),
        *_speculation_flags(job),
        *_shape_flags(job, codec),
        "--enable-prompt-tokens-details",
        *job.backend.args,
    ]
    process = ServerProcess("vllm", command, "VLLM_API_KEY", _ENVIRONMENT)
    client = wait_until_healthy(process, cleanup)
    if job.backend.model:
        require_same_tokenizer(client, job, codec, "prompt")
    listed = next(iter(list_models(client, "/v1/models")), {})
    info = BackendInfo(
        name="vllm",
        batch_size=batch_size,
        max_request_tokens=listed.get("max_model_len") or codec.splitter.context,
        how_to_get_room="raise workers.gpus or use a larger GPU",
        vocabulary=2**31,
    )
    return Server(client, _Completions(job, codec, end_tokens), info, process)


def _model_flags(job: Job, model: PinnedModel) -> list[str]:
    assert model.served
    flags = [local_folder(model.served), "--served-model-name", _SERVED_NAME, "--dtype", job.model.dtype]
    if not job.backend.model and not is_folder(model.name):
        flags += ["--revision", model.revision, "--tokenizer-revision", model.revision]
    if job.model.trust_remote_code:
        flags.append("--trust-remote-code")
    # Or the checkpoint's generation_config.json would fill in what a request leaves out.
    return [*flags, "--generation-config", "vllm"]


def _memory_flags(job: Job, gpus: float, batch_size: int) -> list[str]:
    flags = ["--tensor-parallel-size", str(max(1, int(gpus)))]
    flags += ["--max-num-seqs", str(batch_size), "--max-model-len", str(job.model.max_context)]
    flags += ["--max-num-batched-tokens", str(max(_STEP_TOKENS, batch_size))]
    if 0 < gpus < 1:
        flags += ["--gpu-memory-utilization", f"{_MEMORY_SHARE * gpus:g}"]
    if job.workers.kv_cache_mb != "auto":
        flags += ["--kv-cache-memory-bytes", str(int(job.workers.kv_cache_mb * 2**20))]
    return flags


def _speculation_flags(job: Job) -> list[str]:
    counts = ["--per-request-spec-decode-metrics", "summary"]  # vLLM refuses it without speculation
    if job.backend.has_flag(*_OWN_SPECULATION):
        return counts
    chain = job.speculation.chain()
    if not chain or chain[0].n_max == 0:
        return []
    config = {"method": "suffix", "num_speculative_tokens": chain[0].n_max or _DRAFT_TOKENS}
    return ["--speculative-config", json.dumps(config), *counts]


def _shape_flags(job: Job, codec: RowCodec) -> list[str]:
    if not codec.shape or job.backend.has_flag("--structured-outputs-config"):
        return []
    if codec.encoder.expects_reasoning and not job.backend.has_flag("--reasoning-parser"):
        raise JobError(
            f"{job.sampling.shape_key} would apply to this model's reasoning too, unless vLLM knows where that ends. "
            "Name the model's parser in backend.args, as in --reasoning-parser qwen3."
        )
    # `guidance` is llguidance, which the shape was checked with. Only the server's setting limits white space.
    return ["--structured-outputs-config", json.dumps({"backend": "guidance", "disable_any_whitespace": True})]


@dataclass(frozen=True)
class _Completions:
    """Tokens go in and come out, so the prompt is exactly the native backend's."""

    job: Job
    codec: RowCodec
    end_tokens: Sequence[int]
    path: str = "/v1/completions"

    def body(self, request: Request) -> dict[str, Any]:
        sampling = self.job.sampling
        body = {
            "model": _SERVED_NAME,
            "prompt": request.prompt.tolist(),
            "max_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "seed": seed_of(request) if sampling.temperature else None,
            "stop": stop_strings(self.job, self.codec),
            "stop_token_ids": list(self.end_tokens),
            "return_token_ids": True,
        }
        if not self.codec.shape:
            return body
        shape = {"regex": sampling.regex} if sampling.regex else {"json": schema_of(self.codec)}
        return body | {"structured_outputs": shape}

    def generation(self, request: Request, reply: Any) -> Generation:
        choice = reply["choices"][0]
        reason = {"stop": FinishReason.END_TOKEN, "length": FinishReason.LIMIT}[choice["finish_reason"]]
        if isinstance(choice.get("stop_reason"), str):
            reason = FinishReason.STOP_STRING
        if choice.get("token_ids"):
            generation = from_tokens(request, choice["token_ids"], reason, self.end_tokens)
        else:  # an older vLLM
            generation = from_text(request, choice["text"], None, self.codec, is_cut=reason == FinishReason.LIMIT)
        generation = with_usage(generation, request, reply)
        counts = (reply.get("metrics") or {}).get("speculative_decoding")
        if not counts:
            return generation
        strategy = "vllm" if self.job.backend.has_flag(*_OWN_SPECULATION) else "suffix"
        return replace(
            generation,
            drafted_by_strategy={strategy: counts["num_draft_tokens"]},
            accepted_by_strategy={strategy: counts["num_accepted_draft_tokens"]},
        )
