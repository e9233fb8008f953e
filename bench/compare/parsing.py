"""Turns each stack's output into figures."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .project import RunError


class Figure(NamedTuple):
    """Latencies are in microseconds, and rates in millions of messages a second."""

    test: str
    size: int
    value: float

    def __str__(self) -> str:
        return f"{self.test} {self.size} {self.value}"


def figure(test: str, size: str, value: str, per: float = 1) -> Iterator[Figure]:
    """Nothing for a heading or a warning, or for the 0 or -1 of a skipped test."""
    try:
        found = Figure(test, int(size), float(value) / per)
    except ValueError:
        return
    if found.size >= 0 and 0 < found.value < math.inf:
        yield found


def timing(lines: Iterable[str]) -> Iterator[Figure]:
    """The "TEST SIZE VALUE" lines of timing.h, which a Figure also prints."""
    for line in lines:
        match line.split():
            case [test, size, value]:
                yield from figure(test, size, value)


def spinwire(lines: Iterable[str], statistic: str = "median") -> Iterator[Figure]:
    """`spinwire bench --json`. Any statistic but the median is a test of its own."""
    for line in lines:
        try:
            row = json.loads(line)
            test = row["test"] if statistic == "median" else statistic
            yield from figure(test, str(row["size"]), str(row[statistic]))
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(
                f"spinwire bench gave no {statistic} in {line.strip()!r}: "
                "run make build, and check BUILT"
            ) from error


def ucx_perftest(lines: Iterable[str]) -> Iterator[Figure]:
    """The CSV of a batch whose tests are named TEST:SIZE."""
    for line in lines:
        # Name, iterations, median latency, ..., overall messages a second.
        match line.split(","):
            case [name, _, latency, *_, rate]:
                test, _, size = name.strip().partition(":")
                if test == "rate":
                    yield from figure(test, size, rate, per=1e6)
                else:
                    yield from figure(test, size, latency)


def fi_pingpong(lines: Iterable[str], size: int) -> Iterator[Figure]:
    """The caller gives the size, which the program rounds."""
    for line in lines:
        # The seventh column is the mean time of a transfer.
        match line.split():
            case [_, _, _, _, _, _, mean, _]:
                yield from figure("latency", str(size), mean)
