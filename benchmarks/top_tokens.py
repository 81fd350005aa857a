"""Do the target's top tokens help `suffix` where nothing matches? Tokens a step, with a fallback that drafts them."""

from typing import Any

import numpy as np
from pipeline.drafting.guesses import new_guesses, offer, score
from pipeline.ngram.rows import KnownRow

from pipeline.config.speculation import Speculation
from pipeline.drafting.protocol import NO_LEVEL, DraftPrices, Drafts, History, Pass
from pipeline.drafting.replay import LEAST_CHANCE, replay
from pipeline.drafting.stack import Chain, Link

from .workloads import parser, show, show_header, workload

TOP = 3


class Recorder:
    """Drafts nothing, and notes each row's tokens with the target's best at each position."""

    most_nodes = 0

    def __init__(self) -> None:
        self.rows: list[list[np.ndarray]] = []
        self._by_slot: dict[int, list[np.ndarray]] = {}

    def begin(self, history: History, slots: np.ndarray) -> None:
        for slot in slots.tolist():
            self._by_slot[slot] = [history.tokens[slot, : history.lengths[slot]].copy()]
            self.rows.append(self._by_slot[slot])

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        pass

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        assert target
        for slot, best in zip(np.repeat(slots, added).tolist(), target.top_tokens(TOP), strict=True):
            self._by_slot[slot].append(best)


class Recycler:
    """Offers, as siblings, the target's latest top tokens after the row's last one."""

    most_nodes = TOP

    def __init__(self, tops: list[np.ndarray]) -> None:
        self._tops, self._latest = iter(tops), dict[int, np.ndarray]()
        self._guesses = new_guesses(1, TOP, (0.2, 0.1, 0.05), NO_LEVEL)
        self._guesses.depths[:], self._guesses.kinds[:] = 1, np.arange(TOP)

    def begin(self, history: History, slots: np.ndarray) -> None:
        self._own = next(self._tops)

    def draft(
        self, history: History, slots: np.ndarray, depths: np.ndarray, terms: DraftPrices, drafts: Drafts
    ) -> None:
        latest = self._latest.get(int(history.tokens[0, history.lengths[0] - 1]))
        self._guesses.counts[0], self._guesses.tokens[0] = (0, 0) if latest is None else (TOP, latest)
        offer(self._guesses, slots, depths, 0, drafts)

    def observe(self, history: History, slots: np.ndarray, added: np.ndarray, target: Pass | None) -> None:
        score(self._guesses, history, slots, added)
        for at in range(history.lengths[0] - added[0], history.lengths[0]):
            self._latest[int(history.tokens[0, at - 1])] = self._own[at - history.prompt_lengths[0]]


def main() -> None:
    options = parser(__doc__, ["plain", "explain"])
    options.add_argument("--rows", type=int)
    arguments = options.parse_args()
    show_header("workload", "least chance", "suffix", "with top tokens", "gain")
    for name in arguments.workloads:
        load, recorder = workload(arguments, name), Recorder()
        rewriter: Any = load.engine()._rewriter
        chain, rows = Chain([Link("recorder", recorder)], rewriter.capacity.rows), load.rows(arguments.rows)
        rewriter.rewrite(rewriter.new_loop(Speculation(budget="off"), chain=chain), rows, [("", 0)] * len(rows))
        tops = [np.array(row[1:]) for row in recorder.rows]
        known = [
            KnownRow(row[0], len(rewriter.prefix), top[:, 0]) for row, top in zip(recorder.rows, tops, strict=True)
        ]
        for least in LEAST_CHANCE, 0.1, 0.05:
            rates = []
            for fallback in [], [Link("top tokens", Recycler(tops))]:
                suffix = rewriter.speculator.new_chain(Speculation(), 1)
                rates.append(replay(Chain([*suffix._links, *fallback], 1, suffix.levels), known, least).tokens_per_step)
            show(name, least, *(f"{rate:.3f}" for rate in rates), f"{rates[1] / rates[0] - 1:.1%}")


if __name__ == "__main__":
    main()
