"""Retries with exponential backoff, so that a short outage of storage doesn't end a run."""

import errno
import logging
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import pyarrow as pa
import tenacity

from ..errors import RedraftError, brief, wrap_errors
from .formats import Malformed

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 180
_PERMANENT_ERRORS = (
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    pa.ArrowException,
)
_PROGRAMMING_ERRORS = (AssertionError, MemoryError, NotImplementedError, TypeError, UnicodeError)
_PERMANENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)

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
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_exponential(multiplier=0.25, max=10) + tenacity.wait_random(0, 0.25),
        stop=tenacity.stop_before_delay(seconds),
        before_sleep=warn,
        reraise=True,
    )
    _is_retrying.set(True)
    try:
        return retrying(attempt)
    finally:
        _is_retrying.set(False)


def _is_transient(error: BaseException) -> bool:
    """Each driver has its own types for an outage, so every error counts unless it is known to be permanent."""
    error = _root_cause(error)
    frames = traceback.extract_tb(error.__traceback__)
    if frames and "pyarrow" in frames[-1].filename:  # it raises a plain OSError for a damaged page
        return False
    is_permanent = (
        isinstance(error, (RedraftError, Malformed, *_PERMANENT_ERRORS, *_PROGRAMMING_ERRORS))
        or "Credentials" in type(error).__name__
        or getattr(error, "errno", None) in _PERMANENT_ERRNOS
    )
    return isinstance(error, Exception) and not is_permanent


def _root_cause(error: BaseException) -> BaseException:
    """What the driver raised, before `wrap_errors` wrapped it."""
    return _root_cause(error.__cause__) if isinstance(error, RedraftError) and error.__cause__ else error
