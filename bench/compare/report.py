"""Turns a folder's samples.tsv into summary.tsv, tables.md and SVG plots."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from . import applications, samples, summary, tables
from .options import TRANSPORTS
from .processes import Command, finish, started
from .project import HERE, RunError

SETTING, STEP_GAINS = "setting.md", "steps.tsv"
GAINS = {
    STEP_GAINS: "Steps of jobs: Open MPI on spinwire against the best other MPI",
    applications.GAINS: "Applications, start to exit: spinwire against plain Open MPI",
}


def draw(file: Path, script: str, *arguments: str) -> None:
    command: Command = ["gnuplot", "-c", HERE / script, *arguments]
    with file.open("w") as svg, started(command, svg, cwd=file.parent) as process:
        finish(process, command)


def plot(folder: Path, keys: Iterable[samples.Key]) -> None:
    measured = {(key.transport, key.test) for key in keys}
    for transport in TRANSPORTS:
        for test in tables.BY_SIZE:
            file = folder / f"{transport}-{test}.svg"
            # An earlier run's plot would pass for this one's.
            file.unlink(missing_ok=True)
            if (transport, test) in measured:
                draw(file, "plot.gnuplot", transport, test)
    for name, title in GAINS.items():
        gains = folder / name
        gains.with_suffix(".svg").unlink(missing_ok=True)
        if gains.is_file() and gains.read_text():
            draw(gains.with_suffix(".svg"), "gains.gnuplot", name, title)


def write(folder: Path) -> None:
    for name in (samples.FILE, SETTING):
        if not (folder / name).is_file():
            raise RunError(f"{folder} has no {name}: name a folder from make compare")
    setting = (folder / SETTING).read_text()
    rounds = samples.read((folder / samples.FILE).read_text().splitlines())
    cells = summary.cells(rounds)
    (folder / "summary.tsv").write_text(summary.text(cells))
    steps = (tables.Section(name, cells).step_gains() for name in TRANSPORTS)
    (folder / STEP_GAINS).write_text("".join(steps))
    table = folder / applications.TABLE
    ending = f"\n## applications\n\n{table.read_text()}" if table.is_file() else ""
    (folder / "tables.md").write_text(tables.document(setting, cells) + ending)
    plot(folder, cells)
    print(tables.document(setting, cells, by_size=False) + ending)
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
