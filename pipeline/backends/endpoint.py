"""A server that is already there, reached through the OpenAI chat API. It applies the chat template itself."""

import logging
import os
import socket
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ..config.job import Job
from ..errors import JobError, listing
from ..requests import BackendInfo, Generation, Request
from ..rewrite.codec import RowCodec
from .api import Server, failed, from_text, list_models, schema_of, seed_of, stop_strings, with_usage
from .client import Client

log = logging.getLogger(__name__)

_BATCH_SIZE = 32
_ENDINGS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")  # finish reasons, as various servers spell them


def connect_endpoint(
    job: Job, key: str | None, codec: RowCodec, template_arguments: bool, cleanup: ExitStack
) -> Server:
    """`key` is the driver's. With `template_arguments`, the server's chat template is told whether to think."""
    assert job.backend.url
    url = job.backend.url.rstrip("/").removesuffix("/chat/completions")
    is_local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    client = Client(url, _api_key(job.backend.api_key_env, key), uses_proxy=not is_local)
    cleanup.callback(client.close)
    name = job.backend.model or job.model.name
    listed = _listed_model(client, name, is_chosen=job.backend.model is not None)
    info = BackendInfo(
        name="endpoint",
        batch_size=_BATCH_SIZE if job.workers.batch_size == "auto" else job.workers.batch_size,
        max_request_tokens=listed.get("max_model_len") or sys.maxsize,
        how_to_get_room="start the server with a longer context, or use chunking",
        vocabulary=2**31,
        device="endpoint",
        device_name="endpoint",
    )
    arguments = {"enable_thinking": job.prompt.thinking} if template_arguments else {}
    return Server(client, _Chat(job, name, arguments | job.prompt.template_kwargs, codec), info)


def _api_key(variable: str | None, drivers_key: str | None) -> str | None:
    if variable is None:
        return None
    key = (drivers_key or os.environ.get(variable, "")).strip()
    if not key:
        raise JobError(
            f"The variable {variable}, which backend.api_key_env names, is not set, neither for the driver nor on "
            f"{socket.gethostname()}. Set it to the endpoint's key."
        )
    if not (key.isascii() and key.isprintable()):
        raise JobError(f"The variable {variable} holds more than a key, such as a second line or curly quotes.")
    return key


def _listed_model(client: Client, name: str, *, is_chosen: bool) -> dict[str, Any]:
    """The model's entry in the server's list, or nothing.

    The list matters because some servers, such as llama-server, answer with their one model whatever is asked for.
    """
    entries = list_models(client, "/models")
    by_name = {str(own): entry for entry in entries for own in (entry["id"], *(entry.get("aliases") or ()))}
    if name in by_name or len(entries) != 1:  # a larger server refuses an unknown name, and may have unlisted ones
        return by_name.get(name, {})
    message = f"The endpoint {client.url} has no model '{name}', only '{listing(by_name)}'."
    if is_chosen:
        raise JobError(f"{message} Correct backend.model.")
    log.warning(f"{message} If that is the model you mean, put its name in backend.model.")
    return entries[0]


@dataclass(frozen=True)
class _Chat:
    job: Job
    model: str
    template_arguments: dict[str, Any]
    codec: RowCodec
    path: str = "/chat/completions"

    def body(self, request: Request) -> dict[str, Any]:
        sampling = self.job.sampling
        body = {
            "model": self.model,
            "messages": list(request.messages),
            "max_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
        }
        if (schema := schema_of(self.codec)) is not None:
            shape = {"name": "answer", "schema": schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        # Strict servers refuse a field that they don't know, so these are sent only where they matter.
        optional = {
            "presence_penalty": sampling.presence_penalty,
            "seed": seed_of(request) if sampling.temperature else None,
            "stop": stop_strings(self.job, self.codec),
            "chat_template_kwargs": self.template_arguments,
        }
        return body | {field: value for field, value in optional.items() if value}

    def generation(self, request: Request, reply: Any) -> Generation:
        choice = reply["choices"][0]
        message, ending = choice["message"], choice.get("finish_reason") or "stop"
        if message.get("refusal") or ending not in (*_ENDINGS, "length"):
            return failed(request, f"the server gave no answer: {message.get('refusal') or ending}")
        text = message["content"] or ""
        reasoning = message.get("reasoning_content") or message.get("reasoning") or None
        return with_usage(from_text(request, text, reasoning, self.codec, is_cut=ending == "length"), request, reply)
