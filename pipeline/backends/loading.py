"""Loading a backend that is a model server. The worker itself reads only the model's tokenizer and configuration."""

import os
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from ..cache.versions import PinnedVersion
from ..checkpoints.resolve import PinnedModel
from ..cluster.placement import WorkerResources
from ..config.fields import PromptTemplates
from ..config.job import Job
from ..model.context import usable_context
from ..model.loading import end_tokens, load_config, load_generation_config, load_tokenizer
from ..rewrite.codec import RowCodec
from ..rewrite.rewriter import Rewriter
from .endpoint import connect_endpoint
from .llama_server import start_llama_server
from .server import ServerBackend
from .vllm import start_vllm


def load_server(
    job: Job,
    templates: PromptTemplates,
    model: PinnedModel,
    resources: WorkerResources | None,
    *,
    today: date,
    cache_version: PinnedVersion | None,
    api_key: str | None,
) -> Rewriter:
    resources = resources or _own_resources(job)
    tokenizer = load_tokenizer(model.local_settings(weights=False))
    context, ends = _context_and_end_tokens(job, model, tokenizer)
    codec = RowCodec(
        job,
        templates,
        tokenizer,
        context,
        today=today,
        truncate=job.input.on_too_long == "truncate",
        sends_messages=job.backend.name == "endpoint",
    )
    with ExitStack() as cleanup:
        if job.backend.name == "vllm":
            server = start_vllm(job, model, codec, ends, resources, cleanup)
        elif job.backend.name == "llama-server":
            server = start_llama_server(job, cache_version, codec, ends, resources, cleanup)
        else:
            may_think = job.prompt.thinking or "enable_thinking" in str(tokenizer.chat_template)
            server = connect_endpoint(job, api_key, codec, may_think, cleanup)
        if server.process:
            device = f"cuda:{os.environ.get('CUDA_VISIBLE_DEVICES', '0')}" if resources.gpus else "cpu"
            info = replace(server.info, device=device, device_name=device, threads=resources.threads)
            server = replace(server, info=replace(info, prefix_tokens=len(codec.encoder.prefix)))
        return Rewriter(codec, ServerBackend(server, job, codec, cleanup))


def _context_and_end_tokens(job: Job, model: PinnedModel, tokenizer: Any) -> tuple[int, list[int]]:
    asked = job.model.max_context
    if job.backend.name == "endpoint" and asked != "auto":
        return asked, []  # the tokenizer may be that of a smaller relative
    if model.config.get("model_type") in transformers.CONFIG_MAPPING:
        settings = model.local_settings(weights=False)
        config = load_config(settings)
        context = usable_context(config.get_text_config(), asked)
        return context, end_tokens(config, load_generation_config(settings), tokenizer)
    # A server may know models that our transformers doesn't.
    context = usable_context(SimpleNamespace(**model.text_config), asked)
    return context, [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def _own_resources(job: Job) -> WorkerResources:
    gpus = int(torch.cuda.is_available()) if job.workers.gpus == "auto" else job.workers.gpus
    return WorkerResources("this process", torch.get_num_threads(), gpus, memory_share=1.0)
