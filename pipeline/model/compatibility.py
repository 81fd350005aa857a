"""What a model that drafts must share with its target. It needs neither torch nor transformers."""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

MOST_EXTRA_TOKENS = 128  # models of one family add a few tokens, or pad their vocabularies otherwise
_FIRST_COMPARED = 5  # they also rename their first tokens


class Traits(NamedTuple):
    name: str
    width: int
    layers: int
    vocabulary: int  # with its padding
    token_ids: Mapping[str, int]


def fingerprint_of(token_ids: Mapping[str, int]) -> str:
    """The same where ids mean the same text. Stored caches are found by it, so it must never change."""
    vocabulary = sorted((number, token) for token, number in token_ids.items())
    return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


def draft_misfit(draft: Traits, target: Traits) -> str | None:
    """Why `draft` can't be the draft model of `target`."""
    if difference := _difference(draft.token_ids, target.token_ids):
        return (
            f"The draft model {draft.name} has another tokenizer than {target.name}: {difference}. "
            "Use a smaller model of the same family, or train a head with `redraft train-draft`."
        )
    return None


def _difference(draft: Mapping[str, int], target: Mapping[str, int]) -> str | None:
    if abs(len(draft) - len(target)) > MOST_EXTRA_TOKENS:
        return f"it has {len(draft):,} tokens, not {len(target):,}"
    own, other = ({number: token for token, number in ids.items()} for ids in (draft, target))
    for at in range(_FIRST_COMPARED, min(len(draft), len(target))):
        if own.get(at) != other.get(at):
            return f"its token {at} is {own.get(at)!r}, not {other.get(at)!r}"
    return None
