"""EAGLE-3's training-time test: the head runs on its own states, as it will when it drafts deeper."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...model.eagle.design import Design, Layer
from ...model.eagle.layer import HeadLayer
from ...model.kernels import Kernels
from .teacher import Lesson, Teacher

_RATE_TIMES_WIDTH = 0.8  # Adam's best rate falls about as the width grows
_WARM_UP = 0.03  # of the steps
_DROPOUT = 0.1


class Student:
    """The output layer stays the target's own: a domain's outputs are too few to learn one for its rare tokens."""

    def __init__(self, teacher: Teacher, tokenizer: str, first_lessons: Sequence[Lesson]) -> None:
        self.design = _design_for(teacher, tokenizer)
        self._embedding = teacher.model.module.get_input_embeddings().weight
        device, random = self._embedding.device, torch.Generator().manual_seed(0)
        self._learnt = {
            name: (torch.randn(shape, generator=random) * 0.5 / shape[1] ** 0.5 if shape[1:] else torch.ones(shape))
            .to(device)
            .requires_grad_()
            for name, shape in self.design.shapes().items()
            if name != "lm_head"
        }
        self._output_rows = teacher.output_rows()
        # The target's layers and channels differ a hundredfold in size, and its first token more.
        typical = torch.cat([lesson.features[-len(lesson.label_ids) :] for lesson in first_lessons]).float()
        self._scales = typical.square().mean(0).clamp_min(1e-12).rsqrt()
        groups = [
            {"params": [weight for weight in self._learnt.values() if weight.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((1, 0.0), (2, 0.1))
        ]
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def learn(self, lessons: Sequence[Lesson], step: int, steps: int) -> Marks:
        """The result depends only on the arguments and the state, so a resumed training ends as an unbroken one."""
        with torch.random.fork_rng([self._scales.device] if self._scales.is_cuda else []):
            torch.manual_seed(step)
            marks = unroll(self._layer(), lessons, F.dropout(self._features(lessons), _DROPOUT), thins=True)
        marks.loss.backward()
        torch.nn.utils.clip_grad_norm_(self._learnt.values(), 1.0)
        share = min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
        for group in self._optimiser.param_groups:
            group["lr"] = share * min(5e-3, _RATE_TIMES_WIDTH / self.design.target_width)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return marks._replace(loss=marks.loss.detach())

    @torch.no_grad()
    def examine(self, lessons: Sequence[Lesson]) -> Marks:
        return unroll(self._layer(), lessons, self._features(lessons), thins=False)

    def weights(self) -> dict[str, torch.Tensor]:
        return {**self._learnt, "fc": self._learnt["fc"] * self._scales, "lm_head": self._output_rows}

    def state(self) -> dict[str, torch.Tensor]:
        tensors = {"scales": self._scales}
        for name, weight in self._learnt.items():
            tensors |= {name: weight, **{f"{name}/{key}": own for key, own in self._optimiser.state[weight].items()}}
        return {name: tensor.detach().cpu() for name, tensor in tensors.items()}

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        self._scales.copy_(state["scales"])
        for name, weight in self._learnt.items():
            weight.data.copy_(state[name])
            moments = {key.partition("/")[2]: own for key, own in state.items() if key.startswith(f"{name}/")}
            self._optimiser.state[weight] = {key: own.to(weight.device, copy=True) for key, own in moments.items()}

    def _layer(self) -> HeadLayer:
        return HeadLayer(self.design, {**self._learnt, "lm_head": self._output_rows}, self._embedding, Kernels())

    def _features(self, lessons: Sequence[Lesson]) -> torch.Tensor:
        return torch.cat([lesson.features for lesson in lessons]) * self._scales


def _design_for(teacher: Teacher, tokenizer: str) -> Design:
    """One layer of the target's own size."""
    shape, config = teacher.model.shape, teacher.model.module.config.get_text_config()
    width = config.hidden_size
    layer = Layer(
        hidden_size=width,
        intermediate_size=min(getattr(config, "intermediate_size", None) or 4 * width, 4 * width),
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=config.vocab_size,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    return Design(layer, len(teacher.target_ids), width, teacher.layers, tokenizer=tokenizer)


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
