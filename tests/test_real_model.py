"""SmolLM2-135M-Instruct, end to end."""

import pytest
import torch

from pipeline import Engine
from testbed.workloads import built_in

from .conftest import SMOL
from .tiny import chat_tokens, stock


@pytest.mark.parametrize("workload", ["proofread", "rename", "plain"])
def test_each_token_is_the_stock_models_best_with_speculation_on_and_off(workload):
    """One stock pass over a finished row scores all its tokens, in a fraction of the time that `generate` takes.

    benchmarks/equality.py compares more rows with `generate` itself.
    """
    task = built_in(workload)
    rows = task.rows[:12]
    options = {"fields": task.fields, "sampling": {"max_new_tokens": task.max_new_tokens}, "device": "cpu"}
    drafted = Engine(SMOL, task.prompt, **options).generate(rows)
    plain = Engine(SMOL, task.prompt, speculation={"strategies": ["none"]}, **options).generate(rows)

    assert [done.tokens for done in drafted] == [done.tokens for done in plain]
    assert sum(done.accepted_tokens for done in drafted) > 0
    for row, done in zip(rows, drafted, strict=True):
        tokens = torch.tensor([[*chat_tokens(SMOL, task.prompt.format(**row)), *done.tokens[:-1]]])
        logits = stock(SMOL)[0](tokens, logits_to_keep=done.output_tokens).logits[0]
        assert tuple(logits.argmax(-1).tolist()) == done.tokens
        assert done.tokens[-1] == stock(SMOL)[1].eos_token_id or done.output_tokens == task.max_new_tokens
