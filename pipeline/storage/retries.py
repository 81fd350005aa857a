"""Waiting out an outage of storage, once there is work to lose."""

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
_is_repeating = ContextVar("is_repeating", default=False)
_LASTING = (
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    pa.ArrowException,
)
_FAULTS_OF_CODE = (AssertionError, MemoryError, NotImplementedError, TypeError, UnicodeError)
_LASTING_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)


def with_backoff(seconds: float, attempt: Callable[[], T], *, warns: bool) -> T:
    """Repeat `attempt` for so long, and then raise its last error. Of nested calls, only the outermost repeats."""
    if _is_repeating.get():
        return attempt()

    def mention(state: tenacity.RetryCallState) -> None:
        if warns and state.outcome and (error := state.outcome.exception()):
            log.warning(f"Storage failed ({brief(_root(error))}). Trying again for up to {seconds:g} s.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_exponential(multiplier=0.25, max=10) + tenacity.wait_random(0, 0.25),
        stop=tenacity.stop_before_delay(seconds),
        before_sleep=mention,
        reraise=True,
    )
    _is_repeating.set(True)
    try:
        return retrying(attempt)
    finally:
        _is_repeating.set(False)


def _may_pass(error: BaseException) -> bool:
    """A full disk, a refusal and damaged data won't. Drivers have their own types for the rest."""
    error = _root(error)
    frames = traceback.extract_tb(error.__traceback__)
    if frames and "pyarrow" in frames[-1].filename:  # it raises a plain OSError for a damaged page
        return False
    is_lasting = (
        isinstance(error, (RedraftError, Malformed, *_LASTING, *_FAULTS_OF_CODE))
        or "Credentials" in type(error).__name__
    )
    return isinstance(error, Exception) and not is_lasting and getattr(error, "errno", None) not in _LASTING_CODES


def _root(error: BaseException) -> BaseException:
    """What the driver raised, before we worded it."""
    return _root(error.__cause__) if isinstance(error, RedraftError) and error.__cause__ else error


_PATIENCE_SECONDS = 180


def with_retries(action: str, attempt: Callable[[], T]) -> T:
    """Repeat `attempt` with backoff. Raises RedraftError, in which `action` follows "Can't"."""
    with wrap_errors(RedraftError, action):
        return with_backoff(_PATIENCE_SECONDS, attempt, warns=True)
