"""The seam between rows and engines: a `Request` goes into a `Backend`, and a `Generation` comes out.

Above it, `rewrite/` turns rows into requests and generations into results. Below it, each module in `backends/`
only generates. Every command reaches a model through this protocol.
"""

import hashlib
import json
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

import numpy as np

from .errors import JobError

if TYPE_CHECKING:
    from .config.speculation import Speculation
    from .ngram.passages import Passages

Message = Mapping[str, str]  # a turn of a chat: its "role" and its "content"


@dataclass(frozen=True)
class Request:
    """One prompt to complete. A row gives one for each piece of each of its rewrites."""

    id: int
    prompt: np.ndarray  # int32 tokens, with the chat template applied
    max_new_tokens: int
    key: int = 0  # from `row_key`
    messages: Sequence[Message] = ()  # the same prompt, for a backend that applies the chat template itself
    source: np.ndarray | None = None  # int32: the text to rewrite as a reply would spell it, for `editing.keep_bias`


def row_key(seed: int, file: str, row: int, piece: int = 0, variant: int = 0, sample: int = 0) -> int:
    """The 64 bits that seed a request's random draws.

    This is a stored format: another value would change the text of a resumed run. Append a new field only when it
    isn't 0, so that existing keys stay the same.
    """
    identity = json.dumps([seed, file, row, piece, *([variant, sample] if variant or sample else [])]).encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest(), "little")


class FinishReason(IntEnum):
    RUNNING = 0
    END_TOKEN = 1
    STOP_STRING = 2
    LIMIT = 3
    LOOP = 4
    NOT_A_NUMBER = 5  # the model's scores overflowed
    ERROR = 6  # this request failed, for the reason in `Generation.error`


# Outputs that ended like this are worth drafting from.
SOUND_FINISHES = (FinishReason.END_TOKEN, FinishReason.STOP_STRING, FinishReason.LIMIT)


@dataclass(frozen=True)
class Generation:
    """What a backend made of one request. The fields from `steps` on only feed the statistics."""

    id: int  # the request's
    # The real ids, since they are counted and cached. A backend that gets only text tokenizes it.
    # After END_TOKEN and NOT_A_NUMBER, the last one only marks the end.
    tokens: np.ndarray
    finish_reason: FinishReason
    text: str | None = None  # if the backend has it; otherwise `tokens` are decoded
    error: str | None = None
    reasoning: str | None = None  # if the backend has taken it out of `text`
    steps: int = 0  # forward passes that gave it a token
    prefill_tokens: int | None = None  # of its prompt, that were really computed for it; None if that isn't known
    is_reused: bool = False  # whether it is the result of an equal request, and cost nothing
    first_token_seconds: float = 0.0
    generation_seconds: float = 0.0
    drafted_by_strategy: Mapping[str, int] = field(default_factory=dict)
    accepted_by_strategy: Mapping[str, int] = field(default_factory=dict)
    drafted_by_level: Mapping[str, int] = field(default_factory=dict)
    accepted_by_level: Mapping[str, int] = field(default_factory=dict)
    seconds_by_phase: Mapping[str, float] = field(default_factory=dict)  # its share of draft, forward and verify
    saved_seconds: Mapping[str, float] = field(default_factory=dict)  # estimates, by reuse, prefixes and drafts


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """What callers need to know about a loaded backend."""

    name: str = "native"  # as in `backend.name`
    kernels: Mapping[str, str] = field(default_factory=dict)  # what computes each part of a step, where that is known
    batch_size: int  # requests that it runs at once; a worker queues about as many again
    max_request_tokens: int  # the longest prompt and output together that its memory holds
    how_to_get_room: str = "raise workers.kv_cache_mb or use more memory"  # for a row that is longer
    vocabulary: int
    device: str = "cpu"  # as the statistics name it, such as cuda:3
    device_name: str = "cpu"  # as a person does, such as NVIDIA H100
    threads: int = 1
    prefix_tokens: int = 0  # leading tokens that all prompts share, and that it computes only once
    kv_cache_tokens: int = sys.maxsize  # of all requests in flight
    step_tokens: int = sys.maxsize  # that one forward pass takes
    cache_version: int | None = None  # of the domain's n-gram cache, if it drafts from one
    learns: bool = False  # whether `learn` has any effect


def peak_host_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


@dataclass(frozen=True, kw_only=True)
class BackendStats:
    """Since the backend was loaded or reconfigured."""

    peak_memory_bytes: int = field(default_factory=peak_host_memory)
    strategy_notes: Mapping[str, str] = field(default_factory=dict)
    pauses_by_strategy: Mapping[str, int] = field(default_factory=dict)


class Backend(Protocol):
    """Generates for many requests at once.

    A backend subclasses this, sets `info`, and implements `add`, `step` and `clear`. The other methods have defaults
    for one that can do no more. All but `stats` are called from one thread. It takes the job's `sampling` section
    when it is loaded, and refuses a setting that it can't honour.

    There are three ways to fail. FinishReason.ERROR fails one row. A RedraftError ends the run with its message.
    Any other exception counts as the worker's death, so its shards are tried again on another.
    """

    info: BackendInfo

    def add(self, requests: Sequence[Request]) -> None:
        """Queue requests, however many there are. They start in this order."""

    def step(self) -> list[Generation]:
        """Work for up to about a second, and return the requests that have finished.

        It is called while any is unfinished. The watchdog takes each return as progress, so a backend that waits for
        another process must time out its own requests.
        """

    def clear(self) -> None:
        """Abandon the unfinished requests."""

    def close(self) -> None:
        """Give back what it holds outside this process. That must also happen if the process is killed."""
        return

    def stats(self) -> BackendStats:
        return BackendStats()

    def learn(self, outputs: "Passages") -> None:
        """Take in what other workers have written, to draft from it."""
        return

    def reconfigure(self, speculation: "Speculation", batch_size: int) -> None:
        """Go on with other speed settings, and forget what earlier outputs have taught. For `redraft bench`."""
        raise JobError("This backend can't change its speed settings once it is loaded, so they can't be compared.")

    def near_ties(self, request: Request, output: Sequence[int]) -> set[int]:
        """The tokens that rounding alone could make it choose after `output`. For `redraft verify`, while idle."""
        return set()
