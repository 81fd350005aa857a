import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache

from benchmarks.limit import arithmetic_of
from benchmarks.peers import Contender, Measurement, median_speed

from .tiny import stock


def mode(*speeds):
    return (Measurement([speed], 1.0, 0) for speed in speeds).__next__


def measured_three_times(**modes):
    contender = Contender(modes)
    for _ in range(3):
        contender.measure()
    return contender


def test_only_a_peers_faster_mode_is_repeated():
    peer = measured_three_times(plain=mode(50), lookup=mode(80, 70, 60))
    assert median_speed(peer.runs) == 70
    assert str(peer) == "50 plain; 70 (60-80) lookup"


def test_a_dropped_mode_counts_if_the_other_proves_slower():
    assert median_speed(measured_three_times(plain=mode(75), lookup=mode(80, 70, 60)).runs) == 75


def test_the_limit_counts_the_arithmetic_that_torch_counts(llama):
    model = stock(llama)[0]
    cache = DynamicCache()
    model(torch.tensor([[5, 6, 7]]), past_key_values=cache)
    with FlopCounterMode(display=False) as counter:
        for token in range(4):
            model(torch.tensor([[token]]), past_key_values=cache)
    counted = arithmetic_of(str(llama)).of_rows(prompts=[4], outputs=[4], prefix=3)
    assert counted <= counter.get_total_flops() < 1.001 * counted  # torch also counts the rotary angles
