"""URLs are stored with a run and shown in logs, so none may hold a secret."""

import re
from typing import Any

from ..errors import JobError

_SECRET = re.compile(
    r"(\w+)://(?:[^/@:]*:(?!\d+/)[^@]*@|.*[?&;](?:sig|signature|x-amz-\w+|x-goog-\w+|\w*token|\w*key|password)=)",
    re.IGNORECASE,
)


def refuse_credentials(urls: Any) -> None:
    for url in urls if isinstance(urls, list | tuple) else [urls]:
        if match := _SECRET.search(str(url)):
            raise JobError(
                f"A {match[1]}:// URL holds a password, key or signature, which would be stored with the run. "
                "Take it out, and give it to the storage driver instead, as with AWS_SECRET_ACCESS_KEY."
            )
