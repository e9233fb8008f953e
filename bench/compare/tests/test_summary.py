import unittest

from .. import samples, summary
from ..project import RunError

TWELVE = [7, 12, 1, 9, 4, 11, 2, 8, 5, 10, 3, 6]
TIMES = ("latency", "p99.9", "step-halo")
RATES = ("rate", "bandwidth", "put-rate")


class SummaryTest(unittest.TestCase):
    def test_of_twelve_times_the_third_lowest(self):
        for test in TIMES:
            self.assertEqual(summary.cell(test, TWELVE), (3, 1, 12, 12), test)

    def test_of_twelve_rates_the_third_highest(self):
        for test in RATES:
            self.assertEqual(summary.cell(test, TWELVE), (10, 1, 12, 12), test)

    def test_other_numbers_of_rounds(self):
        for rounds, rank in {1: 1, 4: 1, 5: 2, 8: 2, 9: 3, 13: 4}.items():
            values = range(1, rounds + 1)
            self.assertEqual(summary.cell("latency", values).value, rank)
            self.assertEqual(summary.cell("rate", values).value, rounds + 1 - rank)

    def test_a_ratio_is_against_the_best_peer(self):
        self.assertEqual(summary.ratio("latency", 2, [8, 3, 5]), 1.5)
        self.assertEqual(summary.ratio("rate", 2, [3, 8, 5]), 0.25)

    def test_a_rate_is_also_a_bandwidth(self):
        figures = [("rate", 2048, 1.23456789), ("put-rate", 8, 5.0)]
        self.assertEqual(
            samples.text("shm", "Open MPI", figures),
            "shm\tOpen MPI\trate\t2048\t1.23457\n"
            "shm\tOpen MPI\tbandwidth\t2048\t2.5284\n"
            "shm\tOpen MPI\tput-rate\t8\t5\n",
        )

    def test_sizes_and_values_sort_as_numbers(self):
        lines = [f"tcp\tfloor\trate\t{end}" for end in ("64\t2e-05", "8\t10", "8\t9")]
        self.assertEqual(
            summary.text(summary.cells(samples.read(lines))),
            "tcp\tfloor\trate\t8\t10\t9\t10\t2\n"
            "tcp\tfloor\trate\t64\t2e-05\t2e-05\t2e-05\t1\n",
        )

    def test_a_damaged_sample_is_named(self):
        for end in ("8", "8\t0", "8\tnan", "8K\t1"):
            with self.subTest(end), self.assertRaisesRegex(RunError, "line 2 of"):
                samples.read(["tcp\tfloor\trate\t8\t1", f"tcp\tfloor\trate\t{end}"])
