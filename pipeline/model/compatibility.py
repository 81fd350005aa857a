"""Whether a draft model suits its target. It needs neither torch nor transformers, so the driver can check early."""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

MOST_EXTRA_TOKENS = 128  # models of one family add a few tokens, or pad their vocabularies differently
_FIRST_COMPARED = 5  # they also rename their first tokens


class ModelInfo(NamedTuple):
    """The sizes and tokens of a model that a drafter must agree with."""

    name: str
    width: int  # the hidden size
    layers: int
    vocabulary: int  # with its padding
    token_ids: Mapping[str, int]


def fingerprint_of(token_ids: Mapping[str, int]) -> str:
    """A hash of a tokenizer's vocabulary. Stored caches and heads are matched by it, so it must never change."""
    vocabulary = sorted((number, token) for token, number in token_ids.items())
    return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


def draft_incompatibility(draft: ModelInfo, target: ModelInfo) -> str | None:
    """Why `draft` can't be the draft model of `target`, or None if it can."""
    if difference := _tokenizer_difference(draft.token_ids, target.token_ids):
        return (
            f"The draft model {draft.name} has another tokenizer than {target.name}: {difference}. "
            "Use a smaller model of the same family, or train a head with `redraft train-draft`."
        )
    return None


def _tokenizer_difference(draft: Mapping[str, int], target: Mapping[str, int]) -> str | None:
    if abs(len(draft) - len(target)) > MOST_EXTRA_TOKENS:
        return f"it has {len(draft):,} tokens, not {len(target):,}"
    draft_tokens = {number: token for token, number in draft.items()}
    target_tokens = {number: token for token, number in target.items()}
    for number in range(_FIRST_COMPARED, min(len(draft), len(target))):
        if draft_tokens.get(number) != target_tokens.get(number):
            return f"its token {number} is {draft_tokens.get(number)!r}, not {target_tokens.get(number)!r}"
    return None
