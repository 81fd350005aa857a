import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.model.panels import PanelLinear
from pipeline.model.simd import exp


@given(st.integers(1, 220), st.integers(1, 20), st.integers(1, 70), st.booleans(), st.booleans())
def test_a_product_is_right_and_the_same_in_any_batch(tokens, quarter_inputs, outputs, from_bfloat16, biased):
    torch.manual_seed(tokens)
    weight, inputs = torch.randn(outputs, 4 * quarter_inputs), torch.randn(1, tokens, 4 * quarter_inputs)
    weight, bias = weight.bfloat16().float() if from_bfloat16 else weight, torch.randn(outputs) if biased else None
    layer = PanelLinear(weight, bias)
    torch.testing.assert_close(layer(inputs), torch.nn.functional.linear(inputs, weight, bias), atol=1e-4, rtol=1e-5)
    assert torch.equal(layer(inputs)[:, -1], layer(inputs[:, -1]))


def test_exp_is_exact_to_float32():
    points = np.linspace(-79, 79, 5001, dtype=np.float32)
    np.testing.assert_allclose([exp(point) for point in points], np.exp(points.astype(float)), rtol=3e-7)
    assert exp(np.float32(-1e30)) == 0
