import unittest

from .. import hpcc, parsing
from ..project import RunError

SPINWIRE = '{"median":0.106,"p99":0.155,"p99.9":0.245,"size":8,"test":"latency"}'
UCX = """\
ucx-batch,iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr
latency:8,5003,0.301,0.306,0.307,24.94,24.94,3268806,3268806
rate:8,5003,0.080,0.077,0.077,99.19,99.19,13001303,12500000
[1798703471.5] [host:71:0] tcp_ep.c:99 UCX WARN one, two, three, four
latency:1048576,  17,135.810,136.558,136.558,7322.91,7322.91,7323,7323
rate:1048576,  17
"""
FI_PINGPONG = """\
bytes   #sent   #ack     total       time     MB/sec    usec/xfer   Mxfers/sec
2k      6k      =6k      23m         0.08s    312.09       6.56       0.15
"""
HPCC = """\
Randomly Ordered Ring Latency:         0.000411 msecs
Success=1
HPL_Tflops=0.0075296
HPL_RnormI=2.40163e-12
PTRANS_GBs=2.66223
MPIRandomAccess_LCG_GUPs=0.0582312
MPIRandomAccess_GUPs=0.0532538
MPIFFT_Gflops=-1
RandomlyOrderedRingLatency_usec=0.410681
NaturallyOrderedRingBandwidth_GBytes=9.10366
RandomlyOrderedRingBandwidth_GBytes=9.12783
"""


class ParsingTest(unittest.TestCase):
    def test_the_floor_and_mpi(self):
        lines = ["latency 8 4.5", "p99.9 8 14", "rate 67108864 7.1e-05\n"]
        self.assertEqual(
            list(parsing.timing(lines)),
            [("latency", 8, 4.5), ("p99.9", 8, 14), ("rate", 67108864, 0.000071)],
        )

    def test_noise_is_no_figure(self):
        lines = ["", "Waiting for connection...", "rate 8", "rate 8 1 2", "rate -8 1"]
        lines += [f"rate 8 {value}" for value in ("0", "-1", "nan", "inf", "null")]
        self.assertEqual(list(parsing.timing(lines)), [])

    def test_a_printed_figure_keeps_every_digit(self):
        figure = parsing.Figure("rate", 8, 1 / 3)
        self.assertEqual(list(parsing.timing([str(figure)])), [figure])

    def test_spinwire(self):
        self.assertEqual(list(parsing.spinwire([SPINWIRE])), [("latency", 8, 0.106)])
        tail = parsing.spinwire([SPINWIRE], "p99.9")
        self.assertEqual(list(tail), [("p99.9", 8, 0.245)])

    def test_spinwire_in_another_form(self):
        for line in ("latency 8 0.1", '{"test":"rate","size":8}', "[]"):
            with self.subTest(line), self.assertRaisesRegex(RunError, "make build"):
                list(parsing.spinwire([line]))

    def test_ucx_gives_the_median_latency_and_the_overall_rate(self):
        self.assertEqual(
            list(parsing.ucx_perftest(UCX.splitlines(keepends=True))),
            [("latency", 8, 0.301), ("rate", 8, 12.5), ("latency", 1048576, 135.81)],
        )

    def test_fi_pingpong(self):
        figures = parsing.fi_pingpong(FI_PINGPONG.splitlines(), 2050)
        self.assertEqual(list(figures), [("latency", 2050, 6.56)])

    def test_hpc_challenge_must_succeed(self):
        self.assertEqual(hpcc.summary(HPCC)["HPL_Tflops"], "0.0075296")
        for output in ("", HPCC.replace("Success=1", "Success=0")):
            with self.assertRaisesRegex(RunError, "checks failed"):
                hpcc.summary(output)
