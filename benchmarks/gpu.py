"""Runs the GPU tests, then times random weights of Llama's shapes beside transformers, and vLLM where it is installed.

Needs neither Ray nor a network. Random weights say nothing about acceptance, so speculation is off, and step time
against token count shows what a draft token costs.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline import Engine
from pipeline.engine.sampling import greedy
from pipeline.model.step import chain_step, pages_for

from .common import backend_of, in_own_process, show, show_header

KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SHAPES = {"1b": (2048, 8192, 16, 32, 8), "8b": (4096, 14336, 32, 32, 8), "toy": (64, 128, 2, 4, 2)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Prompts = list[list[int]]


def save_model(folder: str, shape: str) -> int:
    """Returns the size of the vocabulary. There is no end-of-text token, so every engine writes as many tokens."""
    words = 512 if shape == "toy" else 128256
    config = transformers.LlamaConfig(
        **dict(zip(KEYS, SHAPES[shape], strict=True)),
        vocab_size=words,
        max_position_embeddings=4096,
        tie_word_embeddings=shape == "1b",
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({f"w{word}": word for word in range(words)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return words


def speed(generate: Callable[[Prompts], int], prompts: Prompts) -> float:
    generate([prompt[::-1] for prompt in prompts[:8]])  # other text, or a prefix cache would gain from it
    started = time.perf_counter()
    return generate(prompts) / (time.perf_counter() - started)


def load(folder: str, new_tokens: int) -> Engine:
    sampling = {"max_new_tokens": new_tokens, "stop_loops": False}
    return Engine(folder, sampling=sampling, speculation={"strategies": ["none"]})


def time_redraft(folder: str, prompts: Prompts, new_tokens: int) -> float:
    engine = load(folder, new_tokens)

    def generate(rows: Prompts) -> int:
        texts = [" ".join(f"w{word}" for word in row) for row in rows]
        return sum(done.output_tokens for done in engine.generate(texts))

    return speed(generate, prompts)


def time_transformers(folder: str, prompts: Prompts, new_tokens: int) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)

    def generate(rows: Prompts) -> int:
        tokens = 0
        for at in range(0, len(rows), 128):
            batch = torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row) for row in rows[at : at + 128]], batch_first=True, padding_side="left"
            ).to(DEVICE)
            output = model.generate(batch, attention_mask=batch != 0, max_new_tokens=new_tokens, do_sample=False)
            tokens += output[:, batch.shape[1] :].cpu().numel()
        return tokens

    return speed(generate, sorted(prompts, key=len))


def time_vllm(folder: str, prompts: Prompts, new_tokens: int) -> float:
    vllm = importlib.import_module("vllm")
    model = vllm.LLM(folder, max_model_len=4096)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)

    def generate(rows: Prompts) -> int:
        results = model.generate([{"prompt_token_ids": row} for row in rows], sampling, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    return speed(generate, prompts)


def step_times(folder: str, cached: int) -> list[list[str]]:
    """Milliseconds for a step in which each row verifies 1, 2, 4 or 8 tokens."""
    backend = backend_of(load(folder, 1))
    table = []
    for rows in sorted({1, 8, 64, backend.info.batch_size}):
        pages = np.arange(rows * pages_for(cached + 8)).reshape(rows, -1) % backend.runner.pages
        cells = [str(rows)]
        for tokens in 1, 2, 4, 8:
            step = chain_step([[1] * tokens] * rows, [cached] * rows, pages)
            times = []
            for _ in range(7):
                started = time.perf_counter()
                greedy(backend.runner.forward(step))
                times.append(time.perf_counter() - started)
            cells.append(f"{1e3 * median(times):.2f}")
        table.append(cells)
    return table


def measure(arguments: argparse.Namespace, shape: str, folder: str) -> None:
    words = in_own_process(save_model, folder, shape)
    random = np.random.default_rng(0)
    lengths = random.integers(arguments.tokens // 2, arguments.tokens * 2, arguments.rows)
    prompts = [random.integers(1, words, length).tolist() for length in lengths]
    engines = {"Redraft": time_redraft, "transformers": time_transformers}
    if importlib.util.find_spec("vllm"):
        engines["vLLM"] = time_vllm
    print(f"\nLlama {shape}, random bfloat16 weights, {arguments.rows} rows, no speculation\n")
    show_header("engine", "output tokens a second")
    for name, timed in engines.items():
        show(name, f"{in_own_process(timed, folder, prompts, arguments.tokens):,.0f}")
    print(f"\nMilliseconds a step, with {2 * arguments.tokens} tokens cached in each row\n")
    show_header("rows", "1 token a row", "2", "4", "8")
    for cells in in_own_process(step_times, folder, 2 * arguments.tokens):
        show(*cells)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1b", "8b"])
    options.add_argument("--rows", type=int, default=1024)
    options.add_argument("--tokens", type=int, default=128, help="written for each row, and about as many read")
    options.add_argument("--no-tests", action="store_true")
    arguments = options.parse_args()
    if DEVICE == "cpu" and arguments.shapes != ["toy"]:
        sys.exit("torch sees no GPU. To try this script without one, use --shapes toy.")
    tests = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", str(Path(__file__).parents[1] / "tests" / "gpu")]
    status = 0 if arguments.no_tests else subprocess.run(tests).returncode
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory() as folder:
            measure(arguments, shape, folder)
    sys.exit(status)


if __name__ == "__main__":
    main()
