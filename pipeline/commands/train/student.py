"""A head in training, with its optimiser."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from ...model.eagle.config import HeadConfig, LayerConfig
from ...model.eagle.head import HeadLayer
from ...model.layers import Kernels
from .teacher import Lesson, Teacher
from .unrolling import Marks, unroll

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


def _design_for(teacher: Teacher, tokenizer: str) -> HeadConfig:
    """One layer of the target's own size."""
    shape, config = teacher.model.shape, teacher.model.module.config.get_text_config()
    width = config.hidden_size
    layer = LayerConfig(
        hidden_size=width,
        intermediate_size=min(getattr(config, "intermediate_size", None) or 4 * width, 4 * width),
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=config.vocab_size,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    return HeadConfig(layer, len(teacher.target_ids), width, teacher.layers, tokenizer=tokenizer)
