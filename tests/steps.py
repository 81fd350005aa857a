"""Random steps, and a comparison of an attention kernel with the reference."""

import numpy as np
import torch
from hypothesis import strategies as st

from pipeline.model.attention import ReferenceAttention, Scoring
from pipeline.model.kv_cache import KVCache
from pipeline.model.step import chain_step, pages_for

# Each row has cached tokens, known tokens, and a tree given by how far each node climbs back towards the root.
ROWS = st.lists(
    st.tuples(st.integers(0, 150), st.integers(1, 40), st.lists(st.integers(0, 2), max_size=9)), min_size=1, max_size=3
)
SCORINGS = st.builds(Scoring, st.just(0.2), st.sampled_from([0, 0, 1, 7, 70]), st.sampled_from([0.0, 1.5]))


def tree_step(rows):
    """The step, on shuffled pages, and the size of the pool."""
    width = max(pages_for(cached + known + len(climbs)) for cached, known, climbs in rows)
    pages = np.random.default_rng(0).permutation(len(rows) * width).reshape(len(rows), width)
    step = chain_step([[0] * (known + len(climbs)) for _, known, climbs in rows], [row[0] for row in rows], pages)
    for (_, _, climbs), end in zip(rows, step.row_starts[1:], strict=True):
        first = end - len(climbs)
        for at, climb in enumerate(climbs, first):
            step.positions[at] = max(step.positions[first - 1] + 1, step.positions[at - 1] + 1 - climb)
        for at in range(first, end):
            later = (other for other in range(at + 1, end) if step.positions[other] <= step.positions[at])
            step.subtree_ends[at] = next(later, end)
    return step, pages.size


def assert_attends_like_the_reference(attention, shape, rows, scoring):
    step, pages = tree_step(rows)
    torch.manual_seed(0)
    own = KVCache(shape, pages)
    reference = KVCache(shape, pages)
    reference.keys.copy_(own.keys.normal_())
    reference.values.copy_(own.values.normal_())
    heads = torch.randn(len(step.tokens), shape.heads + 2 * shape.kv_heads, shape.head_dim)
    states = heads.to(shape.device, shape.dtype).split([shape.heads, shape.kv_heads, shape.kv_heads], 1)

    actual = attention(own, step).attend(0, *states, scoring)
    expected = ReferenceAttention(reference, step).attend(0, *states, scoring)

    tolerance = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[shape.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(own.keys, reference.keys) and torch.equal(own.values, reference.values)
