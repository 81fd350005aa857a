"""The whole GPU path: kernels, padded steps and sampling."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.config.sections import Sampling
from pipeline.drafting.protocol import History
from pipeline.engine.planning import Plan
from pipeline.engine.sampling import Sampler
from pipeline.model.gpu.layout import BLOCK_FIELDS, MAX_ROW_PARTS, NARROW, WIDE, StepBuffer
from pipeline.model.step import StepLimits, chain_step

from ..engine.harness import decode, load, oracle_for
from ..steps import ROWS, tree_step
from ..tiny import TEXTS, generate
from .conftest import DEVICE, SMALL, needs_gpu

pytest.importorskip("triton")

from pipeline.model.gpu.graphs import GraphRunner, token_buckets


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_padded_steps_give_the_tokens_of_generate(gpu_path, tiny_model, family, caplog):
    folder = tiny_model(family)
    texts = TEXTS[:3]
    rewriter = load(folder, device=DEVICE, workers=SMALL, max_new_tokens=8)
    plain = decode(rewriter, texts, rows=2)
    drafted = decode(rewriter, texts, oracle_for(rewriter, texts, plain, depth=4, branches=0.5), rows=3)
    expected = [generate(folder, text, 8) for text in texts]
    assert [list(done.tokens) for done in plain] == [list(done.tokens) for done in drafted] == expected
    assert rewriter.backend.runner.replays_graphs and "failed" not in caplog.text
    assert sum(done.accepted_tokens for done in drafted) > 8
    layers = "fused, triton" if family == "qwen3" else "stock"
    assert rewriter.backend.info.kernels == {
        "attention": "triton",
        "layers": layers,
        "linear": "torch",
        "graphs": "cuda",
    }


def test_padding_writes_nothing_and_a_step_too_large_runs_without_a_graph(gpu_path, llama):
    rewriter = load(llama, device=DEVICE, workers=SMALL)
    model = rewriter.backend.model
    cache = rewriter.backend.runner._cache
    padded = GraphRunner(model, cache, StepLimits(2, 16, 16, 48), model.new_recorder())
    before = cache.keys.clone()
    for length in 3, 20:
        step = chain_step([range(5, 5 + length)], [0], np.array([[4, 5]]))
        torch.testing.assert_close(padded.forward(step).clone(), model.forward(cache, step), atol=1e-4, rtol=1e-4)
    assert torch.equal(cache.keys[:, :4], before[:, :4]) and torch.equal(cache.keys[:, 6:], before[:, 6:])


@given(ROWS, st.sampled_from([1, 3, 8, 20]), st.integers(0, 9), st.sampled_from([0, 1, 5, 300]))
def test_a_layout_has_room_for_every_query_and_part(rows, group, padding, most_parts):
    step, _ = tree_step([(40 * cached, *new) for cached, *new in rows])
    layout = StepBuffer(len(step.tokens) + padding, len(step.sampled), len(rows), group, most_parts)
    views = layout.split(layout.pack(step))
    queries = []
    for most, blocks in (NARROW, views.narrow_blocks), (WIDE, views.wide_blocks):
        for first, end, *_, part, parts in blocks.reshape(-1, BLOCK_FIELDS):
            assert end - first <= most
            assert parts <= MAX_ROW_PARTS
            queries += [(query, part) for query in range(first, end)]
    token_parts = np.diff(views.part_starts)
    all_queries = range(len(step.tokens) * group)
    assert sorted(queries) == [(at, part) for at in all_queries for part in range(max(1, token_parts[at // group]))]
    assert views.part_starts[-1] * group <= most_parts * WIDE and not token_parts[len(step.tokens) :].any()


def test_buckets_are_few_and_waste_under_a_quarter():
    buckets = np.array(token_buckets(4096))
    assert buckets[-1] == 4096 and len(buckets) < 32 and (buckets[1:] / buckets[:-1])[buckets[:-1] >= 128].max() <= 1.25


class CountingTransfers(TorchDispatchMode):
    """On the meta device, which holds no values, any other look at a tensor from the host raises."""

    transfers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.transfers += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1, "top_p": 0.9}, {"temperature": 1, "top_k": 5, "repetition_penalty": 1.2}],
)
def test_sampling_makes_one_transfer_to_the_host(settings):
    step = chain_step([[1, 2, 3]], [0], np.zeros((1, 1)))
    slots = np.zeros(3, np.int32)
    plan = Plan(step, slots[:1], np.array([0, 3], np.int32), slots)
    history = History(np.ones((1, 9), np.int32), *np.ones((4, 1), np.int32))
    sampler = Sampler(Sampling(**settings), 1, 999, torch.device("meta"))
    with CountingTransfers() as counter:
        drawn = sampler.sample(torch.empty(3, 999, device="meta"), plan, history, np.zeros(1, np.uint64))
    assert (counter.transfers, drawn.shape) == (1, (3,))


@needs_gpu
@pytest.mark.parametrize("model", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "int8"}])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_fast_path_passes_its_check_on_the_gpu(tiny_model, family, model, caplog):
    rewriter = load(tiny_model(family), device=DEVICE, model=model, workers=SMALL, temperature=1, max_new_tokens=8)
    assert all(done.status != "error" for done in decode(rewriter, TEXTS, rows=3, strategies="suffix"))
    assert rewriter.backend.runner.replays_graphs and "failed" not in caplog.text


@needs_gpu
def test_a_mixture_of_experts_runs_with_or_without_graphs(tiny_model):
    folder = tiny_model("mixtral")
    [done] = decode(load(folder, device=DEVICE, workers=SMALL, max_new_tokens=8), TEXTS[:1], rows=1)
    assert list(done.tokens) == generate(folder, TEXTS[0], 8)
