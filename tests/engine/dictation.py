"""Runs a strategy without a model: the test says what the row writes."""

from types import SimpleNamespace

import numpy as np

from pipeline.config.speculation import Speculation
from pipeline.drafting.protocol import DraftPrices
from pipeline.drafting.registry import make_chain
from pipeline.engine.batch import RunningBatch
from pipeline.ngram.levels import Levels
from pipeline.ngram.passages import Passages, frame
from pipeline.ngram.segment import Segment, encode_segment
from pipeline.requests import Request

INSTRUCTION, SOURCE, TURN = [1, 2, 3], list(range(100, 160)), [4, 5]


class Row:
    """One row whose output the test dictates. `earlier` has the sources and outputs of the static level."""

    def __init__(self, source=SOURCE, earlier=(), levels=None, **settings):
        passages = Passages.of([frame(np.array(source), np.array(output)) for source, output in earlier])
        levels = levels or Levels(1, [Segment.decode(encode_segment("tokenizer", passages))])
        self.rows = RunningBatch(1, ["any"])
        self.chain = make_chain(Speculation(**{"n_max": 4, "p_min": 0, **settings}), 1, levels)
        self.start(source)

    def finish(self):
        self.chain.finish(self.rows.history, self.slots)
        return self

    def start(self, source):
        self.rows.retire(self.rows.live, self.rows.live, 0)
        self.slots = self.rows.admit(
            [Request(0, np.array([*INSTRUCTION, *source, *TURN], np.int32), 500)], len(INSTRUCTION), 0
        )
        self.chain.begin(self.rows.history, self.slots)
        return self

    def draft(self):
        drafts, self.strategy_ids = self.chain.draft(
            self.rows.history, self.slots, np.array([100], np.int32), DraftPrices()
        )
        self.drafts = drafts
        self.levels = drafts.levels[0].tolist()
        self.depths = drafts.depths[0, : drafts.counts[0]].tolist()
        self.accept_probs = drafts.accept_probs[0, : drafts.counts[0]].tolist()
        return drafts.tokens[0, : drafts.counts[0]].tolist()

    def write(self, tokens, runners_up=(), verified=False):
        history = self.rows.history
        for token in tokens:
            self.draft()
            self.drafts.counts[:] *= verified
            history.tokens[0, history.lengths[0]] = token
            history.lengths[0] += 1
            target = SimpleNamespace(top_tokens=lambda count, best=token: np.resize([best, *runners_up], (1, count)))
            self.chain.observe(history, self.slots, np.ones(1, np.int32), target)
        return self
