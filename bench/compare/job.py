"""One measurement of one stack, in a form that can enter a network namespace."""

import json
from dataclasses import asdict, dataclass

from .options import window


@dataclass(frozen=True)
class Job:
    transport: str
    stack: str
    sizes: list[int]
    milliseconds: int
    congestion: str
    cpus: list[int]
    # The folders of spinwire, of the compiled C, and of conda-forge's Open MPI.
    built: str
    programs: str
    conda: str

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def decode(text: str) -> "Job":
        return Job(**json.loads(text))

    def timing_arguments(self) -> list[str]:
        """What the programs built on timing.h take."""
        shapes = [f"{size}:{window(size)}" for size in self.sizes]
        return [str(self.milliseconds), *shapes]

    def iterations(self, size: int, microseconds: int) -> int:
        """About as many as fill the time, for the tools that take a count.

        Each is taken to cost `microseconds`, and one more for each 3000 bytes.
        """
        return 3 + self.milliseconds * 1000 // (microseconds + size // 3000)
