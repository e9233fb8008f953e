"""The command line."""

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from .project import TARGET

TRANSPORTS = ("tcp", "shm")
APPLICATIONS = ("lammps", "hpcc", "gromacs", "nwchem")
# The limits of timing.h.
MOST_IN_FLIGHT, WIDEST = 64 << 20, 64


@dataclass(frozen=True)
class Options:
    rounds: int
    transports: list[str]
    sizes: list[int]
    milliseconds: int
    applications: list[str]
    hpcc: int
    congestion: str
    stacks: re.Pattern[str]
    out: Path
    # What the tables quote, so that a reader can repeat the run.
    arguments: str


def window(size: int) -> int:
    return min(WIDEST, MOST_IN_FLIGHT // size)


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def read_count(option: str, text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,4}", text):
        raise ValueError(f"{option} takes a number from 1 to 99999")
    return int(text)


def read_order(text: str) -> int:
    if not re.fullmatch(r"0|[1-9][0-9]{2,4}", text):
        raise ValueError("--hpcc takes 0, or an order from 100 to 99999")
    return int(text)


def read_transports(text: str) -> list[str]:
    names = words(text.lower())
    if not names or not set(names) <= set(TRANSPORTS):
        raise ValueError("--transports takes tcp, shm or both")
    return names


def read_applications(text: str, hpcc: int) -> list[str]:
    names = words(text.lower())
    if names != ["none"] and not (names and set(names) <= set(APPLICATIONS)):
        raise ValueError(
            f"--applications takes none, or some of: {' '.join(APPLICATIONS)}"
        )
    return [name for name in APPLICATIONS if name in names and (hpcc or name != "hpcc")]


def read_size(text: str) -> int:
    size = 0
    if match := re.fullmatch(r"(\d+|\d*\.\d+(?=[KMG]))([KMG]?)I?B?", text.upper()):
        power = ("", "K", "M", "G").index(match[2])
        size = math.ceil(Fraction(match[1]) * 1024**power)
    if not 1 <= size <= MOST_IN_FLIGHT:
        raise ValueError(f"--sizes: {text} is not a size from 1 to 64M")
    return size


def read_sizes(text: str) -> list[int]:
    if not words(text):
        raise ValueError("--sizes needs at least one size")
    return [read_size(word) for word in words(text)]


def read_congestion(text: str, allowed: Sequence[str]) -> str:
    if text not in allowed:
        raise ValueError(f"--congestion takes one of: {' '.join(allowed)}")
    return text


def read_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"--stacks takes a regular expression: {error}") from error


def parse(arguments: Sequence[str], congestion: str, allowed: Sequence[str]) -> Options:
    """`congestion` is the system's congestion control, and `allowed` its choices."""
    parser = argparse.ArgumentParser(
        prog="compare",
        description="Times spinwire, the floor and the peers in interleaved rounds, "
        "and writes tables and plots. Nothing else should run meanwhile.",
        epilog="BUILT names the folder with spinwire and its provider (target/release).",
        allow_abbrev=False,
    )

    def add(name: str, value: str, default: str, text: str) -> None:
        text += " (%(default)s)"
        parser.add_argument(f"--{name}", metavar=value, default=default, help=text)

    sizes = "1,8,64,512,2K,8K,32K,128K,1M,8M,64M"
    add("rounds", "N", "12", "how often each stack is measured")
    add("transports", "LIST", "tcp,shm", "tcp, shm or both")
    add("sizes", "LIST", sizes, "from 1 to 64M, such as 8,4K,1M")
    add("milliseconds", "N", "30", "spent on each figure in each round")
    add("applications", "LIST", ",".join(APPLICATIONS), "those to time, or none")
    add("hpcc", "ORDER", "1000", "of HPC Challenge's matrix, or 0 to leave it out")
    add("congestion", "NAME", congestion, "the TCP congestion control of every stack")
    add("stacks", "PATTERN", ".", "only the stacks that match this regular expression")
    add("out", "FOLDER", str(TARGET / "compare"), "for the results")
    given = vars(parser.parse_args(arguments))
    quoted = ("rounds", "transports", "sizes", "milliseconds", "congestion")
    try:
        hpcc = read_order(given["hpcc"])
        return Options(
            rounds=read_count("--rounds", given["rounds"]),
            transports=read_transports(given["transports"]),
            sizes=read_sizes(given["sizes"]),
            milliseconds=read_count("--milliseconds", given["milliseconds"]),
            applications=read_applications(given["applications"], hpcc),
            hpcc=hpcc,
            congestion=read_congestion(given["congestion"], allowed),
            stacks=read_pattern(given["stacks"]),
            out=Path(given["out"]).resolve(),
            arguments=" ".join(f"--{name} {given[name]}" for name in quoted),
        )
    except ValueError as error:
        parser.error(str(error))
