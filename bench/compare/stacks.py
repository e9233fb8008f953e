"""The stacks and their commands. They run inside tools/isolated, in `job.programs`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from . import parsing, witness
from .job import Job
from .options import WIDEST, window
from .parsing import Figure
from .processes import Command, call, finish, lines, pair, started
from .project import TOOLS, RunError

UCX_PORT, FI_PINGPONG_PORT = 13337, 47592
# Or MPICH would use its own shared memory.
NO_LOCAL = "MPIR_CVAR_NOLOCAL=1"
# Prints "TEST SIZE VALUE" lines, as timing.h does.
Measure = Callable[[Job], None]


class Role(Enum):
    FLOOR = auto()
    OURS = auto()
    OUR_MPI = auto()
    PEER = auto()
    PEER_MPI = auto()


@dataclass(frozen=True)
class Stack:
    name: str
    role: Role
    measure: Measure


def environment(transport: str) -> dict[str, str]:
    """What every stack gets."""
    ucx = "tcp" if transport == "tcp" else "sm"
    return {"SPINWIRE_TRANSPORTS": transport, "UCX_TLS": f"{ucx},self"}


def show(figures: Iterable[Figure]) -> None:
    for figure in figures:
        # The watchdog may end this process at any time.
        print(figure, flush=True)


def floor(job: Job) -> None:
    program = f"{job.programs}/floor"
    call([program, job.transport, *map(str, job.cpus), *job.timing_arguments()])


def spinwire(job: Job) -> None:
    def bench(test: str, size: int, *more: str) -> Iterator[str]:
        command = [f"{job.built}/spinwire", "bench", test, "--transport", job.transport]
        return lines([*command, "--size", str(size), *more, "--json"])

    timed = ("--time", f"{job.milliseconds}ms")
    for size in job.sizes:
        show(parsing.spinwire(bench("latency", size, *timed)))
        rate = bench("rate", size, "--window", str(window(size)), *timed)
        show(parsing.spinwire(rate))
        if size == 8:
            # A quarter of the time goes to the tail, which is then as long as timing.h's.
            show(parsing.spinwire(bench("latency", 8, "--time", "800ms"), "p99.9"))
    # MPI_Win_create exposes the caller's own memory too.
    puts = bench("put-rate", 8, "--window", str(WIDEST), *timed, "--registered")
    show(parsing.spinwire(puts))


def ucx_batch(job: Job) -> str:
    text = ""
    for size in job.sizes:
        count = job.iterations(size, 1 if job.transport == "shm" else 10)
        shape = f"-s {size} -n {count} -w {1 + count // 10}"
        text += f"latency:{size} -t tag_lat {shape}\n"
        text += f"rate:{size} -t tag_bw {shape} -O {window(size)}\n"
    return text


def ucx_perftest(job: Job) -> None:
    Path("ucx-batch").write_text(ucx_batch(job))
    command = [f"{job.conda}/bin/ucx_perftest", "-p", str(UCX_PORT)]
    command += ["-b", "ucx-batch", "-f", "-v"]
    show(parsing.ucx_perftest(pair(command, UCX_PORT, job.cpus)))


def fi_pingpong(job: Job) -> None:
    for size in job.sizes:
        # It has no warm-up, so it gets longer.
        count = job.iterations(size, 1 if job.transport == "shm" else 5)
        # Debian has the program, and conda-forge the newer library.
        command = ["env", f"LD_LIBRARY_PATH={job.conda}/lib", "fi_pingpong"]
        command += ["-p", job.transport, "-e", "rdm", "-m", "tagged"]
        command += ["-S", str(size), "-I", str(count)]
        show(parsing.fi_pingpong(pair(command, FI_PINGPONG_PORT, job.cpus), size))


def mca(**parameters: str) -> list[str]:
    return [f"OMPI_MCA_{name}={value}" for name, value in parameters.items()]


def two_ranks(mpi: str, *command: str) -> Command:
    return [TOOLS / "with-mpi", mpi, "pinned", "2", *command]


def mpi_program(job: Job, mpi: str) -> Command:
    return two_ranks(mpi, f"{job.programs}/{mpi}", *job.timing_arguments())


def mpi_alone(mpi: str, *variables: str) -> Measure:
    def measure(job: Job) -> None:
        call(["env", *variables, *mpi_program(job, mpi)])

    return measure


def call_on_spinwire(job: Job, command: Command, *variables: str) -> Iterator[str]:
    """Yields a job's lines, even if it then failed, but only if a rank used spinwire."""
    seen, figures = witness.fresh(Path()), Path("figures")
    prefix = ["env", *variables, f"{witness.VARIABLE}={seen}"]
    command = [*prefix, f"{job.built}/spinwire", "exec", *command]
    with figures.open("w") as stdout, started(command, stdout) as process:
        process.wait()
    if not witness.saw_a_rank(seen):
        raise RunError("no rank used spinwire: see `spinwire info`, and run make build")
    yield from figures.read_text(errors="replace").splitlines()
    finish(process, command)


def mpi_on_spinwire(mpi: str, *variables: str) -> Measure:
    def measure(job: Job) -> None:
        show(parsing.timing(call_on_spinwire(job, mpi_program(job, mpi), *variables)))

    return measure


def peer_mpis(transport: str) -> dict[str, tuple[str, list[str]]]:
    """Each one's MPI, and the variables that choose its transport."""
    tcp = transport == "tcp"
    ob1 = mca(pml="ob1", osc="rdma", btl="self,tcp" if tcp else "self,sm")
    ucx = mca(pml="ucx", osc="ucx", btl="self")
    ucx += mca(pml_ucx_tls="any", pml_ucx_devices="any")
    ofi = mca(pml="cm", mtl="ofi", btl="self", opal_common_ofi_provider_include="tcp")
    # The tcp provider has no atomics, so MPI_Win_create would crash.
    ofi += ["NO_PUTS=1"]
    mpich_ofi = ["MPIR_CVAR_CH4_NETMOD=ofi", NO_LOCAL, f"FI_PROVIDER={transport}"]
    peers = {"Open MPI": ("openmpi", ob1), "Open MPI on UCX": ("openmpi", ucx)}
    # Open MPI refuses libfabric's shm provider, and MPICH has no TCP of its own.
    if tcp:
        peers["Open MPI on libfabric"] = ("openmpi", ofi)
    else:
        peers["MPICH"] = ("mpich", [])
    peers["MPICH on libfabric"] = ("mpich", mpich_ofi)
    return peers


def of(transport: str) -> list[Stack]:
    """A transport's stacks, in the order in which they run and are shown."""
    return [
        Stack("floor", Role.FLOOR, floor),
        Stack("spinwire", Role.OURS, spinwire),
        Stack("ucx_perftest", Role.PEER, ucx_perftest),
        Stack("fi_pingpong", Role.PEER, fi_pingpong),
        *(
            Stack(name, Role.PEER_MPI, mpi_alone(mpi, *variables))
            for name, (mpi, variables) in peer_mpis(transport).items()
        ),
        Stack("Open MPI on spinwire", Role.OUR_MPI, mpi_on_spinwire("openmpi")),
        Stack("MPICH on spinwire", Role.OUR_MPI, mpi_on_spinwire("mpich", NO_LOCAL)),
    ]
