"""What `server.py` needs to know about a kind of model server, and the helpers that the three kinds share."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ..config.job import Job
from ..config.shapes import JsonShape
from ..errors import JobError
from ..requests import BackendInfo, FinishReason, Generation, Request
from ..rewrite.codec import RowCodec
from .client import CallFailed, Client
from .process import ServerProcess

_POLL_SECONDS = 0.2


class Api(Protocol):
    """One kind of server's requests and replies."""

    @property
    def path(self) -> str: ...

    def body(self, request: Request) -> dict[str, Any]: ...

    def generation(self, request: Request, reply: Any) -> Generation:
        """Raises LookupError, TypeError or AttributeError for a reply of another shape."""


@dataclass(frozen=True)
class Server:
    """One that is ready for requests."""

    client: Client
    api: Api
    info: BackendInfo
    process: ServerProcess | None = None  # if this worker started it


def failed(request: Request, error: str) -> Generation:
    return Generation(request.id, np.zeros(0, np.int32), FinishReason.ERROR, error=error)


def seed_of(request: Request) -> int:
    """Every server takes a positive number of 31 bits."""
    return request.key % (2**31 - 1) + 1


def stop_strings(job: Job, codec: RowCodec) -> list[str]:
    """A server would find them in the reasoning too. The answer is cut at them afterwards in any case."""
    return [] if codec.encoder.expects_reasoning else list(job.sampling.stop)


def from_tokens(request: Request, tokens: Sequence[int], reason: FinishReason, ends: Sequence[int]) -> Generation:
    """The text ends at the first of the checkpoint's end tokens, even if the server has gone on."""
    array = np.array(tokens, np.int32)
    if len(found := np.flatnonzero(np.isin(array, ends))):
        return Generation(request.id, array[: found[0] + 1], FinishReason.END_TOKEN)
    return Generation(request.id, array, reason)


def from_text(request: Request, text: str, reasoning: str | None, codec: RowCodec, *, is_cut: bool) -> Generation:
    """For a server that doesn't tell its tokens."""
    [tokens] = codec.encoder.encode_text([(reasoning or "") + text])
    if is_cut:
        return Generation(request.id, np.array(tokens, np.int32), FinishReason.LIMIT, text, reasoning=reasoning)
    return Generation(request.id, np.array([*tokens, 0], np.int32), FinishReason.END_TOKEN, text, reasoning=reasoning)


def with_usage(generation: Generation, request: Request, reply: Any) -> Generation:
    """With its `prefill_tokens`, if a reply in OpenAI's form says how many of the prompt's tokens were cached."""
    cached = ((reply.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens")
    return generation if cached is None else replace(generation, prefill_tokens=max(0, len(request.prompt) - cached))


def schema_of(codec: RowCodec) -> dict[str, Any] | None:
    """`sampling.json_schema` as the native backend would enforce it."""
    return codec.shape.enforced if isinstance(codec.shape, JsonShape) else None


def list_models(client: Client, path: str) -> list[dict[str, Any]]:
    """Empty if the server has no list. Any real fault will show with the first request."""
    try:
        return [{"id": None, **entry} for entry in client.ask(path)["data"]]
    except (CallFailed, LookupError, TypeError):
        return []


def wait_until_healthy(process: ServerProcess, cleanup: ExitStack) -> Client:
    """Refuses a server that ends while it starts. For one that hangs, there is the driver's watchdog."""
    cleanup.callback(process.close)
    client = Client(process.url, process.key, uses_proxy=False)
    cleanup.callback(client.close)
    while not (ending := process.how_it_ended()):
        try:
            client.ask("/health")
            return client
        except CallFailed:
            time.sleep(_POLL_SECONDS)
    raise JobError(f"{ending} while it was starting. Its log ends:\n{process.log_end()}")


def require_same_tokenizer(client: Client, job: Job, codec: RowCodec, text_field: str) -> None:
    """Prompts are sent as tokens, which would be nonsense to a model with another vocabulary."""
    text = "Redraft checks that 1,024 tokens mean the same: naïve_words(x)."
    [tokens] = codec.encoder.encode_text([text])
    try:
        theirs = client.ask("/detokenize", {"tokens": tokens})[text_field]
    except CallFailed as error:
        theirs = str(error)
    if theirs.split() != codec.decoder.text_of(tokens).split():
        raise JobError(
            f"{job.backend.model} has another tokenizer than {job.model.name}: it reads '{text}' as "
            f"'{client.quote(theirs)}'. Set model.name to the model that backend.model was made from."
        )
