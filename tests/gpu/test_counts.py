"""What a step asks of a GPU, as `python -m benchmarks.gpu.counts` counts it."""

import pytest

from pipeline.model import draws

pytest.importorskip("triton")

from benchmarks.gpu.counts import SETTINGS, count_layer, count_sampling
from pipeline.model.gpu import draws as gpu_draws


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_sampling_takes_30_calls_and_a_quarter_of_plain_torchs_bytes_at_most(settings):
    plain, kernel = (count_sampling(settings, way.draw_tokens) for way in (draws, gpu_draws))
    assert kernel.calls <= 30 < plain.calls
    assert 0 < kernel.bytes <= plain.bytes / 4
    assert kernel.waits == plain.waits == 1


def test_a_layer_takes_12_kernels_at_most_and_splits_only_a_small_batch():
    assert count_layer(rows=1, cached=8192) == (12, 256)
    assert count_layer(rows=512, cached=700) == (11, 512 * 8)
