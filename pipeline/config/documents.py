"""The sections about whole documents: splitting long ones, and checking their rewrites."""

from typing import Literal

from .values import Count, Section


class Chunking(Section):
    max_tokens: Count | None = None
    on_failure: Literal["keep_source", "fail"] = "keep_source"


class Checks(Section):
    pass
