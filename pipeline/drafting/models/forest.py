"""The draft trees of a batch while they grow, one depth at a time. Integers only."""

from typing import NamedTuple

import numpy as np


class Nodes(NamedTuple):
    rows: np.ndarray
    tokens: np.ndarray
    kinds: np.ndarray
    chances: np.ndarray
    sources: np.ndarray  # the sample that proposed it, counted over all passes


class Layout(NamedTuple):
    """A pass that reaches the tips: for each row that has any, their ancestors past its trunk, depth first."""

    rows: np.ndarray
    trunks: np.ndarray  # [rows] leading nodes that are cached, and shared by all the row's tips
    counts: np.ndarray  # [rows]
    nodes: np.ndarray
    depths: np.ndarray  # [nodes]
    tips: np.ndarray  # into nodes


class Forest:
    """Nodes are numbered as they are added. The tips are those that may get children; at first, the rows' roots.

    A cache holds one branch of a row, so the others are computed again from where they part.
    """

    def __init__(self, rows: int, most_nodes: int) -> None:
        self.nodes = Nodes(*np.zeros((len(Nodes._fields), 0), np.int64))
        self.tip_rows, self.tip_chances = np.arange(rows), np.ones(rows)
        self.tip_paths = np.zeros((rows, 0), np.int64)  # the nodes from the root to each tip
        self.room = np.full(rows, most_nodes)
        self.cached = np.full((rows, most_nodes), -1)  # the branch whose keys and values lie in their places
        self._paths: list[np.ndarray] = []
        self._samples = 0

    @property
    def depth(self) -> int:
        return self.tip_paths.shape[1]

    def sprout(self, tokens: np.ndarray, kinds: np.ndarray, rates: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Add the `wanted` of the candidates [tips, ranks] as the new tips, and return their flat indices.

        Where a row's room runs out, each tip's first candidate comes before any fork.
        """
        tips, ranks = np.nonzero(wanted)
        rows = self.tip_rows[tips]
        order = np.lexsort((ranks, rows))
        has_room = np.sort(order[np.arange(len(rows)) - np.searchsorted(rows, rows) < self.room[rows]])
        tips, ranks, rows = tips[has_room], ranks[has_room], rows[has_room]
        chances = self.tip_chances[tips] * rates[tips, ranks]
        numbers = len(self.nodes.rows) + np.arange(len(tips))
        new = Nodes(rows, tokens[tips, ranks], kinds[tips, ranks], chances, self._samples + tips)
        self.nodes = Nodes(*map(np.concatenate, zip(self.nodes, new, strict=True)))
        self.room -= np.bincount(rows, minlength=len(self.room))
        self._samples += len(tokens)
        self.tip_rows, self.tip_chances, self.tip_paths = (
            rows,
            chances,
            np.column_stack([self.tip_paths[tips], numbers]),
        )
        self._paths.append(self.tip_paths)
        return tips * wanted.shape[1] + ranks

    def keep_tips(self, kept: np.ndarray) -> None:
        self.tip_rows, self.tip_chances = self.tip_rows[kept], self.tip_chances[kept]
        self.tip_paths = self.tip_paths[kept]

    def lay_out(self) -> Layout:
        paths, depth = self.tip_paths, self.depth
        rows, firsts = np.unique(self.tip_rows, return_index=True)
        # A node's number stands for its whole path, so the nodes that agree with the cache are the leading ones.
        trunks = np.minimum.reduceat((paths == self.cached[self.tip_rows, :depth]).sum(1), firsts)
        is_new = paths != np.roll(paths, 1, 0)
        is_new[firsts] = np.arange(depth) >= trunks[:, None]
        self.cached[rows, :depth] = paths[firsts]
        sizes = is_new.sum(1)
        counts = np.add.reduceat(sizes, firsts)
        return Layout(rows, trunks, counts, paths[is_new], np.nonzero(is_new)[1] + 1, np.cumsum(sizes) - 1)

    def depth_first(self) -> tuple[np.ndarray, np.ndarray]:
        """The nodes row by row, each row's likeliest branch first; and their depths."""
        paths, first = np.full((len(self.nodes.rows), len(self._paths)), -1), 0
        for level in self._paths:
            paths[first : first + len(level), : level.shape[1]] = level
            first += len(level)
        order = np.lexsort(paths.T[::-1])
        return order, (paths[order] >= 0).sum(1)
