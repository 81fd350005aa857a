"""SmolLM2-135M-Instruct, end to end."""

import json

import pyarrow.parquet as pq
import pytest
import torch

from pipeline import Engine

from .conftest import SHARED, SMOL
from .tiny import chat_tokens, stock


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
@pytest.mark.parametrize("workload", ["proofread", "rename", "plain"])
def test_each_token_is_the_stock_models_best_with_speculation_on_and_off(workload):
    """One stock pass over a finished row scores all its tokens, in a fraction of the time that `generate` takes.

    benchmarks/equality.py compares more rows with `generate` itself.
    """
    task = json.loads((SHARED / "workloads" / "prompts.json").read_text())[workload]
    rows = pq.read_table(SHARED / "workloads" / f"{workload}.parquet").to_pylist()[:12]
    options = {"fields": ["text", *rows[0]], "sampling": {"max_new_tokens": task["max_new_tokens"]}, "device": "cpu"}
    drafted = Engine(SMOL, task["prompt"], **options).generate(rows)
    plain = Engine(SMOL, task["prompt"], speculation={"strategies": ["none"]}, **options).generate(rows)

    assert [done.tokens for done in drafted] == [done.tokens for done in plain]
    assert sum(done.accepted_tokens for done in drafted) > 0
    for row, done in zip(rows, drafted, strict=True):
        tokens = torch.tensor([[*chat_tokens(SMOL, task["prompt"].format(**row)), *done.tokens[:-1]]])
        logits = stock(SMOL)[0](tokens, logits_to_keep=done.output_tokens).logits[0]
        assert tuple(logits.argmax(-1).tolist()) == done.tokens
        assert done.tokens[-1] == stock(SMOL)[1].eos_token_id or done.output_tokens == task["max_new_tokens"]
