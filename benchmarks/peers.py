"""`redraft run` with its default settings beside llama.cpp and transformers, and beside the machine's limit."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from pipeline.model.linear import OneDnnLinear, PlainLinear, fastest_cpu_linear

from .workloads import SIX, Workload, json_from, parser, show, show_header, spread, workload

PEERS = {
    "llamalib": "llamalib --batch 8",
    "hf": "hf --batch 32",
    "hf-pld": "hf-pld",
    "llama-server": "llamacpp --batch 8",
    "llama-server-ngram": "llamacpp --batch 8 --flags '--spec-type ngram-simple'",
}


@torch.inference_mode()
def peak_flops() -> float:
    """The best that any of torch's products, or ours, reaches on large matrices."""
    weight, inputs, best = torch.randn(3072, 1024), torch.randn(1536, 1024), 0.0
    for make in PlainLinear, OneDnnLinear, fastest_cpu_linear():
        layer = make(weight, None)
        for _ in range(20):
            started = time.perf_counter()
            layer(inputs)
            best = max(best, 2 * weight.numel() * len(inputs) / (time.perf_counter() - started))
    return best


def needed_flops(load: Workload, summary: dict[str, Any]) -> float:
    """Plain decoding's linear layers, with the prefix that all rows share computed once."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(load.model))
    head = model.lm_head.weight.numel()
    body = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear)) - head
    chats = [[{"role": "user", "content": load.prompt.format(**row)}] for row in load.rows(summary["rows"])]
    prompts = transformers.AutoTokenizer.from_pretrained(load.model).apply_chat_template(chats, return_dict=False)
    shared = len(os.path.commonprefix(prompts)) * (len(prompts) - 1)  # noqa: RUF071
    computed = summary["prompt_tokens"] - shared + summary["output_tokens"] - summary["rows"]
    return 2.0 * (body * computed + head * summary["output_tokens"])


def run_peer(arguments: argparse.Namespace, peer: str, load: Workload, gguf: Path) -> float:
    script, (name, *options) = arguments.data / "peers" / "peers.py", shlex.split(PEERS[peer])
    options += ["--model", load.model, "--gguf", str(gguf), "--server", arguments.server]
    options += ["--rows", str(arguments.rows)] if arguments.rows else []
    return json_from([sys.executable, str(script), name, str(load.path), *options])["tokens_per_s"]


def compare(arguments: argparse.Namespace, load: Workload, gguf: Path, peak: float) -> None:
    settings = {"input.limit": arguments.rows}
    settings |= {"workers.count": 1, "workers.batch_size": 1} if arguments.one_at_a_time else {}
    ours: list[float] = []
    theirs: dict[str, list[float]] = {peer: [] for peer in arguments.peers}
    for _ in range(arguments.repeats):
        summary = load.run(settings)
        ours.append(summary["tokens_per_second"])
        for peer, speeds in theirs.items():
            speeds.append(run_peer(arguments, peer, load, gguf))
    limit = summary["output_tokens"] * peak / needed_flops(load, summary)
    beside = [cell for speeds in theirs.values() for cell in (spread(speeds), f"{median(ours) / median(speeds):.2f}")]
    show(load.name, spread(ours), *beside, f"{summary['tokens_per_step']:.1f}", f"{median(ours) / limit:.0%}")


def main() -> None:
    options = parser(__doc__, SIX)
    options.add_argument("--peers", nargs="+", choices=PEERS, default=["llamalib"])
    options.add_argument("--rows", type=int)
    options.add_argument("--one-at-a-time", action="store_true", help="one worker with one row in flight")
    options.add_argument("--server", default="llama-server")
    arguments = options.parse_args()
    loads = [workload(arguments, name) for name in arguments.workloads]
    peak = peak_flops()
    print(f"{arguments.model}, output tokens a second. The peak is {peak / 1e9:.0f} GFLOP/s.\n")
    beside = [title for peer in arguments.peers for title in (peer, "ratio")]
    show_header("workload", "Redraft", *beside, "tokens a step", "share of the limit")
    with tempfile.TemporaryDirectory() as folder:
        gguf = Path(folder, "model.gguf")
        if any(peer.startswith("llama") for peer in arguments.peers):
            script = arguments.data / "peers" / "to_gguf.py"
            subprocess.run([sys.executable, script, arguments.model, gguf, "f16"], check=True, capture_output=True)
        for load in loads:
            compare(arguments, load, gguf, peak)


if __name__ == "__main__":
    main()
