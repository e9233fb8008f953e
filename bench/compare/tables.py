"""The Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from . import stacks
from .options import TRANSPORTS
from .samples import Key
from .stacks import HPCC_OURS, HPCC_PLAIN, Role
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

    def against(self, stack: str, rivals: Sequence[str], column: Column) -> str:
        ours = self.cell(stack, column)
        peers = [cell.value for name in rivals if (cell := self.cell(name, column))]
        if ours is None or not peers:
            return "-"
        return f"**{ratio(column[0], ours.value, peers):.2f}x**"

    def table(self, columns: Sequence[Column]) -> str:
        listed = [s for s in stacks.of(self.transport) if s.role != Role.APPLICATION]
        rows = [[s.name, *(self.shown(s.name, c) for c in columns)] for s in listed]
        for ours in listed:
            if ours.role in RIVALS:
                title, roles = RIVALS[ours.role]
                rivals = [stack.name for stack in listed if stack.role in roles]
                ratios = [self.against(ours.name, rivals, each) for each in columns]
                rows.append([f"**{ours.name} against the best {title}**", *ratios])
        headings = [f"{t}, {size_name(size)}, {UNITS[t]}" for t, size in columns]
        return markdown(["", *headings], rows)

    def headline(self, sizes: Sequence[int]) -> str:
        small = 8 if 8 in sizes else sizes[0]
        large = MIB if MIB in sizes else sizes[-1]
        columns = [("latency", small), ("p99.9", 8), ("rate", small)]
        return self.table([*columns, ("bandwidth", large), ("put-rate", 8)])

    def hpcc(self, results: Mapping[str, int]) -> str:
        order = next(iter(results.values()))
        rows = (
            [each[0], self.shown(HPCC_PLAIN, each), self.shown(HPCC_OURS, each)]
            for each in results.items()
        )
        title = f"HPC Challenge, order {order}"
        return markdown([title, "Open MPI 4", "on spinwire"], rows)

    def blocks(self, by_size: bool) -> list[str]:
        keys = sorted(key for key in self.cells if key.transport == self.transport)
        if not keys:
            return []
        applications = (HPCC_PLAIN, HPCC_OURS)
        results = {key.test: key.size for key in keys if key.stack in applications}
        # Puts are timed at 8 bytes, whichever sizes were asked for.
        swept = (
            k for k in keys if k.stack not in applications and k.test != "put-rate"
        )
        sizes = sorted({key.size for key in swept})
        blocks = [f"## {self.transport}\n"]
        if sizes:
            blocks.append(self.headline(sizes))
        if results:
            blocks.append(self.hpcc(results))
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
