"""How often a kind of guess turns out right, learnt while the job runs."""

from typing import NamedTuple

import numba
import numpy as np

_PRIOR_WEIGHT = 6.0  # in guesses
_MEMORY = 2000.0  # counts are halved at this many, so that they follow the data


class Calibration(NamedTuple):
    """Kinds of guess come in groups. A rare kind leans on its group, and a rare group on its prior."""

    priors: np.ndarray  # [groups]
    groups: np.ndarray  # [groups, 2] hits and trials
    kinds: np.ndarray  # [groups * kinds in a group, 2]


def new_calibration(priors: np.ndarray, kinds_in_group: int) -> Calibration:
    return Calibration(priors, np.zeros((len(priors), 2)), np.zeros((len(priors) * kinds_in_group, 2)))


@numba.njit(cache=True, inline="always")
def chance_of(calibration: Calibration, kind: int) -> float:
    priors, groups, kinds = calibration
    group = kind // (len(kinds) // len(groups))
    usual = (groups[group, 0] + _PRIOR_WEIGHT * priors[group]) / (groups[group, 1] + _PRIOR_WEIGHT)
    return (kinds[kind, 0] + _PRIOR_WEIGHT * usual) / (kinds[kind, 1] + _PRIOR_WEIGHT)


@numba.njit(cache=True, inline="always")
def record(calibration: Calibration, kind: int, hit: bool) -> None:
    _, groups, kinds = calibration
    _count(groups, kind // (len(kinds) // len(groups)), hit)
    _count(kinds, kind, hit)


@numba.njit(cache=True, inline="always")
def _count(table: np.ndarray, at: int, hit: bool) -> None:
    keep = 0.5 if table[at, 1] >= _MEMORY else 1.0
    table[at, 0] = table[at, 0] * keep + hit
    table[at, 1] = table[at, 1] * keep + 1
