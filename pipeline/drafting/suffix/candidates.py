"""From a level's matches to the one token that it offers."""

import numpy as np

from ...compiling import hot
from ...ngram.matches import FOLLOWER, LENGTH, TOKEN, word_at
from .calibration import SILENT, kind_of

NEAR = 12  # tokens past the cursor that an edit may have skipped
_NEAR_BONUS = 2  # in tokens of match length


@hot
def rank_of(matches: np.ndarray, at: int, cursor: int) -> int:
    """`cursor` is an address; matches just past it rank higher."""
    return matches[at, LENGTH] + _NEAR_BONUS * is_near(matches[at, FOLLOWER], cursor)


@hot
def is_near(follower: int, cursor: int) -> bool:
    return cursor <= follower <= cursor + NEAR * TOKEN


@hot
def make_offer(matches: np.ndarray, count: int, cursor: int, source_end: int, offer: np.ndarray) -> int:
    """Offer the commonest follower of the top-ranked matches, and return its address."""
    if not count:
        offer[0] = SILENT
        return 0
    best, votes, voters = _commonest(matches, count, cursor) if count > 1 else (0, 1, 1)
    follower = matches[best, FOLLOWER]
    if votes == voters:
        support = 0 if votes == 1 else 1 if votes < 4 else 2
    else:
        support = 3 if 3 * votes >= 2 * voters else 4 if 3 * votes > voters else 5
    place = 0 if is_near(follower, cursor) else 1 if follower < source_end else 2
    offer[0], offer[1] = word_at(follower), kind_of(matches[best, LENGTH], support, place)
    return follower


@hot
def _commonest(matches: np.ndarray, count: int, cursor: int) -> tuple[int, int, int]:
    """Matches that rank a little lower vote too, but can't be chosen."""
    top = best = agreeing = 0
    for at in range(count):
        rank = rank_of(matches, at, cursor)
        top, best = max(top, rank), at if rank > top else best
        agreeing += word_at(matches[at, FOLLOWER]) == word_at(matches[0, FOLLOWER])
    if agreeing == count:
        return best, count, count
    voting = voters = 0
    for at in range(count):
        if rank_of(matches, at, cursor) >= top - _NEAR_BONUS:
            voting, voters = voting | 1 << at, voters + 1
    best = best_votes = counted = 0
    for at in range(count):
        near = is_near(matches[at, FOLLOWER], cursor)
        if rank_of(matches, at, cursor) < top or (counted >> at & 1 and not near):
            continue
        token, votes = word_at(matches[at, FOLLOWER]), 0
        for other in range(count):
            same = (voting >> other & 1) & (word_at(matches[other, FOLLOWER]) == token)
            votes, counted = votes + same, counted | same << other
        if votes > best_votes or (votes == best_votes and near):
            best, best_votes = at, votes
    return best, best_votes, voters
