"""What is measured: the shapes of published models, and the sizes of their rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from pipeline.errors import RedraftError


class Shape(NamedTuple):
    """The fields are named as in config.json."""

    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    max_position_embeddings: int


SHAPES = {
    "qwen3-4b": Shape("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, 40960),
    "smollm2-1.7b": Shape("llama", 2048, 8192, 24, 32, 32, 64, 49152, 8192),
    "toy": Shape("qwen3", 64, 128, 2, 4, 2, 16, 512, 2048),
}


@dataclass(frozen=True)
class Task:
    name: str  # of the shape
    tokens_in: int
    tokens_out: int
    rows: int | None  # in flight; None leaves it to the engine

    @property
    def shape(self) -> Shape:
        return SHAPES[self.name]

    @property
    def mean_context(self) -> int:
        return self.tokens_in + self.tokens_out // 2

    def device(self) -> Any:
        import torch

        from pipeline.model.gpu.device import find_fault

        fault = find_fault(torch.device("cuda"))
        if fault and self.name != "toy":
            raise RedraftError("{}. {}, or try the benchmark on a CPU with --shapes toy.".format(*fault))
        return torch.device("cpu" if fault else "cuda")


class Part(NamedTuple):
    """One measurement, which prints its own results."""

    label: str
    function: str  # such as .engine.throughput; only the child process imports it, and with it torch
    options: Mapping[str, Any] = {}

    def run(self, task: Task, seconds: float) -> None:
        module, _, name = self.function.rpartition(".")
        getattr(import_module(module, __package__), name)(task, self.label, seconds, **self.options)


def show(label: str, result: str) -> None:
    print(f"  {label:<42} {result}", flush=True)
