"""The input and the output of HPC Challenge."""

import re
import subprocess
from pathlib import Path

from .project import TOOLS, RunError

OUTPUT = "hpccoutf.txt"


def prepare(folder: Path, order: int) -> None:
    # It appends, so an earlier run's success could pass for this one's.
    (folder / OUTPUT).unlink(missing_ok=True)
    text = subprocess.check_output([TOOLS / "hpcc-input", str(order)])
    (folder / "hpccinf.txt").write_bytes(text)


def summary(output: str) -> dict[str, str]:
    """The KEY=VALUE lines of a run that passed its own checks."""
    values = dict(re.findall(r"^(\w+)=(\S+)$", output, re.MULTILINE))
    if values.get("Success") != "1":
        raise RunError(
            f"HPC Challenge's own checks failed: look for FAILED in {OUTPUT}"
        )
    return values
