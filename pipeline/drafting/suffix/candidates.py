"""Reduces one source's matches to the one candidate that it proposes.

A match's follower is the address of the token that came after it. The cursor is an address too.
"""

import numpy as np

from ...compiling import hot
from ...ngram.matches import FOLLOWER, LENGTH, TOKEN, word_at
from .calibration import KIND, NO_TOKEN, PROPOSED, kind_of

NEAR = 12  # tokens past the cursor that an edit may have skipped
_NEAR_BONUS = 2  # in tokens of match length


@hot
def propose(matches: np.ndarray, count: int, cursor: int, prompt_end: int, candidate: np.ndarray) -> int:
    """Write the commonest follower of the top-ranked matches into `candidate`, and return its address."""
    if not count:
        candidate[PROPOSED] = NO_TOKEN
        return 0
    best, votes, voters = _commonest_follower(matches, count, cursor) if count > 1 else (0, 1, 1)
    follower = matches[best, FOLLOWER]
    candidate[PROPOSED] = word_at(follower)
    candidate[KIND] = kind_of(matches[best, LENGTH], _support(votes, voters), _location(follower, cursor, prompt_end))
    return follower


@hot
def rank_of(matches: np.ndarray, at: int, cursor: int) -> int:
    """A match ranks by its length, and a little higher if it lies just past the cursor."""
    return matches[at, LENGTH] + _NEAR_BONUS * is_near(matches[at, FOLLOWER], cursor)


@hot
def is_near(follower: int, cursor: int) -> bool:
    return cursor <= follower <= cursor + NEAR * TOKEN


@hot
def _support(votes: int, voters: int) -> int:
    """0 to 2 for a unanimous vote, by its size, and 3 to 5 for a split one, by the winner's share."""
    if votes == voters:
        if votes == 1:
            return 0
        return 1 if votes < 4 else 2
    if 3 * votes >= 2 * voters:
        return 3
    return 4 if 3 * votes > voters else 5


@hot
def _location(follower: int, cursor: int, prompt_end: int) -> int:
    """0 just past the cursor, 1 elsewhere in the prompt, and 2 in an output."""
    if is_near(follower, cursor):
        return 0
    return 1 if follower < prompt_end else 2


@hot
def _commonest_follower(matches: np.ndarray, count: int, cursor: int) -> tuple[int, int, int]:
    """Return the winning match, its token's votes, and the number of voters.

    Matches that rank a little below the top vote too, but can't win.
    """
    top_rank = best = agreeing = 0
    for at in range(count):
        rank = rank_of(matches, at, cursor)
        best = at if rank > top_rank else best
        top_rank = max(top_rank, rank)
        agreeing += word_at(matches[at, FOLLOWER]) == word_at(matches[0, FOLLOWER])
    if agreeing == count:
        return best, count, count

    voter_bits = voters = 0
    for at in range(count):
        if rank_of(matches, at, cursor) >= top_rank - _NEAR_BONUS:
            voter_bits |= 1 << at
            voters += 1

    best = best_votes = counted_bits = 0
    for at in range(count):
        near = is_near(matches[at, FOLLOWER], cursor)
        if rank_of(matches, at, cursor) < top_rank or (counted_bits >> at & 1 and not near):
            continue
        token = word_at(matches[at, FOLLOWER])
        votes = 0
        for other in range(count):
            same = (voter_bits >> other & 1) & (word_at(matches[other, FOLLOWER]) == token)
            votes += same
            counted_bits |= same << other
        if votes > best_votes or (votes == best_votes and near):
            best = at
            best_votes = votes
    return best, best_votes, voters
