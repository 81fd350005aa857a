"""EAGLE-3's training-time test: the head runs on its own states, as it will when it drafts deeper."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...model.eagle.head import HeadLayer
from .teacher import Lesson

DEPTHS = 4
_DEPTH_WEIGHT = 0.8


class Marks(NamedTuple):
    loss: torch.Tensor
    right: torch.Tensor  # [DEPTHS] how often the head's best token was the target's
    asked: torch.Tensor  # [DEPTHS]


def unroll(head: HeadLayer, lessons: Sequence[Lesson], features: torch.Tensor, *, thins: bool) -> Marks:
    """`features` are the lessons', joined. With `thins`, each depth follows half the drafts of the one before."""
    device = features.device
    tokens, label_ids, label_probs = (
        torch.cat([getattr(lesson, name) for lesson in lessons]) for name in ("tokens", "label_ids", "label_probs")
    )
    sizes = [len(lesson.tokens) for lesson in lessons]
    positions = torch.cat([torch.arange(size, device=device) for size in sizes])
    owners = torch.arange(len(sizes), device=device).repeat_interleave(torch.tensor(sizes, device=device))
    # A draft starts at each entry that has a label; `ahead` counts the labels that are left in its row.
    ahead = torch.tensor(sizes, device=device)[owners] - 2 - positions
    labelled = torch.tensor([len(lesson.label_ids) for lesson in lessons], device=device)[owners]
    roots = ((ahead > 0) & (ahead <= labelled)).nonzero()[:, 0]
    labels = torch.arange(len(roots), device=device)

    entries = head.enter(head.fuse(features), tokens.roll(-1), positions)
    known = [part.split(sizes) for part in head.keys_and_values(entries)]
    entries, drafted = entries.take(roots), list[tuple[torch.Tensor, torch.Tensor]]()
    loss, (right, asked) = features.new_zeros(()), torch.zeros((2, DEPTHS), device=device)
    for depth in range(DEPTHS):
        counts = owners[roots].bincount(minlength=len(sizes)).tolist()
        attended = _attend(head.queries(entries) * head.scale, positions[roots], counts, known, drafted)
        states, logits = head.finish(attended, entries.residual)
        ids, probs = label_ids[labels + depth], label_probs[labels + depth]
        loss = loss - _DEPTH_WEIGHT**depth * (logits.log_softmax(1).gather(1, ids) * probs).sum(1).mean()
        right[depth], asked[depth] = ((logits.argmax(1) == ids[:, 0]) & (probs[:, 0] > 0)).sum(), len(roots)

        goes_on = ahead[roots] > depth + 1
        if thins:
            goes_on &= torch.rand(len(roots), device=device) < 0.5
        if depth + 1 == DEPTHS or not goes_on.any():
            break
        roots, labels = roots[goes_on], labels[goes_on]
        entries = head.enter(states[goes_on], tokens[roots + depth + 2], positions[roots] + depth + 1)
        drafted = [*((keys[goes_on], values[goes_on]) for keys, values in drafted), head.keys_and_values(entries)]
    return Marks(loss, right, asked)


def _attend(
    queries: torch.Tensor, ends: torch.Tensor, counts: list[int], known: list[Sequence[torch.Tensor]],
    drafted: list[tuple[torch.Tensor, torch.Tensor]],
) -> torch.Tensor:  # fmt: skip
    """Each query sees its row's known entries up to its root, at `ends`, and the entries of its own draft."""
    grouped = queries.unflatten(1, (known[0][0].shape[1], -1))  # [queries, kv_heads, group, head_dim]
    own_scores = [(grouped * keys[:, :, None]).sum(-1, keepdim=True) for keys, _ in drafted]
    own = torch.cat([grouped[..., :0], *own_scores], -1).split(counts)
    attended, own_shares = [], []
    for row, last, scores, keys, values in zip(grouped.split(counts), ends.split(counts), own, *known, strict=True):
        is_later = torch.arange(len(keys), device=keys.device) > last[:, None, None, None]
        earlier = torch.einsum("qhgd,khd->qhgk", row, keys).masked_fill(is_later, -torch.inf)
        shares = torch.cat([earlier, scores], -1).softmax(-1)
        attended.append(torch.einsum("qhgk,khd->qhgd", shares[..., : len(keys)], values))
        own_shares.append(shares[..., len(keys) :])
    output, shares = torch.cat(attended), torch.cat(own_shares)
    for depth, (_, values) in enumerate(drafted):
        output = output + shares[..., depth, None] * values[:, :, None]
    return output
