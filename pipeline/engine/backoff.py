"""Shrinks the forward pass when the device runs out of memory, and lets it grow back."""

import logging

log = logging.getLogger(__name__)

_FIRST_WAIT = 64  # steps
_LONGEST_WAIT = 4096


class MemoryBackoff:
    """Each failure halves `limit`, the tokens in a pass. It doubles again after each run of good steps.

    The shortage may have been a neighbour's, or one unusual step's. If growing fails too, the next wait is twice as
    long, so that a lasting shortage wastes few steps.
    """

    def __init__(self, most: int) -> None:
        self.limit = most
        self._most = most
        self._lowest = most
        self._wait = _FIRST_WAIT
        self._good_steps = 0
        self._is_on_trial = False  # the limit has grown, and not yet lasted for a whole wait

    def note_failure(self, tokens: int) -> None:
        """A step with this many tokens ran out of memory."""
        if self._is_on_trial:
            self._wait = min(2 * self._wait, _LONGEST_WAIT)
        self._is_on_trial = False
        self._good_steps = 0
        self.limit = max(1, min(self.limit, tokens) // 2)
        if self.limit < self._lowest:
            self._lowest = self.limit
            log.warning(
                f"Out of memory. Going on with {self.limit} tokens in a pass for a while. "
                "If this keeps happening, lower workers.kv_cache_mb or workers.batch_size."
            )

    def note_success(self) -> None:
        self._good_steps += 1
        if self._good_steps < self._wait:
            return
        self._good_steps = 0
        self._is_on_trial = self.limit < self._most
        if self._is_on_trial:
            self.limit = min(2 * self.limit, self._most)
        else:
            self._wait = _FIRST_WAIT
