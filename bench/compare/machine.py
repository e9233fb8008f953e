"""Prepares this machine for a run, and describes it."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from .processes import call, output
from .project import HERE, TARGET, TOOLS, RunError

CONGESTION = Path("/proc/sys/net/ipv4/tcp_congestion_control")
ALLOWED_CONGESTION = CONGESTION.with_name("tcp_allowed_congestion_control")


@dataclass(frozen=True)
class Machine:
    cpus: list[int]
    built: Path
    programs: Path
    # The prefix of each of conda-forge's MPIs.
    conda: dict[str, Path]


def two_cores() -> list[int]:
    allowed = ["--restrict", output(["hwloc-bind", "--get"])]
    one_per_core = ["--no-smt", "--physical-output", "--intersect", "pu", "all"]
    cpus = output(["hwloc-calc", *allowed, *one_per_core]).split(",")
    if len(cpus) < 2:
        raise RunError("only one core is allowed: widen the CPU affinity to two")
    return [int(cpu) for cpu in cpus[:2]]


def prepare() -> Machine:
    built = Path(os.environ.get("BUILT") or TARGET / "release").resolve()
    if not os.access(built / "spinwire", os.X_OK):
        raise RunError(f"there is no {built / 'spinwire'}: run make build")
    cpus = two_cores()
    programs = TARGET / "compare-programs"
    programs.mkdir(parents=True, exist_ok=True)
    cc = ("cc", "-O2", "-Wall", "-Wextra")
    call([*cc, HERE / "floor.c", "-o", programs / "floor"])
    conda = {}
    for mpi in ("openmpi", "mpich"):
        conda[mpi] = Path(output([TOOLS / "need-conda", mpi]))
        call([TOOLS / "with-mpi", mpi, *cc, HERE / "mpi.c", "-o", programs / mpi])
    return Machine(cpus, built, programs, conda)


def conda_version(prefix: Path, package: str) -> str:
    for record in prefix.glob(f"conda-meta/{package}-[0-9]*.json"):
        return f"{package} {json.loads(record.read_bytes())['version']}"
    raise RunError(f"{prefix} lacks {package}: remove it, to have it installed again")


def describe(machine: Machine, arguments: str) -> str:
    models = re.findall(r"^Model name: *(.*)", output(["lscpu"]), re.MULTILINE)
    cpus, system = len(os.sched_getaffinity(0)), os.uname()
    openmpi, mpich = machine.conda["openmpi"], machine.conda["mpich"]
    versions = (
        output([machine.built / "spinwire", "--version"]),
        conda_version(openmpi, "openmpi"),
        conda_version(mpich, "mpich"),
        conda_version(openmpi, "ucx"),
        conda_version(openmpi, "libfabric"),
    )
    debian = output(["mpiexec.openmpi", "--version"]).splitlines()[0].split()[-1]
    return (
        f"- Command: `make compare ARGS='{arguments}'`\n"
        f"- Machine: {', '.join(models)}, {cpus} CPUs, {system.sysname} {system.release}\n"
        f"- Versions: {', '.join(versions)}; the applications on Open MPI {debian}\n"
    )
