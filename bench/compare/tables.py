"""The Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from . import stacks
from .options import TRANSPORTS
from .samples import Key
from .stacks import Role
from .summary import Cell, ratio

LEGEND = """\
A cell is the rounds' better quartile (of twelve, the third best), then their lowest and highest. A
dash is a test that the stack does not have, or failed. Latency is half a round trip, and p99.9 is
its tail. Rate and bandwidth are one measurement: 64 messages (fewer past 1 MiB), each in its own
memory, and then a reply. `ucx_perftest` instead streams one buffer, which stays in the cache, and
waits for no reply. `fi_pingpong` gives a mean. The floor has no headers and no matching, and over
TCP writes a whole window at once.
"""
UNITS = {
    "latency": "us",
    "p99.9": "us",
    "rate": "M/s",
    "bandwidth": "GB/s",
    "put-rate": "M/s",
}
STEP = "step-"
STEPS = (
    "halo",
    "strided",
    "dot",
    "gradient",
    "transpose",
    "frontier",
    "overlap",
    "tiles",
)
BY_SIZE = ("latency", "rate", "bandwidth")
# For each of our roles: what to call its rivals, and which they are.
RIVALS = {
    Role.OURS: ("peer", (Role.PEER, Role.PEER_MPI)),
    Role.OUR_MPI: ("other MPI", (Role.PEER_MPI,)),
}
MIB = 1 << 20
# A test and a size.
Column = tuple[str, int]


def short(value: float) -> str:
    # Three digits would need an exponent from here on.
    return f"{value:.0f}" if value >= 999.5 else f"{value:.3g}"


def size_name(size: int) -> str:
    if size % MIB == 0:
        return f"{size // MIB} MiB"
    return f"{size // 1024} KiB" if size % 1024 == 0 else f"{size} B"


def heading(test: str, size: int) -> str:
    if test.startswith(STEP):
        return f"{test.removeprefix(STEP)}, us"
    return f"{test}, {size_name(size)}, {UNITS[test]}"


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(texts: Sequence[str]) -> str:
        return "|" + "".join(f" {text} |" if text else " |" for text in texts) + "\n"

    return line(headings) + "|---" * len(headings) + "|\n" + "".join(map(line, rows))


@dataclass(frozen=True)
class Section:
    """The tables of one transport."""

    transport: str
    cells: Mapping[Key, Cell]

    def cell(self, stack: str, column: Column) -> Cell | None:
        return self.cells.get(Key(self.transport, stack, *column))

    def shown(self, stack: str, column: Column) -> str:
        if (cell := self.cell(stack, column)) is None:
            return "-"
        return f"{short(cell.value)} ({short(cell.lowest)} to {short(cell.highest)})"

    def gain(self, ours: stacks.Stack, column: Column) -> float | None:
        """How many times faster than the best of its rivals."""
        rivals = [
            s for s in stacks.of(self.transport) if s.role in RIVALS[ours.role][1]
        ]
        peers = [cell.value for s in rivals if (cell := self.cell(s.name, column))]
        cell = self.cell(ours.name, column)
        return ratio(column[0], cell.value, peers) if cell and peers else None

    def table(self, columns: Sequence[Column], roles: Iterable[Role] = Role) -> str:
        listed = [s for s in stacks.of(self.transport) if s.role in roles]
        rows = [[s.name, *(self.shown(s.name, c) for c in columns)] for s in listed]
        for ours in (stack for stack in listed if stack.role in RIVALS):
            gains = [self.gain(ours, each) for each in columns]
            title = f"**{ours.name} against the best {RIVALS[ours.role][0]}**"
            rows.append([title, *(f"**{it:.2f}x**" if it else "-" for it in gains)])
        return markdown(["", *(heading(*each) for each in columns)], rows)

    def step_gains(self) -> str:
        """Those of Open MPI on spinwire, as gains.gnuplot reads them."""
        ours = next(s for s in stacks.of(self.transport) if s.role == Role.OUR_MPI)
        gains = {name: self.gain(ours, (STEP + name, 0)) for name in STEPS}
        return "".join(
            f"{self.transport}\t{n}\t{it}\n" for n, it in gains.items() if it
        )

    def headline(self, sizes: Sequence[int]) -> str:
        small = 8 if 8 in sizes else sizes[0]
        large = MIB if MIB in sizes else sizes[-1]
        columns = [("latency", small), ("p99.9", 8), ("rate", small)]
        return self.table([*columns, ("bandwidth", large), ("put-rate", 8)])

    def blocks(self, by_size: bool) -> list[str]:
        keys = sorted(key for key in self.cells if key.transport == self.transport)
        if not keys:
            return []
        # Puts are timed at 8 bytes and steps at none, whichever sizes were asked for.
        sizes = sorted({k.size for k in keys if k.size and k.test != "put-rate"})
        blocks = [f"## {self.transport}\n"]
        if sizes:
            blocks.append(self.headline(sizes))
        if any(key.test.startswith(STEP) for key in keys):
            steps = [(STEP + name, 0) for name in STEPS]
            blocks.append(self.table(steps, (Role.PEER_MPI, Role.OUR_MPI)))
        if sizes and by_size:
            for test in BY_SIZE:
                blocks.append(f"### {test} by size\n")
                blocks.append(self.table([(test, size) for size in sizes]))
        return blocks


def document(setting: str, cells: Mapping[Key, Cell], by_size: bool = True) -> str:
    blocks = ["# spinwire and its peers\n", setting, LEGEND]
    for transport in TRANSPORTS:
        blocks += Section(transport, cells).blocks(by_size)
    return "\n".join(blocks)
