"""Whether an error is an outage, which may pass. Its type, error number or HTTP status tells; its text never does."""

import errno
import sys
from http import HTTPStatus

_PERMANENT_TYPES = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_PASSING_STATUSES = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS}
_PASSING_ERRNOS = {
    *(errno.EAGAIN, errno.EBUSY, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOTCONN, errno.ESTALE),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.EADDRNOTAVAIL),
    getattr(errno, "EREMOTEIO", errno.EIO),  # only Linux has it
}
# What the drivers' libraries raise for a connection that fails or breaks. By module, as most aren't installed.
_CONNECTION_ERRORS = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "azure.core.exceptions": ("ServiceRequestError", "ServiceResponseError", "IncompleteReadError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "IncompleteReadError"),
    "botocore.parsers": ("ResponseParserError",),
    "gcsfs.retry": ("ChecksumError",),
    "google.auth.exceptions": ("TransportError",),
    "http.client": ("IncompleteRead",),
    "httpx": ("NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException"),
    "httpx2": ("NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException"),
    "requests.exceptions": ("ChunkedEncodingError", "ConnectionError", "Timeout"),
    "socket": ("gaierror",),
    "ssl": ("SSLEOFError",),
}


def is_outage(error: BaseException) -> bool:
    """An error that tells nothing itself is judged by its cause. So a bug, or a damaged file, is no outage."""
    if isinstance(error, _PERMANENT_TYPES):
        return False
    if isinstance(error, (ConnectionError, TimeoutError, *_connection_errors())):
        return True
    # s3fs gives EIO for any answer that it doesn't know, and keeps that answer as the cause.
    if status := _http_status(error) or _http_status(error.__cause__):
        return status in _PASSING_STATUSES or (status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED)
    if isinstance(error, OSError) and error.errno:
        return error.errno in _PASSING_ERRNOS
    return error.__cause__ is not None and is_outage(error.__cause__)


def _connection_errors() -> list[type]:
    """A library that was never imported has raised nothing."""
    found = (getattr(sys.modules.get(module), name, None) for module, own in _CONNECTION_ERRORS.items() for name in own)
    return [kind for kind in found if kind]


def _http_status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    statuses = (
        response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None,  # botocore
        getattr(response, "status_code", None),  # the hub, requests and Azure
        getattr(error, "status", None) or getattr(error, "code", None),  # aiohttp, or gcsfs
    )
    # S3 can report a failure in the body of a 200, whose status then tells nothing.
    return next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)
