"""Packs the scheduled rows and their drafts into one flat `Step` for the model.

`model.step.step_of` builds a `Step` from tokens that are flat already. This runs for every pass of the target, so it
gathers them from the history, the drafts and the block table in one compiled loop.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import kernel
from ..drafting.block_table import BlockTable
from ..drafting.protocol import Drafts, History
from ..model.step import PAGE, Step
from .scheduler import Schedule


class Plan(NamedTuple):
    """A row that samples has one sample at its last known token, the root, and then one at each draft node."""

    step: Step
    slots: np.ndarray  # [rows]
    sample_starts: np.ndarray  # [rows + 1] into step.sampled
    sample_slots: np.ndarray  # [samples]


def plan_step(history: History, block_table: BlockTable, schedule: Schedule, drafts: Drafts) -> Plan:
    step_fields, sample_starts, sample_slots = _pack(
        history.tokens, block_table, schedule.slots, schedule.chunks, schedule.samples, drafts
    )
    return Plan(Step(*step_fields), schedule.slots, sample_starts, sample_slots)


@kernel
def _pack(
    known: np.ndarray,
    block_table: BlockTable,
    slots: np.ndarray,
    chunks: np.ndarray,
    samples: np.ndarray,
    drafts: Drafts,
) -> tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]:
    # Plain loops compile in a fraction of the time that numpy's functions take.
    token_count = sample_count = most_pages = 0
    for row, slot in enumerate(slots):
        token_count += chunks[row] + drafts.counts[row]
        sample_count += samples[row] + drafts.counts[row]
        most_pages = max(most_pages, block_table.held[slot])
    tokens = np.empty(token_count, np.int32)
    positions = np.empty(token_count, np.int32)
    slot_mapping = np.empty(token_count, np.int32)
    subtree_ends = np.empty(token_count, np.int32)
    sampled = np.empty(sample_count, np.int32)
    sample_slots = np.empty(sample_count, np.int32)
    row_starts = np.zeros(len(slots) + 1, np.int32)
    sample_starts = np.zeros(len(slots) + 1, np.int32)
    row_cached = np.empty(len(slots), np.int32)
    row_pages = np.zeros((len(slots), most_pages), np.int32)

    for row, slot in enumerate(slots):
        cached = row_cached[row] = block_table.computed[slot]
        chunk = chunks[row]
        nodes = drafts.counts[row]
        start = row_starts[row]
        root = start + chunk - 1
        end = start + chunk + nodes
        row_starts[row + 1] = end

        # Where the keys and values lie in the KV cache.
        for page in range(block_table.held[slot]):
            row_pages[row, page] = block_table.pages[slot, page]
        for at in range(chunk + nodes):
            slot_mapping[start + at] = block_table.pages[slot, (cached + at) // PAGE] * PAGE + (cached + at) % PAGE

        # The known tokens.
        for at in range(chunk):
            tokens[start + at] = known[slot, cached + at]
            positions[start + at] = cached + at
            subtree_ends[start + at] = end

        # The draft tree, backwards, so that a node can skip over its children's subtrees.
        for node in range(nodes - 1, -1, -1):
            at = root + 1 + node
            tokens[at] = drafts.tokens[row, node]
            positions[at] = positions[root] + drafts.depths[row, node]
            beyond = at + 1
            while beyond < end and positions[beyond] > positions[at]:
                beyond = subtree_ends[beyond]
            subtree_ends[at] = beyond

        # The samples.
        sample_starts[row + 1] = sample_starts[row] + samples[row] + nodes
        for at in range(samples[row] + nodes):
            sampled[sample_starts[row] + at] = root + at
            sample_slots[sample_starts[row] + at] = slot

    step_fields = (tokens, positions, slot_mapping, subtree_ends, row_starts, row_cached, row_pages, sampled)
    return step_fields, sample_starts, sample_slots
