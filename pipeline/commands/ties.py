"""Whether rounding explains a difference: would a slight change of the scores have chosen the stored text's token?"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..backends.native import Rewriter
from ..config.job import Job
from ..drafting.protocol import History
from ..engine.batch import Request
from ..engine.sampling import Sampler
from ..model.step import chain_step
from ..rewrite.rewriter import Ticket, Workset

_ROUNDING = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.15}  # of a logit
_TRIES = 48  # each moves a given pair of scores towards each other with a chance of a quarter
_LOOK_BACK = 3  # two tokens may part while one's text still begins the other's


def parts_at_a_tie(
    rewriter: Rewriter, job: Job, work: Workset, row: int, text: str | None, reasoning: str | None
) -> bool:
    """For each piece of the row that differs. This writes over the KV cache."""

    def is_stored(tokens: Sequence[int]) -> bool:
        reply = rewriter.decoder.decode(tokens)
        own, thought = ((part or "").rstrip("\ufffd") for part in (reply.text, reply.reasoning))
        has_text = own.strip() in (text or "") if job.chunking.max_tokens else (text or "").startswith(own)
        return has_text and (reasoning is None or thought in reasoning)

    requests = [ticket.request for ticket in work.tickets[row] if isinstance(ticket, Ticket)]
    pieces = [(request, work.finished[request.id].tokens.tolist()) for request in requests]
    ties = [_is_tie(rewriter, job, request, tokens, is_stored) for request, tokens in pieces if not is_stored(tokens)]
    # Where all that was written is stored, the stored text goes on.
    return all(ties) if ties else any(_is_tie(rewriter, job, *piece, is_stored) for piece in pieces)


def _is_tie(
    rewriter: Rewriter, job: Job, request: Request, tokens: list[int], is_stored: Callable[[Sequence[int]], bool]
) -> bool:
    parting = next((at for at in range(len(tokens)) if not is_stored(tokens[: at + 1])), len(tokens) - 1)
    for at in range(parting, max(-1, parting - _LOOK_BACK), -1):
        rivals = _slightly_other_draws(rewriter, job, request, tokens[:at]) - {tokens[at]}
        if any(rival >= 0 and is_stored([*tokens[:at], rival]) for rival in rivals):
            return True
    return False


def _slightly_other_draws(rewriter: Rewriter, job: Job, request: Request, output: list[int]) -> set[int]:
    known, runner, shape = [*request.prompt.tolist(), *output], rewriter.runner, rewriter.model.shape
    for start in range(0, len(known), rewriter.capacity.pass_tokens):
        step = chain_step(
            [known[start : start + rewriter.capacity.pass_tokens]], [start], np.arange(runner.pages)[None]
        )
        logits = runner.forward(step._replace(sampled=step.sampled[-1:])).float()
    rounding = _ROUNDING[torch.bfloat16 if job.model.quantize else shape.dtype]
    signs = torch.randint(2, (_TRIES, logits.shape[1]), generator=torch.Generator().manual_seed(0)) * 2 - 1
    history = History(np.array([known], np.int32), *np.array([[len(known)], [len(request.prompt)], [0]], np.int32))
    sampler, keys = (
        Sampler(job.sampling, 1, rewriter.model.vocabulary, shape.device),
        np.array([request.key], np.uint64),
    )
    slots, paths = np.zeros(_TRIES, np.int32), np.zeros((_TRIES, 0), np.int64)
    return set(
        sampler.sample_like_target(history, keys, logits + rounding * signs.to(shape.device), slots, paths).tolist()
    )
