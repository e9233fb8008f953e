"""The raw figures: a line for each transport, stack, test, size and round."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .parsing import Figure
from .project import RunError

FILE = "samples.tsv"


class Key(NamedTuple):
    transport: str
    stack: str
    test: str
    size: int

    def line(self, *values: float) -> str:
        return "\t".join([*map(str, self), *(f"{each:.6g}" for each in values)]) + "\n"


def text(transport: str, stack: str, figures: Iterable[Figure]) -> str:
    lines = []
    for test, size, value in figures:
        lines.append(Key(transport, stack, test, size).line(value))
        if test == "rate":
            gigabytes = value * size / 1000
            lines.append(Key(transport, stack, "bandwidth", size).line(gigabytes))
    return "".join(lines)


def read(lines: Iterable[str]) -> dict[Key, list[float]]:
    rounds = defaultdict(list)
    for number, line in enumerate(lines, 1):
        try:
            transport, stack, test, size, value = line.split("\t")
            if int(size) < 0 or not 0 < float(value) < math.inf:
                raise ValueError(line)
        except ValueError as error:
            raise RunError(
                f"line {number} of {FILE} is not a transport, stack, test, size and "
                "positive value between tabs: mend or remove it"
            ) from error
        rounds[Key(transport, stack, test, int(size))].append(float(value))
    return dict(rounds)
