"""`min_acceptance_rate`: a strategy whose verified drafts fare too badly rests, for longer each time."""

_LEAST_DRAFTED = 32  # tokens that a verdict needs
_MEMORY = 128
_FIRST_REST, _LONGEST_REST = 16, 1024  # steps


class Pausing:
    def __init__(self, least_rate: float) -> None:
        self._least_rate = least_rate
        self._drafted = self._accepted = 0.0
        self._rest, self._rest_left = _FIRST_REST, 0
        self.pauses = 0

    @property
    def is_paused(self) -> bool:
        return self._rest_left > 0

    def observe(self, drafted: int, accepted: int) -> None:
        """Call it once for each step."""
        if self._rest_left:
            self._rest_left -= 1
            return
        fading = _MEMORY / (_MEMORY + drafted)
        self._drafted, self._accepted = fading * self._drafted + drafted, fading * self._accepted + accepted
        if self._drafted < _LEAST_DRAFTED:
            return
        if self._accepted >= self._least_rate * self._drafted:
            self._rest = _FIRST_REST
            return
        self._drafted = self._accepted = 0.0
        self._rest_left, self._rest = self._rest, min(2 * self._rest, _LONGEST_REST)
        self.pauses += 1
