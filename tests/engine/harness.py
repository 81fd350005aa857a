"""Runs the decode loop with a drafter that knows the answers, so that long drafts and side branches get accepted."""

import random

import numpy as np
from hypothesis import strategies as st

from pipeline import Engine
from pipeline.config.speculation import Speculation
from pipeline.drafting.chain import Chain, ChainEntry
from pipeline.drafting.page_pool import FREE, IDLE
from pipeline.drafting.protocol import NO_LEVEL
from pipeline.model.step import PAGE
from pipeline.requests import Request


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


def run_prompts(backend, prompts, max_new_tokens):
    """The generations for prompts of tokens, in their order."""
    backend.add([Request(at, np.array(prompt, np.int32), max_new_tokens, at) for at, prompt in enumerate(prompts)])
    generations = []
    while backend.loop.busy:
        generations += backend.step()
    return sorted(generations, key=lambda done: done.id)


@st.composite
def related_prompts(draw):
    """Each starts like an earlier one, up to a page's border, to somewhere within a page, or to its end."""
    prompts = [[]]
    for _ in range(draw(st.integers(2, 8))):
        earlier = draw(st.sampled_from(prompts[::-1]))
        start = earlier[: draw(st.sampled_from([80, PAGE, 2 * PAGE, 3 * PAGE]) | st.integers(0, 80))]
        count = draw(st.sampled_from([40, 0, -len(start) % PAGE]) | st.integers(0, 40))
        prompts.append(start + random.Random(draw(st.integers(0, 3))).choices(range(5, 300), k=count) or [5])
    return prompts[1:]


def check_pages(block_table):
    """Each page is free, idle, or held by as many rows as its count says. The index finds no free page."""
    pool = block_table.pool
    size = len(pool.references)
    held = [page for pages, count in zip(block_table.pages, block_table.held, strict=True) for page in pages[:count]]
    assert np.bincount(held, minlength=size).tolist() == pool.references.tolist()
    idle = [pool.newer[size]]
    while idle[-1] != size and len(idle) <= size:
        idle.append(pool.newer[idle[-1]])
    idle, free = idle[:-1], pool.free[: pool.counts[FREE]]
    assert len(idle) == pool.counts[IDLE] and sorted([*set(held), *idle, *free]) == list(range(size))
    is_found = (block_table.prefixes.buckets >= 0).reshape(size, PAGE).any(1)
    assert is_found[idle].all() and not is_found[free].any() and (is_found == pool.is_indexed).all()
