"""Starts programs, and leaves none behind."""

import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .project import RunError

Command = Sequence[str | Path]
STDERR = 2


@contextmanager
def started(
    command: Command,
    stdout: IO[str] | int | None = None,
    stderr: IO[str] | None = None,
    cwd: Path | None = None,
) -> Iterator["subprocess.Popen[str]"]:
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            cwd=cwd,
            errors="replace",
        )
    except OSError as error:
        raise RunError(
            f"cannot start {command[0]}: {error.strerror}; "
            "make compare installs what it needs"
        ) from error
    with process:
        try:
            yield process
        finally:
            # Not SIGKILL, which `timeout` and the MPI launchers could not pass on.
            process.terminate()


def finish(process: "subprocess.Popen[str]", command: Command) -> None:
    if status := process.wait():
        text = shlex.join(map(str, command))
        raise RunError(f"{text} ended with status {status}: see its messages above")


def call(command: Command, stdout: IO[str] | int | None = None) -> None:
    with started(command, stdout) as process:
        finish(process, command)


def lines(command: Command) -> Iterator[str]:
    """Yields each line as it comes, so that a later failure does not lose it."""
    with started(command, subprocess.PIPE) as process:
        yield from process.stdout or ()
        finish(process, command)


def output(command: Command) -> str:
    return "".join(lines(command)).strip()


def pinned(cpus: Sequence[int], command: Command) -> Command:
    return ["taskset", "-c", ",".join(map(str, cpus)), *command]


def pair(command: Command, port: int, cpus: Sequence[int]) -> Iterator[str]:
    """Starts a server and then its client, a CPU each, and yields the client's lines."""
    with started(pinned([cpus[1]], command), STDERR) as server:
        while not output(["ss", "-Hltn", f"sport = {port}"]):
            if server.poll() is not None:
                raise RunError(
                    f"the server ended before it listened on port {port}: "
                    "see its messages above"
                )
            time.sleep(0.005)
        yield from lines(pinned([cpus[0]], [*command, "127.0.0.1"]))
        finish(server, command)
