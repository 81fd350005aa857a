"""How fast a worker would be in a long run, from a short one."""

from collections.abc import Sequence
from typing import NamedTuple

from .preview_messages import Pace


class Round(NamedTuple):
    """Rows that ran together to their ends."""

    step_seconds: list[float]
    tokens: int
    full_steps: float  # that these rows would need in a batch that stays full

    @property
    def seconds(self) -> float:
        return sum(self.step_seconds)


def steady_pace(rounds: Sequence[Round]) -> Pace:
    """A step costs a fixed time, for reading the weights, and more for each token. A batch that isn't full does the
    same work in more steps, so the surplus steps' fixed time is taken off. The quickest step shows that time.

    The first round is left out where there are others: it touches fresh memory, and its drafts have learnt nothing.
    """
    fixed = min((seconds for own in rounds for seconds in own.step_seconds), default=0.0)
    timed = [own for own in rounds[1:] if own.tokens] or rounds[:1]
    lost = [fixed * max(0.0, len(own.step_seconds) - own.full_steps) for own in timed]
    return Pace(sum(own.tokens for own in timed), sum(own.seconds for own in timed) - sum(lost), max(lost))
