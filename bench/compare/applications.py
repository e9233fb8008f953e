"""Has bench/apps/run time real applications, and keeps its table and its ratios."""

from pathlib import Path

from .options import Options
from .processes import Command, call
from .project import HERE

TABLE, GAINS = "applications.md", "applications.tsv"


def command(options: Options, built: Path) -> Command:
    # A round of them takes as long as two of the stacks.
    rounds = (options.rounds + 1) // 2
    return [
        *(HERE.parent / "apps/run", "--spinwire", built / "spinwire"),
        *("--rounds", str(rounds), "--gains", options.out / GAINS),
        *(["--hpcc", str(options.hpcc)] if options.hpcc else []),
        *(f"--transport={name}" for name in options.transports),
        *(f"--only={name}" for name in options.applications),
    ]


def run(options: Options, built: Path) -> None:
    # An earlier run's figures would pass for this one's.
    for name in (TABLE, GAINS):
        (options.out / name).unlink(missing_ok=True)
    if options.applications:
        with (options.out / TABLE).open("w") as table:
            call(command(options, built), table)
