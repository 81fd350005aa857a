"""All linear layers of a 135M model's body: torch's own product, oneDNN's packed one, and our panels."""

import time

import torch
from pipeline.model.cpu.panels import PanelLinear
from pipeline.model.linear import OneDnnLinear, PlainLinear

from pipeline.model.cpu.simd import share_threads_with_torch

from .workloads import show, show_header

SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30
TOKENS = 1, 8, 32, 128, 512


def main() -> None:
    share_threads_with_torch()
    show_header("ms for so many tokens", *map(str, TOKENS))
    for name, make in ("`F.linear`", PlainLinear), ("oneDNN", OneDnnLinear), ("panels", PanelLinear):
        layers, best = [make(torch.randn(shape).bfloat16().float(), None) for shape in SHAPES], []
        for tokens in TOKENS:
            inputs, times = {width: torch.randn(tokens, width) for _, width in SHAPES}, []
            for _ in range(5):
                started = time.perf_counter()
                for layer, (_, width) in zip(layers, SHAPES, strict=True):
                    layer.forward(inputs[width])
                times.append(time.perf_counter() - started)
            best.append(f"{1e3 * min(times):.0f}")
        show(name, *best)


if __name__ == "__main__":
    main()
