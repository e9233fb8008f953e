import tempfile
from dataclasses import replace
from pathlib import Path

from ..job import Job

JOB = Job(
    transport="tcp",
    stack="floor",
    sizes=[8, 8 << 20],
    milliseconds=30,
    congestion="reno",
    cpus=[2, 4],
    built="/built",
    programs="/programs",
    conda="/conda",
)


def job(**changes):
    return replace(JOB, **changes)


def folder(test):
    return Path(test.enterContext(tempfile.TemporaryDirectory()))
