"""JSON over HTTP to a model server, many requests at once. The `openai` client does the retries and their backoff."""

import asyncio
import json
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx2
import openai

from ..errors import brief

T = TypeVar("T")

_CONNECT_SECONDS = 10
_LOOKUP_SECONDS = 30
_IDLE_SECONDS = 2  # servers drop a connection after about 5


class CallFailed(Exception):
    """The client has given up on a call. The message never holds the key."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None if there was no reply, or one that makes no sense


class Client:
    """Calls run on an event loop in a thread of their own, so they go on while a worker does other things."""

    def __init__(self, url: str, key: str | None, *, uses_proxy: bool) -> None:
        self.url = url
        self._key = key
        self._headers: dict[str, Any] = {} if key else {"Authorization": openai.omit}
        # With hundreds of connections, aiohttp takes a fraction of the default transport's time.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=_IDLE_SECONDS)
        transport = openai.DefaultAioHttpClient(limits=limits, trust_env=uses_proxy)
        # Without any key it would send OPENAI_API_KEY, which may be meant for another server.
        self._client = openai.AsyncOpenAI(base_url=url, api_key=key or "-", http_client=transport)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def ask(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """A quick call, which is tried once, and which this thread waits for."""
        return self.submit(self.call(path, body, _LOOKUP_SECONDS)).result()

    async def call(self, path: str, body: Mapping[str, Any] | None, seconds: float, retries: int = 0) -> Any:
        """A POST, or without `body` a GET. Each try may take `seconds`. Raises CallFailed."""
        timeout = httpx2.Timeout(seconds, connect=_CONNECT_SECONDS)
        options: Any = {"timeout": timeout, "max_retries": retries, "headers": self._headers}
        try:
            if body is None:
                reply = await self._client.get(path, cast_to=bytes, options=options)
            else:
                reply = await self._client.post(path, body=dict(body), cast_to=bytes, options=options)
        except openai.APIStatusError as error:
            words = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            message = f"status {error.status_code}: {self.quote(words or error.response.reason_phrase)}"
            raise CallFailed(message, error.status_code) from None
        except openai.APITimeoutError:
            raise CallFailed("no reply in time") from None
        except openai.APIConnectionError as error:
            raise CallFailed(f"no connection ({self.quote(brief(error.__cause__ or error))})") from None
        try:
            return json.loads(reply) if reply else None
        except ValueError:
            raise CallFailed(f"a reply that is not JSON: {self.quote(reply.decode(errors='replace'))}") from None

    def quote(self, words: object) -> str:
        """A server's words in one line. Some repeat the key that they were sent."""
        text = str(words).replace(self._key, "[the key]") if self._key else str(words)
        return " ".join(text.split())[:300].rstrip(".")

    def close(self) -> None:
        self.submit(self._client.close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
