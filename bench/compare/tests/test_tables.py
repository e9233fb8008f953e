import unittest

from .. import summary, tables
from ..samples import Key

ROUNDS = {
    ("floor", "latency", 8): [1],
    ("spinwire", "latency", 8): [2.5, 2],
    ("spinwire", "rate", 8): [9, 12],
    ("spinwire", "bandwidth", 1048576): [5],
    ("ucx_perftest", "latency", 8): [3],
    ("ucx_perftest", "rate", 8): [8],
    ("Open MPI", "latency", 8): [6],
    ("Open MPI", "rate", 8): [2],
    ("Open MPI", "put-rate", 8): [0.125],
    ("MPICH", "latency", 8): [5],
    ("MPICH", "rate", 8): [1],
    ("Open MPI on spinwire", "latency", 8): [2.5],
    ("Open MPI on spinwire", "rate", 8): [10],
    ("MPICH on spinwire", "latency", 8): [10],
}
# Neither the floor nor an MPI on spinwire is a peer, and ucx_perftest is no MPI.
HEADLINE = """\
| | latency, 8 B, us | p99.9, 8 B, us | rate, 8 B, M/s | bandwidth, 1 MiB, GB/s | put-rate, 8 B, M/s |
|---|---|---|---|---|---|
| floor | 1 (1 to 1) | - | - | - | - |
| spinwire | 2 (2 to 2.5) | - | 12 (9 to 12) | 5 (5 to 5) | - |
| ucx_perftest | 3 (3 to 3) | - | 8 (8 to 8) | - | - |
| fi_pingpong | - | - | - | - | - |
| Open MPI | 6 (6 to 6) | - | 2 (2 to 2) | - | 0.125 (0.125 to 0.125) |
| Open MPI on UCX | - | - | - | - | - |
| MPICH | 5 (5 to 5) | - | 1 (1 to 1) | - | - |
| MPICH on libfabric | - | - | - | - | - |
| Open MPI on spinwire | 2.5 (2.5 to 2.5) | - | 10 (10 to 10) | - | - |
| MPICH on spinwire | 10 (10 to 10) | - | - | - | - |
| **spinwire against the best peer** | **1.50x** | - | **1.50x** | - | - |
| **Open MPI on spinwire against the best other MPI** | **2.00x** | - | **5.00x** | - | - |
| **MPICH on spinwire against the best other MPI** | **0.50x** | - | - | - | - |
"""
START = f"# spinwire and its peers\n\n- Setting\n\n{tables.LEGEND}\n"


def document(rounds, transports=("shm",), by_size=True):
    keyed = {Key(t, *key): rounds[key] for t in transports for key in rounds}
    return tables.document("- Setting\n", summary.cells(keyed), by_size)


def starting(start, text):
    return [line for line in text.splitlines() if line.startswith(start)]


class TablesTest(unittest.TestCase):
    def test_three_digits_and_no_exponent_for_large_numbers(self):
        values = (0.012345, 6.0, 27.75001, 999.4, 999.5, 14716.3)
        expected = ["0.0123", "6", "27.8", "999", "1000", "14716"]
        self.assertEqual(list(map(tables.short, values)), expected)

    def test_sizes_are_exact(self):
        expected = ["1 B", "1536 B", "2 KiB", "1536 KiB", "64 MiB"]
        sizes = (1, 1536, 2048, 1572864, 67108864)
        self.assertEqual(list(map(tables.size_name, sizes)), expected)

    def test_the_headline_with_missing_runs(self):
        text = document(ROUNDS, by_size=False)
        self.assertEqual(text, f"{START}## shm\n\n{HEADLINE}")

    def test_the_tables_by_size(self):
        text = document(ROUNDS)
        self.assertIn(
            f"{HEADLINE}\n### latency by size\n\n"
            "| | latency, 8 B, us | latency, 1 MiB, us |\n|---|---|---|\n"
            "| floor | 1 (1 to 1) | - |\n",
            text,
        )
        self.assertEqual(
            starting("| spinwire", text)[1:],
            [
                "| spinwire | 2 (2 to 2.5) | - |",
                "| spinwire | 12 (9 to 12) | - |",
                "| spinwire | - | 5 (5 to 5) |",
            ],
        )

    def test_the_headline_falls_back_on_the_least_and_greatest_size(self):
        rounds = {("spinwire", "rate", size): [1] for size in (512, 4096, 64)}
        text = document(rounds | {("spinwire", "put-rate", 8): [1]})
        self.assertEqual(
            starting("| |", text)[0],
            "| | latency, 64 B, us | p99.9, 8 B, us | rate, 64 B, M/s "
            "| bandwidth, 4 KiB, GB/s | put-rate, 8 B, M/s |",
        )

    def test_tcp_comes_first_with_its_own_stacks(self):
        text = document({("floor", "rate", 8): [1]}, ("shm", "tcp"))
        self.assertEqual(starting("## ", text), ["## tcp", "## shm"])
        tcp, shm = text.split("## shm")
        self.assertIn("| Open MPI on libfabric |", tcp)
        self.assertNotIn("| Open MPI on libfabric |", shm)
        self.assertNotIn("| MPICH |", tcp)

    def test_steps_are_times_and_only_mpis_have_them(self):
        rounds = {
            ("Open MPI on spinwire", "step-dot", 0): [3, 2],
            ("Open MPI", "step-dot", 0): [8],
            ("MPICH", "step-dot", 0): [5, 6],
            ("MPICH", "step-halo", 0): [1],
        }
        text = document(rounds)
        self.assertIn("other MPI** | - | - | **2.50x** | - |", text)
        self.assertEqual(starting("| floor", text), [])
        cells = summary.cells({Key("shm", *key): rounds[key] for key in rounds})
        self.assertEqual(tables.Section("shm", cells).step_gains(), "shm\tdot\t2.5\n")
