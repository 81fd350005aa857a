"""A draft model, one row at a time: against plain decoding, and against transformers' assisted generation."""

import time
from statistics import median
from typing import Any

import torch
import transformers

from pipeline import Engine

from .processes import alone
from .workloads import Workload, parser, show, show_header, workload


def ours(load: Workload, draft: str, rows: int, repeats: int) -> dict[str, tuple[float, list[list[int]]]]:
    speculations = {"plain": {"strategies": "none"}, "draft": {"strategies": "draft"}, "auto": {}}
    engine: Engine = load.engine(speculation={"draft_model": draft}, workers={"batch_size": 1})
    rewriter, results = engine._rewriter, {}
    for label, own in speculations.items():
        speeds = []
        for _ in range(repeats):
            settings = load.job("unused", {"speculation": {"draft_model": draft, **own}}).speculation
            loop, started = rewriter.new_loop(settings), time.perf_counter()
            tokens = [list(done.tokens) for done in rewriter.rewrite(loop, load.rows(rows), [("", 0)] * rows)]
            speeds.append(sum(map(len, tokens)) / (time.perf_counter() - started))
        results[f"Redraft, {label}"] = median(speeds), tokens
    return results


def assisted(load: Workload, draft: str, rows: int, repeats: int) -> tuple[float, list[list[int]]]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(load.model)
    model, assistant = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (load.model, draft)
    )
    chats = [[{"role": "user", "content": load.prompt.format(**row)}] for row in load.rows(rows)]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats]
    options, speeds = {"assistant_model": assistant, "do_sample": False}, []
    model.generate(prompts[0]["input_ids"][:, :4], max_new_tokens=2, **options)
    for _ in range(repeats):
        started = time.perf_counter()
        outputs = [model.generate(**prompt, max_new_tokens=load.max_new_tokens, **options) for prompt in prompts]
        tokens = [out[0, own["input_ids"].shape[1] :].tolist() for out, own in zip(outputs, prompts, strict=True)]
        speeds.append(sum(map(len, tokens)) / (time.perf_counter() - started))
    return median(speeds), tokens


def main() -> None:
    options = parser(__doc__, ["explain"])
    options.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--rows", type=int, default=3)
    options.set_defaults(model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    arguments = options.parse_args()
    show_header("workload", "engine", "tokens a second", "times plain", "same text")
    for name in arguments.workloads:
        task = workload(arguments, name), arguments.draft_model, arguments.rows, arguments.repeats
        results = alone(ours, *task) | {"transformers, assisted": alone(assisted, *task)}
        plain_speed, plain_tokens = results["Redraft, plain"]
        for label, (speed, tokens) in results.items():
            same = sum(own == plain for own, plain in zip(tokens, plain_tokens, strict=True))
            show(name, label, f"{speed:.2f}", f"{speed / plain_speed:.2f}", f"{same} of {len(tokens)}")


if __name__ == "__main__":
    main()
