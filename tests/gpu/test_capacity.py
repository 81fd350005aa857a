"""How a GPU's memory is divided, with faked readings."""

from dataclasses import replace

import pytest
import torch

from pipeline import JobError
from pipeline.config.sections import Workers
from pipeline.engine.capacity import choose_capacity
from pipeline.model.kv_cache import KVShape
from pipeline.model.step import PAGE

QWEN3 = KVShape(36, 32, 8, 128, torch.bfloat16, torch.device("cuda"))  # of 4B and 8B
VOCABULARY = 151936


@pytest.mark.parametrize(("share", "free_gb", "most_gb"), [(1, 64, 64), (1, 20, 20), (0.25, 64, 4), (0.5, 10, 10)])
def test_the_kv_pool_keeps_to_free_memory_and_to_the_workers_share(card, share, free_gb, most_gb):
    card(80, weights=16, free=free_gb)
    shape = replace(QWEN3, layers=32)
    pool_gb = choose_capacity(Workers(), shape, 32000, 8192, share).pages * shape.page_bytes / 2**30
    assert most_gb / 3 < pool_gb < most_gb
    with pytest.raises(JobError, match=r"Raise workers\.gpus"):
        choose_capacity(Workers(), shape, 32000, 8192, 0.125)


def test_logits_take_little_of_a_small_card_and_all_they_can_use_of_a_large_one(card):
    card(22, weights=15.3)  # 8B on an L4
    small = choose_capacity(Workers(), QWEN3, VOCABULARY, 40960, 1)
    rows_in_pool = small.pages * PAGE // 900
    assert 34 <= rows_in_pool <= small.rows <= small.samples // 2
    assert small.pages * QWEN3.page_bytes + small.samples * VOCABULARY * 8 < (22 - 15.3 - 1.5) * 2**30
    assert choose_capacity(Workers(batch_size=1000), QWEN3, VOCABULARY, 40960, 1).samples > 1000

    card(80, weights=15.3)
    large = choose_capacity(Workers(), QWEN3, VOCABULARY, 40960, 1)
    assert (large.rows, large.samples) == (512, 2560)


def test_a_draft_model_that_may_never_be_asked_gets_a_tenth(card):
    card(80, weights=9)
    draft = {"drafting_page_bytes": replace(QWEN3, layers=28).page_bytes}  # of Qwen3-0.6B
    alone, named, optional = (
        choose_capacity(Workers(), QWEN3, VOCABULARY, 40960, 1, **options)
        for options in ({}, draft, draft | {"drafting_is_optional": True})
    )
    assert named.drafting_pages == pytest.approx(named.pages, abs=2)
    assert optional.pages == pytest.approx(0.9 * alone.pages, abs=2) and optional.drafting_pages > 0.1 * alone.pages
