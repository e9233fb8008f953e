"""Runs the stacks in turn, each in its own network namespace and under a watchdog."""

import sys
import time
from pathlib import Path

from . import parsing, samples, stacks
from .job import Job
from .machine import Machine
from .options import Options
from .processes import Command, pinned, started
from .project import ROOT, TOOLS, RunError

TIMED_OUT = 124


def jobs(options: Options, machine: Machine) -> list[Job]:
    """One round."""
    return [
        Job(
            transport=transport,
            stack=stack.name,
            sizes=options.sizes,
            milliseconds=options.milliseconds,
            congestion=options.congestion,
            cpus=machine.cpus,
            built=str(machine.built),
            programs=str(machine.programs),
            conda=str(machine.conda["openmpi"]),
        )
        for transport in options.transports
        for stack in stacks.of(transport)
        if options.stacks.search(stack.name)
    ]


def seconds_allowed(job: Job) -> int:
    return 30 + (len(job.sizes) + 4) * (1 + job.milliseconds // 50)


def command(job: Job) -> Command:
    watchdog = ["timeout", "--kill-after=2", str(seconds_allowed(job))]
    worker = [sys.executable, "-m", f"{__package__}.worker", job.encode()]
    return [*watchdog, TOOLS / "isolated", *pinned(job.cpus, worker)]


def measure(job: Job, turn: int, out: Path) -> int:
    """Returns the status. A run that fails or hangs keeps the figures that it printed."""
    printed = Path(job.programs) / "printed"
    with (out / "log").open("a") as log, printed.open("w") as stdout:
        print(f"== round {turn}, {job.transport}, {job.stack}", file=log, flush=True)
        with started(command(job), stdout, log, ROOT) as process:
            status = process.wait()
    figures = parsing.timing(printed.read_text(errors="replace").splitlines())
    with (out / samples.FILE).open("a") as file:
        file.write(samples.text(job.transport, job.stack, figures))
    return status


def run(each_round: list[Job], rounds: int, out: Path) -> None:
    for name in (samples.FILE, "log"):
        (out / name).write_text("")
    for turn in range(1, rounds + 1):
        for job in each_round:
            began = time.monotonic()
            status = measure(job, turn, out)
            note = f"{time.monotonic() - began:.0f} s"
            if status:
                why = (
                    "timed out"
                    if status == TIMED_OUT
                    else f"ended with status {status}"
                )
                note += f", {why}: see {out / 'log'}"
            name = f"round {turn} of {rounds}, {job.transport}, {job.stack}"
            print(f"{name}: {note}", file=sys.stderr)
    if not (out / samples.FILE).read_text():
        raise RunError(f"nothing was measured: see {out / 'log'}")
