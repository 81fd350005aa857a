"""The draft trees of a whole batch while they grow, one depth at a time. It needs no model."""

from typing import NamedTuple

import numpy as np


class Nodes(NamedTuple):
    """Each is an array of [nodes]."""

    rows: np.ndarray
    tokens: np.ndarray
    kinds: np.ndarray
    accept_probs: np.ndarray
    parent_samples: np.ndarray  # the sample whose logits proposed it, counted over all passes


class TipPass(NamedTuple):
    """The forward pass that gives the tips their logits: the tips and their uncached ancestors, depth first."""

    rows: np.ndarray  # those that have tips
    cached_depths: np.ndarray  # [rows] leading nodes that are cached, and shared by all the row's tips
    counts: np.ndarray  # [rows] of nodes
    nodes: np.ndarray
    depths: np.ndarray  # [nodes]
    tips: np.ndarray  # into nodes


class Forest:
    """Nodes are numbered as they are added. The tips are those that may get children; at first, the rows' roots.

    The KV cache holds one branch of each row, so the others are computed again from where they fork.
    """

    def __init__(self, rows: int, max_nodes: int) -> None:
        self.nodes = Nodes(*np.zeros((len(Nodes._fields), 0), np.int64))
        self.tip_rows = np.arange(rows)
        self.tip_probs = np.ones(rows)  # their `accept_probs`
        self.tip_paths = np.zeros((rows, 0), np.int64)  # the nodes from the root to each tip
        self.nodes_left = np.full(rows, max_nodes)
        self.cached = np.full((rows, max_nodes), -1)  # the nodes of the branch that the KV cache holds
        self._paths_by_depth: list[np.ndarray] = []
        self._samples = 0

    @property
    def depth(self) -> int:
        return self.tip_paths.shape[1]

    def expand(self, tokens: np.ndarray, kinds: np.ndarray, hit_rates: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Add the `wanted` of the candidates [tips, ranks] as the new tips, and return their flat indices.

        If a row has too few nodes left, each tip's first candidate comes before any fork.
        """
        tips, ranks = np.nonzero(wanted)
        rows = self.tip_rows[tips]
        by_rank = np.lexsort((ranks, rows))
        index_in_row = np.arange(len(rows)) - np.searchsorted(rows, rows)
        fitting = np.sort(by_rank[index_in_row < self.nodes_left[rows]])
        tips = tips[fitting]
        ranks = ranks[fitting]
        rows = rows[fitting]

        accept_probs = self.tip_probs[tips] * hit_rates[tips, ranks]
        numbers = len(self.nodes.rows) + np.arange(len(tips))
        new = Nodes(rows, tokens[tips, ranks], kinds[tips, ranks], accept_probs, self._samples + tips)
        self.nodes = Nodes(*map(np.concatenate, zip(self.nodes, new, strict=True)))
        self.nodes_left -= np.bincount(rows, minlength=len(self.nodes_left))
        self._samples += len(tokens)

        self.tip_rows = rows
        self.tip_probs = accept_probs
        self.tip_paths = np.column_stack([self.tip_paths[tips], numbers])
        self._paths_by_depth.append(self.tip_paths)
        return tips * wanted.shape[1] + ranks

    def keep_tips(self, mask: np.ndarray) -> None:
        self.tip_rows = self.tip_rows[mask]
        self.tip_probs = self.tip_probs[mask]
        self.tip_paths = self.tip_paths[mask]

    def plan_pass(self) -> TipPass:
        """Plan the next pass, after which the KV cache holds the branch of each row's first tip."""
        paths = self.tip_paths
        depth = self.depth
        rows, first_tips = np.unique(self.tip_rows, return_index=True)
        # A node's number stands for its whole path, so the nodes that agree with the cache are the leading ones.
        cached_depths = np.minimum.reduceat((paths == self.cached[self.tip_rows, :depth]).sum(1), first_tips)
        is_new = paths != np.roll(paths, 1, 0)  # the tip before hasn't brought this node into the pass
        is_new[first_tips] = np.arange(depth) >= cached_depths[:, None]
        self.cached[rows, :depth] = paths[first_tips]
        new_by_tip = is_new.sum(1)
        return TipPass(
            rows=rows,
            cached_depths=cached_depths,
            counts=np.add.reduceat(new_by_tip, first_tips),
            nodes=paths[is_new],
            depths=np.nonzero(is_new)[1] + 1,
            tips=np.cumsum(new_by_tip) - 1,
        )

    def depth_first(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes row by row, with each row's likeliest branch first, and their depths."""
        paths = np.full((len(self.nodes.rows), len(self._paths_by_depth)), -1)
        first = 0
        for of_depth in self._paths_by_depth:
            paths[first : first + len(of_depth), : of_depth.shape[1]] = of_depth
            first += len(of_depth)
        order = np.lexsort(paths.T[::-1])
        return order, (paths[order] >= 0).sum(1)
