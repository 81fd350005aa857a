"""How likely an offered token is to be right: a logistic regression, learnt while the job runs.

Several voices each offer a token, with a kind that says what the offer rests on. A token's odds rise with each voice
that offers it and fall with each that offers another, so a long match in a corpus can't simply overrule the document.
"""

import math

import numpy as np

from ...compiling import hot
from ...ngram.matches import LONGEST_MATCH

VOICES = 4
SILENT = -1  # the token of a voice without an offer

# Offers are grouped by the length of their match. The priors only matter for a job's first few hundred tokens.
_GROUP_STARTS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 16, LONGEST_MATCH])
_PRIORS = np.array([0.15, 0.3, 0.5, 0.6, 0.7, 0.78, 0.83, 0.88, 0.92, 0.96])
_TRUST = np.array([1.0, 0.5, 0.5, 0.3])  # by voice: the row itself first
_UNSUPPORTED = -2.5  # log odds
_GROUP_OF = np.searchsorted(_GROUP_STARTS, np.arange(LONGEST_MATCH + 1), side="right") - 1
_GROUPS = len(_GROUP_STARTS)
SUPPORTS, PLACES, STANDINGS = 6, 3, 4
_DETAILS = SUPPORTS * PLACES

# Where each family of weights begins. Each but the last is [voice, whether it offers this token, ...].
_BY_GROUP = 0
_BY_DETAIL = _BY_GROUP + VOICES * 2 * _GROUPS
_BY_KIND = _BY_DETAIL + VOICES * 2 * _DETAILS
_BY_STANDING = _BY_KIND + VOICES * 2 * _GROUPS * _DETAILS
_BY_BACKERS = _BY_STANDING + VOICES * 2 * STANDINGS
_SIZE = _BY_BACKERS + 2**VOICES

_RATE, _STEADINESS, _FORGETTING = 0.12, 0.5, 0.999


def new_calibration() -> np.ndarray:
    """[2, weights]: each weight, and its recent squared gradients, which slow it down."""
    calibration = np.zeros((2, _SIZE))
    evidence = _TRUST[:, None] * (np.log(_PRIORS / (1 - _PRIORS)) - _UNSUPPORTED)
    calibration[0, _BY_GROUP:_BY_DETAIL] = np.stack([-0.3 * evidence, evidence], 1).ravel()
    calibration[0, _BY_BACKERS:] = _UNSUPPORTED
    return calibration


@hot
def kind_of(length: int, support: int, place: int) -> int:
    return _GROUP_OF[length] * _DETAILS + support * PLACES + place


@hot
def chance_of(calibration: np.ndarray, offers: np.ndarray, standing: int, token: int) -> float:
    """`offers` is [VOICES, 2]: token and kind. `standing` is how well the row's recent guesses did."""
    odds, backers = 0.0, 0
    for voice in range(VOICES):
        if offers[voice, 0] != SILENT:
            backs = offers[voice, 0] == token
            backers |= backs << voice
            for weight in _weights(voice, backs, offers[voice, 1], standing):
                odds += calibration[0, weight]
    return 1 / (1 + math.exp(-odds - calibration[0, _BY_BACKERS + backers]))


@hot
def record(calibration: np.ndarray, offers: np.ndarray, standing: int, truth: int, weight_of_case: int) -> None:
    """Learn from every token that was offered, chosen or not."""
    for first in range(VOICES):
        if not is_new_offer(offers, first):
            continue
        token, backers = offers[first, 0], 0
        error = weight_of_case * ((token == truth) - chance_of(calibration, offers, standing, token))
        for voice in range(VOICES):
            if offers[voice, 0] != SILENT:
                backs = offers[voice, 0] == token
                backers |= backs << voice
                for weight in _weights(voice, backs, offers[voice, 1], standing):
                    _adjust(calibration, weight, error)
        _adjust(calibration, _BY_BACKERS + backers, error)


@hot
def is_new_offer(offers: np.ndarray, voice: int) -> bool:
    repeats = 0
    for earlier in range(voice):
        repeats += offers[earlier, 0] == offers[voice, 0]
    return offers[voice, 0] != SILENT and not repeats


@hot
def _weights(voice: int, backs: bool, kind: int, standing: int) -> tuple[int, int, int, int]:
    side = voice * 2 + backs
    return (
        _BY_GROUP + side * _GROUPS + kind // _DETAILS,
        _BY_DETAIL + side * _DETAILS + kind % _DETAILS,
        _BY_KIND + side * _GROUPS * _DETAILS + kind,
        _BY_STANDING + side * STANDINGS + standing,
    )


@hot
def _adjust(calibration: np.ndarray, weight: int, error: float) -> None:
    calibration[1, weight] = _FORGETTING * calibration[1, weight] + error * error
    calibration[0, weight] += _RATE * error / math.sqrt(_STEADINESS + calibration[1, weight])
