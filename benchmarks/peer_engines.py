"""The other engines that Redraft is compared with. Each is imported only when it runs.

All get the same prompt tokens and decode greedily, until the end-of-text token or the limit. Loading is not timed.
"""

import importlib
import json
import logging
import math
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from testbed.workloads import Workload

_SERVER_START_SECONDS = 120


@dataclass(frozen=True)
class Task:
    model: str
    prompts: list[list[int]]
    max_new_tokens: int
    end_token: int
    gguf: Path | None = None  # the same model, for the peers that read no other format


class Timed(NamedTuple):
    outputs: list[list[int]]  # with the end-of-text token, where a row reached it
    seconds: float


def make_task(workload: Workload, model: str, gguf: Path | None = None) -> Task:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": workload.prompt.format(**row)}] for row in workload.rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    return Task(model, prompts, workload.max_new_tokens, tokenizer.eos_token_id, gguf)


def run_transformers(task: Task, batch_size: int, **options: Any) -> Timed:
    """`generate`, on rows that are sorted by length to spare it padding."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(task.model)
    model = AutoModelForCausalLM.from_pretrained(task.model, dtype=torch.float32)
    order = sorted(range(len(task.prompts)), key=lambda row: len(task.prompts[row]))
    outputs: list[list[int]] = [[] for _ in order]
    started = time.perf_counter()
    for at in range(0, len(order), batch_size):
        rows = order[at : at + batch_size]
        prompts = [task.prompts[row] for row in rows]
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        generated = model.generate(**batch, do_sample=False, max_new_tokens=task.max_new_tokens, **options)
        for row, tokens in zip(rows, generated[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
            end = tokens.index(task.end_token) + 1 if task.end_token in tokens else len(tokens)
            outputs[row] = tokens[: min(end, task.max_new_tokens)]
    return Timed(outputs, time.perf_counter() - started)


def run_llama_library(task: Task, batch_size: int) -> Timed:
    """Continuous batching on llama.cpp's library. As in its server, a slot keeps the prefix that all rows share."""
    llama = _LlamaContext(task, batch_size)
    shared = shared_prefix_length(task.prompts)
    waiting = list(reversed(range(len(task.prompts))))
    outputs: list[list[int]] = [[] for _ in task.prompts]
    row_in_slot: dict[int, int] = {}
    started = time.perf_counter()
    while waiting or row_in_slot:
        for slot in range(batch_size):
            if waiting and slot not in row_in_slot:
                row_in_slot[slot] = waiting.pop()
                llama.keep_first(slot, shared)
        known = {slot: task.prompts[row] + outputs[row] for slot, row in sorted(row_in_slot.items())}
        for slot, token in llama.next_tokens(known).items():
            output = outputs[row_in_slot[slot]]
            output.append(token)
            if token == task.end_token or len(output) == task.max_new_tokens:
                del row_in_slot[slot]
    return Timed(outputs, time.perf_counter() - started)


def shared_prefix_length(prompts: Sequence[list[int]]) -> int:
    """It leaves each prompt a token to compute."""
    most = min(map(len, prompts)) - 1
    return next((at for at in range(most) if len({prompt[at] for prompt in prompts}) > 1), most)


def _threads() -> int:
    import torch

    return torch.get_num_threads()


class _LlamaContext:
    """A model in llama.cpp's library, with a KV cache for each slot."""

    def __init__(self, task: Task, slots: int) -> None:
        self._api = api = importlib.import_module("llama_cpp")
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(str(task.gguf).encode(), api.llama_model_default_params())
        params = api.llama_context_default_params()
        params.n_seq_max = slots
        longest = max(map(len, task.prompts)) + task.max_new_tokens
        params.n_ctx = params.n_batch = slots * 256 * math.ceil(longest / 256)  # it allots a slot's cache by 256 tokens
        params.n_threads = params.n_threads_batch = _threads()
        self._context = api.llama_init_from_model(model, params)
        self._batch = api.llama_batch_init(params.n_batch, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._computed = [0] * slots

    def keep_first(self, slot: int, tokens: int) -> None:
        self._computed[slot] = min(self._computed[slot], tokens)
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), slot, self._computed[slot], -1)

    def next_tokens(self, known: dict[int, list[int]]) -> dict[int, int]:
        """Compute what is new among each slot's tokens, all in one batch, and return each slot's likeliest next."""
        batch = self._batch
        size = 0
        last = {}
        for slot, tokens in known.items():
            for position in range(self._computed[slot], len(tokens)):
                batch.token[size] = tokens[position]
                batch.pos[size] = position
                batch.n_seq_id[size] = 1
                batch.seq_id[size][0] = slot
                batch.logits[size] = position == len(tokens) - 1
                size += 1
            self._computed[slot] = len(tokens)
            last[slot] = size - 1
        batch.n_tokens = size
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}.")
        return {slot: self._likeliest(at) for slot, at in last.items()}

    def _likeliest(self, at: int) -> int:
        logits = self._api.llama_get_logits_ith(self._context, at)
        return int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())


def run_llama_server(task: Task, batch_size: int, flags: Sequence[str] = ()) -> Timed:
    context = batch_size * (max(map(len, task.prompts)) + task.max_new_tokens + 80)  # with room for drafts
    options = ["--model", str(task.gguf), "--threads", str(_threads()), "--cache-ram", "0"]
    options += ["--parallel", str(batch_size), "--ctx-size", str(context), *flags]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with _llama_server(options, direct) as url, ThreadPoolExecutor(batch_size) as pool:

        def complete(prompt: list[int]) -> list[int]:
            body = {"prompt": prompt, "n_predict": task.max_new_tokens, "temperature": 0, "top_k": 1}
            with direct.open(f"{url}/completion", json.dumps(body | {"return_tokens": True}).encode()) as reply:
                return json.load(reply)["tokens"]

        started = time.perf_counter()
        outputs = list(pool.map(complete, task.prompts))
        return Timed(outputs, time.perf_counter() - started)


@contextmanager
def _llama_server(options: Sequence[str], opener: urllib.request.OpenerDirector) -> Iterator[str]:
    """Gives the URL of a server on loopback that has loaded its model."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = ["llama-server", "--host", "127.0.0.1", "--port", str(port), *options]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + _SERVER_START_SECONDS
            while not _answers(opener, f"{url}/health"):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"llama-server didn't start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def _answers(opener: urllib.request.OpenerDirector, url: str) -> bool:
    try:
        opener.open(url, timeout=5).close()
    except OSError:
        return False
    return True


def run_openvino(task: Task, batch_size: int, *, lookup: bool = False) -> Timed:
    """OpenVINO GenAI: continuous batching over a paged cache with a prefix cache, and prompt lookup if asked for."""
    openvino = importlib.import_module("openvino")
    genai = importlib.import_module("openvino_genai")

    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs = batch_size
    scheduler.max_num_batched_tokens = 512
    scheduler.cache_size = 2
    scheduler.enable_prefix_caching = True
    generation = genai.GenerationConfig()
    generation.max_new_tokens = task.max_new_tokens
    generation.stop_token_ids = {task.end_token}
    generation.apply_chat_template = False
    generation.include_stop_str_in_output = True
    properties = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    if lookup:
        properties["prompt_lookup"] = True
        generation.num_assistant_tokens = 5
        generation.max_ngram_size = 3
    pipeline = genai.ContinuousBatchingPipeline(str(task.gguf), scheduler, "CPU", properties)

    other_text = task.prompts[0][::-1][:16]
    pipeline.generate([openvino.Tensor(np.array([other_text]))], [generation])  # compiles its kernels
    inputs = [openvino.Tensor(np.array([prompt])) for prompt in task.prompts]
    started = time.perf_counter()
    results = pipeline.generate(inputs, [generation] * len(inputs))
    return Timed([result.m_generation_ids[0] for result in results], time.perf_counter() - started)
