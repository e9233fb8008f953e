"""Tells whether an MPI job used spinwire, since MPI falls back without a word."""

from pathlib import Path

VARIABLE = "SPINWIRE_EXEC_WITNESS"


def fresh(folder: Path) -> Path:
    """An empty file for VARIABLE to name."""
    file = folder / "witness"
    file.write_text("")
    return file


def saw_a_rank(file: Path) -> bool:
    """A rank that uses spinwire writes its process id."""
    return any(line[:1].isdigit() for line in file.read_text().splitlines())
