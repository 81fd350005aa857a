"""What happens when a fast path fails its check at load.

A GPU is paid for by the hour, and its plain paths can be a hundred times slower. So there a failure ends the job,
unless `workers.allow_slow_paths` is on. On a CPU it is only a warning.
"""

import logging
from dataclasses import dataclass
from typing import Self

import torch

from ..errors import RedraftError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlowPaths:
    allowed: bool

    @classmethod
    def on(cls, device: torch.device, *, allow_on_gpu: bool) -> Self:
        return cls(allow_on_gpu or device.type != "cuda")

    def take(self, problem: str, *, instead: str, fix: str | None = None) -> None:
        """Call this before falling back. `problem` and `fix` are sentences, and `instead` completes "go on ..."."""
        advice = f"{problem} {fix}" if fix else problem
        if not self.allowed:
            raise RedraftError(f"{advice} To go on {instead}, which is slower, set workers.allow_slow_paths: true.")
        log.warning(f"{advice} Going on {instead}, which is slower.")


ALLOWED = SlowPaths(allowed=True)
