"""Compiles the decode loop's kernels without a model, by running a short row against a stand-in.

A worker does that while the weights download. As a program, it compiles ahead for the commonest jobs.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from ..compiling import share_out
from ..config.sections import Sampling
from ..config.speculation import Speculation
from ..drafting.chain import Chain
from ..drafting.registry import make_chain
from ..model.step import PAGE, Step
from ..ngram.levels import Levels
from ..requests import Request
from .capacity import Capacity
from .cost import StepCost, StepSize
from .keep_bias import KeepBias
from .loop import DecodeLoop
from .sampling import Sampler
from .stopping import StoppingCriteria

_VOCABULARY = 256


def rehearse(sampling: Sampling, speculations: Sequence[Speculation], *, has_keep_bias: bool) -> None:
    """Strategies take about as long to compile as all the rest, so one of a node's workers takes each half."""
    chains = [make_chain(speculation, 1, Levels(dynamic_mb=1), _VOCABULARY) for speculation in speculations]
    run = partial(_run_row, sampling, has_keep_bias)
    share_out({"-".join(["rehearsal", *chain.names]): partial(run, chain) for chain in [*chains, Chain([], 1)]})


class _Repeater:
    """A target that always writes token 0, so that a lookup has something to draft."""

    def forward(self, step: Step) -> torch.Tensor:
        logits = torch.zeros(len(step.sampled), _VOCABULARY)
        logits[:, 0] = 100
        return logits

    def copy_pages(self, sources: np.ndarray, targets: np.ndarray) -> None:
        pass


def _run_row(sampling: Sampling, has_keep_bias: bool, chain: Chain) -> None:
    no_tokens = np.zeros(_VOCABULARY, bool)
    cost = StepCost()
    cost.add_probe(StepSize(1, 1, 1, 1), seconds=1.0)
    loop = DecodeLoop(
        _Repeater(),
        Capacity(rows=1, pass_tokens=PAGE, pages=2),
        Sampler(sampling, 1, _VOCABULARY, torch.device("cpu")),
        StoppingCriteria(no_tokens, no_tokens, lambda _: False, stop_loops=True),
        chain,
        cost,
        source_start=0,
        max_context=2 * PAGE,
        keep_bias=KeepBias(1.0, 0, 1) if has_keep_bias else None,
    )
    prompt = np.zeros(PAGE, np.int32)
    loop.add([Request(0, prompt, PAGE, source=prompt)])
    while loop.busy:
        loop.step()


if __name__ == "__main__":
    for settings in Sampling(), Sampling(temperature=1.0, top_k=20, top_p=0.8, repetition_penalty=1.1):
        rehearse(settings, [Speculation()], has_keep_bias=True)
