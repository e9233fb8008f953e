"""Turns a folder's samples.tsv into summary.tsv, tables.md and SVG plots."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from . import samples, summary, tables
from .options import TRANSPORTS
from .processes import Command, finish, started
from .project import HERE, RunError

SETTING = "setting.md"


def plot(folder: Path, keys: Iterable[samples.Key]) -> None:
    measured = {(key.transport, key.test) for key in keys}
    for transport in TRANSPORTS:
        for test in tables.BY_SIZE:
            file = folder / f"{transport}-{test}.svg"
            # An earlier run's plot would pass for this one's.
            file.unlink(missing_ok=True)
            if (transport, test) not in measured:
                continue
            command: Command = ["gnuplot", "-c", HERE / "plot.gnuplot", transport, test]
            with file.open("w") as svg, started(command, svg, cwd=folder) as process:
                finish(process, command)


def write(folder: Path) -> None:
    for name in (samples.FILE, SETTING):
        if not (folder / name).is_file():
            raise RunError(f"{folder} has no {name}: name a folder from make compare")
    setting = (folder / SETTING).read_text()
    rounds = samples.read((folder / samples.FILE).read_text().splitlines())
    cells = summary.cells(rounds)
    (folder / "summary.tsv").write_text(summary.text(cells))
    (folder / "tables.md").write_text(tables.document(setting, cells))
    plot(folder, cells)
    print(tables.document(setting, cells, by_size=False))
    print(f"The tables by size and the plots are in {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="report", description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        write(parser.parse_args().folder.resolve())
    except (RunError, OSError) as error:
        sys.exit(f"report: {error}")


if __name__ == "__main__":
    main()
