"""The statistics: a cell from the rounds, and a ratio from the cells."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .samples import Key


class Cell(NamedTuple):
    value: float
    lowest: float
    highest: float
    rounds: int


def is_time(test: str) -> bool:
    return re.search(r"latency|p99|^step-", test) is not None


def cell(test: str, values: Sequence[float]) -> Cell:
    """The better quartile.

    A host that moves its guest's cores apart splits the rounds in two, and a median
    falls either way.
    """
    best_first = sorted(values, reverse=not is_time(test))
    quartile = best_first[(len(values) - 1) // 4]
    return Cell(quartile, min(values), max(values), len(values))


def cells(rounds: Mapping[Key, Sequence[float]]) -> dict[Key, Cell]:
    return {key: cell(key.test, rounds[key]) for key in sorted(rounds)}


def ratio(test: str, ours: float, peers: Sequence[float]) -> float:
    """How many times faster than the best peer."""
    return min(peers) / ours if is_time(test) else ours / max(peers)


def text(summary: Mapping[Key, Cell]) -> str:
    """summary.tsv, which plot.gnuplot reads."""
    return "".join(key.line(*each) for key, each in summary.items())
