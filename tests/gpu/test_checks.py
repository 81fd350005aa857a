"""The checks at load, against kernels and graphs that are broken on purpose."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline import RedraftError
from pipeline.config.sections import Model
from pipeline.model import assembly
from pipeline.model.attention import Scoring
from pipeline.model.checks import Mismatch, check_attention, check_replay
from pipeline.model.gpu.layout import BLOCK_FIELDS
from pipeline.model.kv_cache import KVShape
from pipeline.model.loading import Checkpoint
from pipeline.model.runner import ModelRunner
from pipeline.model.slow_paths import SlowPaths
from pipeline.model.step import StepLimits

from ..tiny import save_model
from .conftest import DEVICE, broken_copy

pytest.importorskip("triton")

from pipeline.model.gpu import attention, graphs

SHAPE = KVShape(1, 2, 1, 16, torch.float16, DEVICE)  # half precision has the loosest tolerance
PAGE_OF_KEY = "tl.load(row_pages + key // PAGE, exists, 0)"
FAULTS = {
    "the second turn forgets the first": ("weighted_sum * rescale[:, None]", "weighted_sum * 0"),
    "the block table wraps at 256 keys": (PAGE_OF_KEY, "tl.load(row_pages + key % 256 // PAGE, exists, 0)"),
    "a row's pages are taken for adjacent": (PAGE_OF_KEY, "((tl.load(row_pages) + key // PAGE) % 19)"),
    "the window is a key too wide": ("tl.load(positions + token) - window + 1", "tl.load(positions + token) - window"),
    "the window skips a turn too many": ("tl.maximum(0, cached - window + 1)", "tl.maximum(0, cached - window + KEYS)"),
    "a tree's branches see each other": (" & (token < key_ends)", ""),
    "cached keys ignore the window": ("visible = key[None, :] >= oldest", "visible = key[None, :] >= 0 * oldest"),
    "every part takes the new keys": ("tl.where(part == parts - 1, key_count, 0)", "key_count"),
    "the parts count alike": ("tl.exp(logs - tl.max(logs))", "tl.where(part < end, 1.0, 0.0)"),
    "only two parts are merged": ("part < end, -1e30", "part < first + 2, -1e30"),
}


def test_the_attention_kernel_passes_its_check():
    check_attention(attention.prepare, SHAPE, [Scoring(0.25)])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_attention_kernel_is_caught(fault, tmp_path):
    broken = broken_copy(attention, *FAULTS[fault], tmp_path)
    with pytest.raises(Mismatch):
        check_attention(broken.prepare, SHAPE, [Scoring(0.25)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Triton's attention between stock layers, which the interpreter runs faster than fused ones."""
    folder = save_model(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1, num_key_value_heads=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembly, "can_fuse", lambda _: False)
        packed = assembly.assemble(Checkpoint(Model(name=str(folder))), DEVICE)
    packed.attention = attention.prepare
    packed.new_recorder = graphs.cuda_recorder if DEVICE.type == "cuda" else lambda: lambda work: work
    return packed


def record(model):
    runner = ModelRunner(model, 48)
    runner.record_graphs(StepLimits(rows=4, tokens=128, samples=36, context=640), SlowPaths(allowed=False))
    return runner


def test_sound_graphs_pass_their_check(model):
    assert record(model).graph_sizes[:2] == [(8, 8), (16, 16)]


def test_a_graph_that_is_wrong_only_for_split_rows_is_caught(model, monkeypatch):
    def forgets_the_parts(cache, views):
        return attention.TritonAttention(cache, views._replace(part_starts=views.part_starts * 0))

    monkeypatch.setattr(graphs, "TritonAttention", forgets_the_parts)
    with pytest.raises(RedraftError, match=r"CUDA graphs failed their check \(its results differ"):
        record(model)


def skips_decoding_beside_prefill(views):
    is_mixed = (views.wide_blocks[1::BLOCK_FIELDS] - views.wide_blocks[::BLOCK_FIELDS]).max() == 64
    return views._replace(narrow_blocks=views.narrow_blocks * ~is_mixed)


def loses_the_last_tokens_of_a_large_step(views):
    is_kept = torch.arange(len(views.wide_blocks), device=DEVICE) < 7 * BLOCK_FIELDS
    return views._replace(wide_blocks=views.wide_blocks * is_kept)


@pytest.mark.parametrize("fault", [skips_decoding_beside_prefill, loses_the_last_tokens_of_a_large_step])
def test_a_graph_that_is_wrong_only_in_a_large_mixed_step_is_caught(model, fault, monkeypatch):
    monkeypatch.setattr(graphs, "TritonAttention", lambda cache, views: attention.TritonAttention(cache, fault(views)))
    with pytest.raises(RedraftError, match=r"CUDA graphs failed their check \(its results differ"):
        record(model)


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(2, 5000), st.integers(2, 400))
@example(512, 40960, 30000)
def test_the_steps_that_check_graphs_fit_any_worker(rows, context, pages):
    """One that fits no graph would be compared with itself."""
    limits = StepLimits(rows, 4096, rows + 32, context)
    replayed = []

    def direct(step):
        lengths = step.row_cached + np.diff(step.row_starts)
        assert len(lengths) <= rows and lengths.max() <= context and step.row_pages.max() < pages
        assert len(step.tokens) <= limits.tokens and len(step.sampled) <= limits.samples
        assert len(set(step.slot_mapping)) == len(step.tokens)
        return torch.eye(2)[step.tokens[step.sampled]]

    model = SimpleNamespace(vocabulary=2, shape=SHAPE)
    check_replay(lambda step: replayed.append(step) or direct(step), direct, model, limits, pages)

    assert replayed
    if rows == 512:
        largest = replayed[1]
        assert len(largest.tokens) == 4096 and largest.sampled[-1] == 4095 and largest.row_cached.max() >= 300
        assert {1, 6} < set(np.diff(largest.row_starts))
