"""Measures, and then reports."""

import os
import signal
import sys

from . import applications, machine, options, report, rounds
from .project import RunError


def compare() -> None:
    congestion = machine.CONGESTION.read_text().strip()
    allowed = machine.ALLOWED_CONGESTION.read_text().split()
    chosen = options.parse(sys.argv[1:], congestion, allowed)
    prepared = machine.prepare()
    jobs = rounds.jobs(chosen, prepared)
    if not jobs:
        raise RunError("--stacks matches no stack: try a name such as 'Open MPI'")
    setting = machine.describe(prepared, chosen.arguments)
    chosen.out.mkdir(parents=True, exist_ok=True)
    (chosen.out / report.SETTING).write_text(setting)
    rounds.run(jobs, chosen.rounds, chosen.out)
    applications.run(chosen, prepared.built)
    report.write(chosen.out)


def main() -> None:
    # Other programs' words and decimal points are parsed.
    os.environ["LC_ALL"] = "C"
    # `timeout` has a process group of its own, so only unwinding ends a running job.
    for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(each) != signal.SIG_IGN:
            signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        compare()
    except (RunError, OSError) as error:
        print(f"compare: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
