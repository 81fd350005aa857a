"""Packs the scheduled rows and their drafts into one flat step."""

from typing import NamedTuple

import numba
import numpy as np

from ..drafting.protocol import Drafts, History
from ..model.step import PAGE, Step
from .scheduler import BlockTable, Schedule


class Plan(NamedTuple):
    """A row that samples has one sample at its last known token, the root, and then one at each draft node."""

    step: Step
    slots: np.ndarray  # [rows]
    sample_starts: np.ndarray  # [rows + 1] into step.sampled
    sample_slots: np.ndarray  # [samples]


def plan_step(history: History, block_table: BlockTable, schedule: Schedule, drafts: Drafts) -> Plan:
    *step, sample_starts, sample_slots = _pack(
        history.tokens, block_table, schedule.slots, schedule.chunks, schedule.samples, drafts
    )
    return Plan(Step(*step), schedule.slots, sample_starts, sample_slots)


@numba.njit(cache=True)
def _pack(
    known: np.ndarray,
    block_table: BlockTable,
    slots: np.ndarray,
    chunks: np.ndarray,
    samples: np.ndarray,
    drafts: Drafts,
) -> tuple[np.ndarray, ...]:
    total, sample_total = chunks.sum() + drafts.counts.sum(), samples.sum() + drafts.counts.sum()
    tokens, positions = np.empty(total, np.int32), np.empty(total, np.int32)
    slot_mapping, subtree_ends = np.empty(total, np.int32), np.empty(total, np.int32)
    sampled, sample_slots = np.empty(sample_total, np.int32), np.empty(sample_total, np.int32)
    row_starts, sample_starts = np.zeros(len(slots) + 1, np.int32), np.zeros(len(slots) + 1, np.int32)
    row_pages = np.zeros((len(slots), block_table.held[slots].max()), np.int32)
    for row, slot in enumerate(slots):
        start, cached, chunk, nodes = row_starts[row], block_table.computed[slot], chunks[row], drafts.counts[row]
        root, end = start + chunk - 1, start + chunk + nodes
        for page in range(block_table.held[slot]):
            row_pages[row, page] = block_table.pages[slot, page]
        for at in range(chunk + nodes):
            slot_mapping[start + at] = block_table.pages[slot, (cached + at) // PAGE] * PAGE + (cached + at) % PAGE
        for at in range(chunk):
            tokens[start + at], positions[start + at], subtree_ends[start + at] = (
                known[slot, cached + at],
                cached + at,
                end,
            )
        for node in range(nodes - 1, -1, -1):
            at = root + 1 + node
            tokens[at], positions[at] = drafts.tokens[row, node], positions[root] + drafts.depths[row, node]
            beyond = at + 1
            while beyond < end and positions[beyond] > positions[at]:
                beyond = subtree_ends[beyond]
            subtree_ends[at] = beyond
        row_starts[row + 1], sample_starts[row + 1] = end, sample_starts[row] + samples[row] + nodes
        for at in range(samples[row] + nodes):
            sampled[sample_starts[row] + at], sample_slots[sample_starts[row] + at] = root + at, slot
    row_cached = block_table.computed[slots]
    return (
        tokens,
        positions,
        slot_mapping,
        subtree_ends,
        row_starts,
        row_cached,
        row_pages,
        sampled,
        sample_starts,
        sample_slots,
    )
