import io
import unittest
from contextlib import chdir, redirect_stdout
from unittest import mock

from .. import stacks
from ..job import Job
from ..project import TOOLS, RunError
from .support import folder, job


def measure(each):
    by_name = {stack.name: stack for stack in stacks.of(each.transport)}
    by_name[each.stack].measure(each)


class CommandsTest(unittest.TestCase):
    def command(self, **changes):
        with mock.patch.object(stacks, "call") as call:
            measure(job(**changes))
        return " ".join(map(str, call.call_args.args[0]))

    def test_a_job_survives_the_command_line(self):
        self.assertEqual(Job.decode(job().encode()), job())

    def test_the_floor(self):
        self.assertEqual(self.command(), "/programs/floor tcp 2 4 30 8:64 8388608:8")

    def test_open_mpi_is_held_to_the_transport(self):
        for transport, btl in (("tcp", "tcp"), ("shm", "sm")):
            self.assertEqual(
                self.command(stack="Open MPI", transport=transport),
                f"env OMPI_MCA_pml=ob1 OMPI_MCA_osc=rdma OMPI_MCA_btl=self,{btl} "
                f"{TOOLS}/with-mpi openmpi pinned 2 /programs/openmpi 30 8:64 8388608:8",
            )

    def test_ucx_counts_fill_the_time(self):
        # 30 ms at 10 us each, and at 10 + 2796 us each; and three more.
        self.assertEqual(
            stacks.ucx_batch(job()),
            "latency:8 -t tag_lat -s 8 -n 3003 -w 301\n"
            "rate:8 -t tag_bw -s 8 -n 3003 -w 301 -O 64\n"
            "latency:8388608 -t tag_lat -s 8388608 -n 13 -w 2\n"
            "rate:8388608 -t tag_bw -s 8388608 -n 13 -w 2 -O 8\n",
        )


class WitnessTest(unittest.TestCase):
    def setUp(self):
        self.built = folder(self)
        self.enterContext(chdir(self.built))
        self.printed = self.enterContext(redirect_stdout(io.StringIO()))

    def run_job(self, witness, status):
        program = self.built / "spinwire"
        program.write_text(
            f'#!/bin/sh\necho {witness} >>"$SPINWIRE_EXEC_WITNESS"\n'
            f"echo latency 8 1.5\nexit {status}\n"
        )
        program.chmod(0o755)
        measure(job(stack="MPICH on spinwire", built=str(self.built)))

    def test_figures_count_only_when_a_rank_of_this_job_used_spinwire(self):
        self.run_job("4321", 0)
        with self.assertRaisesRegex(RunError, "no rank used spinwire"):
            self.run_job("explained", 0)
        self.assertEqual(self.printed.getvalue(), "latency 8 1.5\n")

    def test_a_failed_job_keeps_its_figures(self):
        with self.assertRaisesRegex(RunError, "status 3"):
            self.run_job("4321", 3)
        self.assertEqual(self.printed.getvalue(), "latency 8 1.5\n")
