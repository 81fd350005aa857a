"""Runs the decode loop with a drafter that knows the answers, so that long drafts and side branches get accepted."""

import random

import numpy as np

from pipeline import Engine
from pipeline.config.speculation import Speculation
from pipeline.drafting.protocol import NO_LEVEL
from pipeline.drafting.stack import Chain, ChainEntry


class Oracle:
    """Drafts the known continuation of each prompt, with mistakes and wrong sibling branches at the given rates."""

    max_nodes = 40

    def __init__(self, answers, *, depth=9, mistakes=0.0, branches=0.0, seed=0):
        self.answers = answers
        self.depth = depth
        self.mistakes = mistakes
        self.branches = branches
        self.random = random.Random(seed)

    def begin(self, history, slots):
        pass

    def observe(self, history, slots, added, target):
        pass

    def draft(self, history, slots, depths, prices, drafts):
        for row in np.flatnonzero(depths):
            slot = slots[row]
            prompt = tuple(history.tokens[slot, : history.prompt_lengths[slot]].tolist())
            rest = self.answers[prompt][history.lengths[slot] - len(prompt) :]
            nodes = self._tree(rest[: min(self.depth, depths[row])], 1, depths[row])[: self.max_nodes]
            drafts.counts[row] = len(nodes)
            for at, (token, depth) in enumerate(nodes):
                drafts.tokens[row, at] = token
                drafts.depths[row, at] = depth
                drafts.accept_probs[row, at] = 0.9**depth
                drafts.levels[row, at] = NO_LEVEL

    def _tree(self, rest, depth, deepest):
        if not rest:
            return []
        token = rest[0] if self.random.random() >= self.mistakes else 4 + rest[0] % 7
        branches = [[(token, depth), *self._tree(rest[1:], depth + 1, deepest)]]
        if self.random.random() < self.branches:
            # The decoy goes on with the right tokens, which only a wrong mask would accept.
            branches.append([(300 if token != 300 else 301, depth), *((later, depth + 1) for later in rest[1:2])])
            self.random.shuffle(branches)
        return [node for branch in branches for node in branch]


def load(folder, *, workers=None, model=None, editing=None, device="cpu", **sampling):
    sampling = {"stop_loops": False, **sampling}
    engine = Engine(
        {"name": folder, **(model or {})}, sampling=sampling, editing=editing, workers=workers, device=device
    )
    return engine._rewriter


def prompts_of(rewriter, texts):
    work = rewriter.prepare([{"text": text} for text in texts], [("", 0)] * len(texts))
    return [tuple(request.prompt.tolist()) for request in work.requests]


def decode(rewriter, texts, drafter=None, *, rows=8, pass_tokens=None, seed=0, limit=None, **speculation):
    speculation = Speculation(**{"strategies": "none", "budget": "off", **speculation})
    if limit:
        rewriter.codec.splitter._max_new_tokens = limit
    backend = rewriter.backend
    backend.loop = backend.new_loop(
        speculation, rows, Chain([ChainEntry("oracle", drafter)], rows) if drafter else None
    )
    if pass_tokens:
        backend.loop._pass_tokens = pass_tokens
    sources = [("", seed * len(texts) + at) for at in range(len(texts))]  # other places give other draws
    return rewriter.rewrite([{"text": text} for text in texts], sources)


def oracle_for(rewriter, texts, completions, **options):
    return Oracle(
        dict(zip(prompts_of(rewriter, texts), (list(done.tokens) for done in completions), strict=True)), **options
    )


def results(completions):
    return [(done.tokens, done.text, done.status) for done in completions]
