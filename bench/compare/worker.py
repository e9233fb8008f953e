"""Measures one job. Only `rounds` starts it, inside tools/isolated."""

import os
import sys

from . import stacks
from .job import Job
from .machine import CONGESTION
from .project import RunError


def main() -> None:
    job = Job.decode(sys.argv[1])
    stack = next(each for each in stacks.of(job.transport) if each.name == job.stack)
    os.environ.update(stacks.environment(job.transport))
    try:
        os.chdir(job.programs)
        # The setting belongs to the network namespace, so the machine keeps its own.
        CONGESTION.write_text(job.congestion)
        stack.measure(job)
    except (RunError, OSError) as error:
        sys.exit(f"compare: {error}")


if __name__ == "__main__":
    main()
