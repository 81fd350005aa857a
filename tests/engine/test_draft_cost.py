import numpy as np
import pytest
import torch

from pipeline.drafting.models import cost


@pytest.mark.parametrize("rows", [1, 512])
def test_a_draft_models_pass_is_predicted_for_a_batch_of_long_rows(monkeypatch, rows):
    """On a clock like that of a 0.6B model on a large GPU, where a few tokens hide behind reading the weights."""
    now = [0.0]

    def seconds(tokens, keys):
        return max(1e-3, 4e-6 * tokens) + 4e-8 * keys

    def forward(step):
        now[0] += seconds(len(step.tokens), step.row_cached.sum())
        assert step.row_pages.max() < 100 and (step.row_cached + np.diff(step.row_starts)).max() <= 4096
        return torch.zeros(len(step.sampled), 2)

    monkeypatch.setattr(cost.time, "perf_counter", lambda: now[0])
    measured = cost.PassCost.measure(forward, rows, 100, 4096)
    predicted = measured.fixed + rows * (measured.token + 700 * measured.key)
    assert predicted == pytest.approx(seconds(rows, 700 * rows), rel=0.02, abs=4e-4)
