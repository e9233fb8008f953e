import io
import unittest
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from .. import applications, options, processes, report, rounds
from ..machine import Machine
from ..project import TOOLS, RunError
from .support import folder, job


def chosen(*arguments):
    machine = Machine([0, 1], Path(), Path(), {"openmpi": Path()})
    jobs = rounds.jobs(options.parse(arguments, "reno", ["reno"]), machine)
    return [f"{each.transport} {each.stack}" for each in jobs]


class PlanTest(unittest.TestCase):
    def test_the_pattern_matches_anywhere_in_a_name(self):
        self.assertEqual(
            chosen("--stacks", "UCX|^MPICH$", "--transports", "shm,tcp"),
            ["shm Open MPI on UCX", "shm MPICH", "tcp Open MPI on UCX"],
        )

    def test_order_0_leaves_hpc_challenge_out(self):
        given = options.parse(
            ["--hpcc=0", "--applications=NWChem,hpcc"], "reno", ["reno"]
        )
        self.assertEqual(
            applications.command(given, Path())[-3:],
            ["--transport=tcp", "--transport=shm", "--only=nwchem"],
        )

    def test_every_job_is_watched_isolated_and_pinned(self):
        self.assertEqual(
            rounds.command(job(milliseconds=100))[:7],
            ["timeout", "--kill-after=2", "48", TOOLS / "isolated"]
            + ["taskset", "-c", "2,4"],
        )


class FailureTest(unittest.TestCase):
    def setUp(self):
        self.out = folder(self)
        self.said = self.enterContext(redirect_stderr(io.StringIO()))

    def run_scripts(self, scripts, count=1):
        jobs = [job(stack=name, programs=str(self.out)) for name in scripts]
        with mock.patch.object(
            rounds, "command", lambda each: ["sh", "-c", scripts[each.stack]]
        ):
            rounds.run(jobs, count, self.out)

    def test_failed_runs_keep_their_figures_and_the_rounds_go_on(self):
        scripts = {
            "a": "echo latency 8 1; echo broken >&2; exit 3",
            "b": "exit 124",
            "c": "echo latency 8 2",
        }
        self.run_scripts(scripts, 2)
        self.assertEqual(
            (self.out / "samples.tsv").read_text(),
            "tcp\ta\tlatency\t8\t1\ntcp\tc\tlatency\t8\t2\n" * 2,
        )
        self.assertIn("== round 2, tcp, a\nbroken\n", (self.out / "log").read_text())
        self.assertRegex(self.said.getvalue(), r"a: \d+ s, ended with status 3: see")
        self.assertRegex(self.said.getvalue(), r"b: \d+ s, timed out: see")

    def test_an_earlier_run_does_not_pass_for_one_that_measured_nothing(self):
        self.run_scripts({"a": "echo latency 8 1"})
        with self.assertRaisesRegex(RunError, "nothing was measured"):
            self.run_scripts({"a": "exit 1"})

    def test_a_missing_program_is_named(self):
        with self.assertRaisesRegex(RunError, "cannot start .*absent"):
            processes.call([self.out / "absent"])

    def test_an_error_ends_a_running_program(self):
        with self.assertRaises(RunError), processes.started(["sleep", "60"]) as process:
            raise RunError
        self.assertEqual(process.returncode, -15)

    def test_a_report_needs_samples(self):
        with self.assertRaisesRegex(RunError, "has no samples.tsv"):
            report.write(self.out)

    def test_a_report_removes_plots_of_what_was_not_measured(self):
        self.run_scripts({"spinwire": "echo put-rate 8 1"})
        for name in ("setting.md", "shm-rate.svg"):
            (self.out / name).touch()
        with redirect_stdout(io.StringIO()):
            report.write(self.out)
        self.assertIn("## tcp", (self.out / "tables.md").read_text())
        self.assertEqual(list(self.out.glob("*.svg")), [])
