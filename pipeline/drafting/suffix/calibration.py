"""Estimates a candidate's `accept_prob` with a logistic regression that is learnt while the job runs.

Each source proposes one candidate: a token, and a kind that sums up the evidence for it. A token's odds rise with each
source that proposes it and fall with each that proposes another, so a long match in a corpus can't simply overrule the
document.
"""

import math

import numpy as np

from ...compiling import hot
from ...ngram.matches import LONGEST_MATCH

SOURCES = 4  # the three cache levels, and the trail
# Candidates are an int32 array [SOURCES, 2] with these columns.
PROPOSED = 0
KIND = 1
NO_TOKEN = -1  # is proposed by a source without a match

# A kind combines three features: the match's length, the support among the source's matches, and the match's location.
_LENGTH_BIN_STARTS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 16, LONGEST_MATCH])
_LENGTH_BIN_OF = np.searchsorted(_LENGTH_BIN_STARTS, np.arange(LONGEST_MATCH + 1), side="right") - 1
_LENGTH_BINS = len(_LENGTH_BIN_STARTS)
_SUPPORTS = 6
_LOCATIONS = 3
_DETAILS = _SUPPORTS * _LOCATIONS
HIT_BINS = 4  # of a row's recent hit rate, which is one more feature

# The priors only matter for a job's first few hundred tokens.
_PRIOR_BY_LENGTH = np.array([0.15, 0.3, 0.5, 0.6, 0.7, 0.78, 0.83, 0.88, 0.92, 0.96])
_PRIOR_TRUST = np.array([1.0, 0.5, 0.5, 0.3])  # by source: the row itself is trusted most
_PRIOR_LOG_ODDS = -2.5  # of a token without evidence

# Where each family of weights begins. Each but the last is [source, whether it proposes this token, ...].
_BY_LENGTH = 0
_BY_DETAIL = _BY_LENGTH + SOURCES * 2 * _LENGTH_BINS
_BY_KIND = _BY_DETAIL + SOURCES * 2 * _DETAILS
_BY_HIT_BIN = _BY_KIND + SOURCES * 2 * _LENGTH_BINS * _DETAILS
_BY_AGREEING = _BY_HIT_BIN + SOURCES * 2 * HIT_BINS  # by the bit mask of the sources that propose this token
_WEIGHTS = _BY_AGREEING + 2**SOURCES

# The optimiser is AdaGrad with a decay.
_LEARNING_RATE = 0.12
_EPSILON = 0.5
_DECAY = 0.999


def new_calibration() -> np.ndarray:
    """[2, weights]: each weight, and its recent squared gradients, which slow it down."""
    calibration = np.zeros((2, _WEIGHTS))
    evidence = _PRIOR_TRUST[:, None] * (np.log(_PRIOR_BY_LENGTH / (1 - _PRIOR_BY_LENGTH)) - _PRIOR_LOG_ODDS)
    calibration[0, _BY_LENGTH:_BY_DETAIL] = np.stack([-0.3 * evidence, evidence], 1).ravel()
    calibration[0, _BY_AGREEING:] = _PRIOR_LOG_ODDS
    return calibration


@hot
def kind_of(length: int, support: int, location: int) -> int:
    return _LENGTH_BIN_OF[length] * _DETAILS + support * _LOCATIONS + location


@hot
def hit_bin_of(hit_rate: float) -> int:
    return min(HIT_BINS - 1, int(hit_rate * hit_rate * HIT_BINS))


@hot
def predict(calibration: np.ndarray, candidates: np.ndarray, hit_bin: int, token: int) -> float:
    """The probability that `token` comes next, given what all the sources propose."""
    log_odds = 0.0
    agreeing = 0
    for source in range(SOURCES):
        if candidates[source, PROPOSED] != NO_TOKEN:
            agrees = candidates[source, PROPOSED] == token
            agreeing |= agrees << source
            for index in _weight_indices(source, agrees, candidates[source, KIND], hit_bin):
                log_odds += calibration[0, index]
    return 1 / (1 + math.exp(-log_odds - calibration[0, _BY_AGREEING + agreeing]))


@hot
def learn(calibration: np.ndarray, candidates: np.ndarray, hit_bin: int, truth: int, sample_weight: int) -> None:
    """Take a gradient step for every token that was proposed, whether or not it was drafted."""
    for proposer in range(SOURCES):
        if not is_first_to_propose(candidates, proposer):
            continue
        token = candidates[proposer, PROPOSED]
        error = sample_weight * ((token == truth) - predict(calibration, candidates, hit_bin, token))
        agreeing = 0
        for source in range(SOURCES):
            if candidates[source, PROPOSED] != NO_TOKEN:
                agrees = candidates[source, PROPOSED] == token
                agreeing |= agrees << source
                for index in _weight_indices(source, agrees, candidates[source, KIND], hit_bin):
                    _update_weight(calibration, index, error)
        _update_weight(calibration, _BY_AGREEING + agreeing, error)


@hot
def is_first_to_propose(candidates: np.ndarray, source: int) -> bool:
    """Whether `source` proposes a token that no source before it does."""
    repeats = 0
    for earlier in range(source):
        repeats += candidates[earlier, PROPOSED] == candidates[source, PROPOSED]
    return candidates[source, PROPOSED] != NO_TOKEN and not repeats


@hot
def _weight_indices(source: int, agrees: bool, kind: int, hit_bin: int) -> tuple[int, int, int, int]:
    side = source * 2 + agrees
    return (
        _BY_LENGTH + side * _LENGTH_BINS + kind // _DETAILS,
        _BY_DETAIL + side * _DETAILS + kind % _DETAILS,
        _BY_KIND + side * _LENGTH_BINS * _DETAILS + kind,
        _BY_HIT_BIN + side * HIT_BINS + hit_bin,
    )


@hot
def _update_weight(calibration: np.ndarray, index: int, error: float) -> None:
    calibration[1, index] = _DECAY * calibration[1, index] + error * error
    calibration[0, index] += _LEARNING_RATE * error / math.sqrt(_EPSILON + calibration[1, index])
