"""Waiting out an outage of storage, once there is work to lose."""

from collections.abc import Callable
from typing import TypeVar

from ..errors import RedraftError, wrap_errors
from .backoff import with_backoff

T = TypeVar("T")
_PATIENCE_SECONDS = 180


def with_retries(action: str, attempt: Callable[[], T]) -> T:
    """Repeat `attempt` with backoff. Raises RedraftError, in which `action` follows "Can't"."""
    with wrap_errors(RedraftError, action):
        return with_backoff(_PATIENCE_SECONDS, attempt, warns=True)
