"""The head in training: its weights, its optimiser and its loss.

The loss is EAGLE-3's training-time test: the head runs on its own hidden states, as it will when it drafts deeper.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...model.eagle.design import Design, Layer
from ...model.eagle.layer import HeadLayer
from ...model.kernels import Kernels
from .teacher import Teacher, TrainingExample

_LEARNING_RATE_TIMES_WIDTH = 0.8  # Adam's best rate falls about as the width grows
_MAX_LEARNING_RATE = 5e-3
_WARM_UP = 0.03  # of the steps
_DROPOUT = 0.1
_DEPTHS = 4  # the draft tokens that are unrolled
_DEPTH_WEIGHT = 0.8  # of each depth's loss, relative to the depth before

_KeysAndValues = tuple[torch.Tensor, torch.Tensor]


class Metrics(NamedTuple):
    loss: torch.Tensor
    correct: torch.Tensor  # [_DEPTHS] predictions in which the head's best token was the target's
    total: torch.Tensor  # [_DEPTHS] predictions


class Student:
    """The output layer stays the target's own: a domain's outputs are too few to learn one for its rare tokens."""

    def __init__(self, teacher: Teacher, tokenizer: str, first_examples: Sequence[TrainingExample]) -> None:
        self.design = _design_for(teacher, tokenizer)
        self._embedding = teacher.model.module.get_input_embeddings().weight
        generator = torch.Generator().manual_seed(0)
        self._parameters = {
            name: _initial_weight(shape, generator).to(self._embedding.device).requires_grad_()
            for name, shape in self.design.shapes().items()
            if name != "lm_head"
        }
        self._lm_head = teacher.lm_head()
        # The target's layers and channels differ a hundredfold in size, so each feature is scaled to an RMS of one.
        # That is measured on output tokens, since a row's first token is larger still.
        typical = torch.cat([example.features[-len(example.label_ids) :] for example in first_examples]).float()
        self._scales = typical.square().mean(0).clamp_min(1e-12).rsqrt()
        norms = [weight for weight in self._parameters.values() if weight.ndim == 1]
        matrices = [weight for weight in self._parameters.values() if weight.ndim == 2]
        groups = [{"params": norms, "weight_decay": 0.0}, {"params": matrices, "weight_decay": 0.1}]
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def train_step(self, examples: Sequence[TrainingExample], step: int, steps: int) -> Metrics:
        """The result depends only on the arguments and the state, so a resumed training ends as an unbroken one."""
        with torch.random.fork_rng([self._scales.device] if self._scales.is_cuda else []):
            torch.manual_seed(step)
            metrics = _unroll(self._layer(), examples, F.dropout(self._features(examples), _DROPOUT), subsample=True)
        metrics.loss.backward()
        torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1.0)
        schedule = min((step + 1) / (_WARM_UP * steps), 1 - step / steps)  # a linear warm-up, then a linear decay
        peak_rate = min(_MAX_LEARNING_RATE, _LEARNING_RATE_TIMES_WIDTH / self.design.target_width)
        for group in self._optimiser.param_groups:
            group["lr"] = schedule * peak_rate
        self._optimiser.step()
        self._optimiser.zero_grad()
        return metrics._replace(loss=metrics.loss.detach())

    @torch.no_grad()
    def evaluate(self, examples: Sequence[TrainingExample]) -> Metrics:
        return _unroll(self._layer(), examples, self._features(examples), subsample=False)

    def weights(self) -> dict[str, torch.Tensor]:
        """The finished head's weights, with the features' scales folded into its first layer."""
        return {**self._parameters, "fc": self._parameters["fc"] * self._scales, "lm_head": self._lm_head}

    def state(self) -> dict[str, torch.Tensor]:
        """What a checkpoint stores. The optimiser's state for a weight is under `NAME/KEY`."""
        tensors = {"scales": self._scales}
        for name, weight in self._parameters.items():
            tensors[name] = weight
            for key, moment in self._optimiser.state[weight].items():
                tensors[f"{name}/{key}"] = moment
        return {name: tensor.detach().cpu() for name, tensor in tensors.items()}

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        self._scales.copy_(state["scales"])
        for name, weight in self._parameters.items():
            weight.data.copy_(state[name])
            prefix = f"{name}/"
            self._optimiser.state[weight] = {
                key.removeprefix(prefix): moment.to(weight.device, copy=True)
                for key, moment in state.items()
                if key.startswith(prefix)
            }

    def _layer(self) -> HeadLayer:
        return HeadLayer(self.design, {**self._parameters, "lm_head": self._lm_head}, self._embedding, Kernels())

    def _features(self, examples: Sequence[TrainingExample]) -> torch.Tensor:
        return torch.cat([example.features for example in examples]) * self._scales


def _initial_weight(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    if len(shape) == 1:  # a norm's
        return torch.ones(shape)
    return torch.randn(shape, generator=generator) * 0.5 / shape[1] ** 0.5


def _design_for(teacher: Teacher, tokenizer: str) -> Design:
    """One layer of the target's own size."""
    shape = teacher.model.shape
    config = teacher.model.module.config.get_text_config()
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


def _unroll(
    head: HeadLayer, examples: Sequence[TrainingExample], features: torch.Tensor, *, subsample: bool
) -> Metrics:
    """Start a draft at every labelled position, its root, and score each depth against the target's labels.

    `features` are the examples', concatenated. With `subsample`, each depth goes on with a random half of the drafts.
    """
    device = features.device
    tokens = torch.cat([example.tokens for example in examples])
    label_ids = torch.cat([example.label_ids for example in examples])
    label_probs = torch.cat([example.label_probs for example in examples])
    sizes = [len(example.tokens) for example in examples]

    # For each token: its position, its row, the labels from there to the row's end, and all of the row's labels.
    positions = torch.cat([torch.arange(size, device=device) for size in sizes])
    rows = torch.arange(len(sizes), device=device).repeat_interleave(torch.tensor(sizes, device=device))
    labels_left = torch.tensor(sizes, device=device)[rows] - 2 - positions
    labels_in_row = torch.tensor([len(example.label_ids) for example in examples], device=device)[rows]
    # For each draft: the index of its root among the tokens, and that of its first label.
    roots = ((labels_left > 0) & (labels_left <= labels_in_row)).nonzero()[:, 0]
    labels = torch.arange(len(roots), device=device)

    entries = head.enter(head.fuse(features), tokens.roll(-1), positions)
    context = [part.split(sizes) for part in head.keys_and_values(entries)]
    entries = entries.take(roots)
    drafted: list[_KeysAndValues] = []
    loss = features.new_zeros(())
    correct = torch.zeros(_DEPTHS, device=device)
    total = torch.zeros(_DEPTHS, device=device)
    for depth in range(_DEPTHS):
        counts = rows[roots].bincount(minlength=len(sizes)).tolist()
        attended = _attend(head.queries(entries) * head.scale, positions[roots], counts, context, drafted)
        states, logits = head.finish(attended, entries.residual)
        target_ids = label_ids[labels + depth]
        target_probs = label_probs[labels + depth]
        cross_entropy = -(logits.log_softmax(1).gather(1, target_ids) * target_probs).sum(1).mean()
        loss = loss + _DEPTH_WEIGHT**depth * cross_entropy
        correct[depth] = ((logits.argmax(1) == target_ids[:, 0]) & (target_probs[:, 0] > 0)).sum()
        total[depth] = len(roots)

        goes_on = labels_left[roots] > depth + 1
        if subsample:
            goes_on &= torch.rand(len(roots), device=device) < 0.5
        if depth + 1 == _DEPTHS or not goes_on.any():
            break
        roots = roots[goes_on]
        labels = labels[goes_on]
        entries = head.enter(states[goes_on], tokens[roots + depth + 2], positions[roots] + depth + 1)
        drafted = [(keys[goes_on], values[goes_on]) for keys, values in drafted]
        drafted.append(head.keys_and_values(entries))
    return Metrics(loss, correct, total)


def _attend(
    queries: torch.Tensor,  # [drafts, heads, head_dim]
    root_positions: torch.Tensor,  # [drafts]
    counts: list[int],  # the drafts of each row
    context: list[Sequence[torch.Tensor]],  # the keys of each row, and the values of each row
    drafted: list[_KeysAndValues],  # for each depth so far, [drafts, kv_heads, head_dim]
) -> torch.Tensor:
    """Each query attends to its row's context up to its root, and to the earlier tokens of its own draft."""
    kv_heads = context[0][0].shape[1]
    grouped = queries.unflatten(1, (kv_heads, -1))  # [drafts, kv_heads, group, head_dim]
    by_depth = [(grouped * keys[:, :, None]).sum(-1, keepdim=True) for keys, _ in drafted]
    draft_scores = torch.cat([grouped[..., :0], *by_depth], -1)  # [drafts, kv_heads, group, depth]
    by_row = zip(grouped.split(counts), root_positions.split(counts), draft_scores.split(counts), *context, strict=True)
    from_context = []
    weights_by_row = []
    for row_queries, row_roots, row_draft_scores, keys, values in by_row:
        is_later = torch.arange(len(keys), device=keys.device) > row_roots[:, None, None, None]
        context_scores = torch.einsum("qhgd,khd->qhgk", row_queries, keys).masked_fill(is_later, -torch.inf)
        weights = torch.cat([context_scores, row_draft_scores], -1).softmax(-1)
        from_context.append(torch.einsum("qhgk,khd->qhgd", weights[..., : len(keys)], values))
        weights_by_row.append(weights[..., len(keys) :])
    output = torch.cat(from_context)
    draft_weights = torch.cat(weights_by_row)
    for depth, (_, values) in enumerate(drafted):
        output = output + draft_weights[..., depth, None] * values[:, :, None]
    return output
