import unittest

from .. import applications, report
from .support import folder


class Plots(unittest.TestCase):
    def test_a_plot_has_no_series_for_a_transport_that_was_not_run(self):
        labels = {"shm": "shared memory", "tcp": "TCP"}
        for transport, label in labels.items():
            gains = folder(self) / applications.GAINS
            gains.write_text(f"{transport}\tlammps\t1.25\n")
            report.plot(gains.parent, [])
            drawn = gains.with_suffix(".svg").read_text()
            self.assertIn(">1.25<", drawn)
            self.assertEqual([it for it in labels.values() if it in drawn], [label])
