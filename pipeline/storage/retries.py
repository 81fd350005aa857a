"""Retries with exponential backoff, so that a short outage of storage doesn't end a run."""

import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import tenacity

from .. import heartbeat
from ..errors import RedraftError, brief, wrap_errors
from .outages import is_outage

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 180

_is_retrying = ContextVar("is_retrying", default=False)


def with_retries(action: str, attempt: Callable[[], T]) -> T:
    """Retry `attempt` for a few minutes. Raises RedraftError, in which `action` follows "Can't"."""
    with wrap_errors(RedraftError, action):
        return with_backoff(_RETRY_SECONDS, attempt, warns=True)


def with_backoff(seconds: float, attempt: Callable[[], T], *, warns: bool) -> T:
    """Retry `attempt` for up to `seconds`, then raise its last error. Of nested calls, only the outermost retries."""
    if _is_retrying.get():
        return attempt()

    def warn(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if warns and error:
            log.warning(f"Storage failed ({brief(_root_cause(error))}). Trying again for up to {seconds:g} s.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_outage),
        wait=tenacity.wait_exponential(multiplier=0.25, max=10) + tenacity.wait_random(0, 0.25),
        stop=tenacity.stop_before_delay(seconds),
        before_sleep=warn,
        sleep=_sleep,
        reraise=True,
    )
    _is_retrying.set(True)
    try:
        return retrying(attempt)
    finally:
        _is_retrying.set(False)


def _sleep(seconds: float) -> None:
    """A worker that waits out an outage isn't hung."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        heartbeat.beat()
        time.sleep(min(left, 0.5))


def _root_cause(error: BaseException) -> BaseException:
    """What the driver raised, before `wrap_errors` wrapped it."""
    return _root_cause(error.__cause__) if isinstance(error, RedraftError) and error.__cause__ else error
