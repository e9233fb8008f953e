import io
import unittest
from contextlib import redirect_stderr

from .. import options


def parse(*arguments):
    return options.parse(arguments, "bbr", ["reno", "bbr"])


class OptionsTest(unittest.TestCase):
    def test_defaults(self):
        self.assertEqual(
            parse().arguments,
            "--rounds 12 --transports tcp,shm --sizes 1,8,64,512,2K,8K,32K,128K,1M,8M,64M"
            " --milliseconds 30 --congestion bbr",
        )

    def test_lists_take_any_case_and_separator(self):
        given = parse("--sizes=8b, 4KiB 1.5k,0.1K,64M", "--transports", "SHM tcp")
        self.assertEqual(given.sizes, [8, 4096, 1536, 103, 67108864])
        self.assertEqual(given.transports, ["shm", "tcp"])

    def test_a_window_fits_in_64_mib(self):
        sizes = (1, 1048576, 1048577, 8388608, 67108864)
        self.assertEqual([options.window(size) for size in sizes], [64, 64, 63, 8, 1])

    def test_a_bad_value_names_its_option(self):
        bad = {
            "--rounds": ("0", "100000", "two"),
            "--milliseconds": ("0", "1.5"),
            "--applications": ("", "none,hpcc", "namd"),
            "--hpcc": ("99", "100000"),
            "--transports": ("", "tcp,verbs"),
            "--sizes": ("", "0", "65M", "1.5", "8,K"),
            "--congestion": ("cubic", "reno bbr"),
            "--stacks": ("(",),
            "--round": ("3",),
        }
        for option, values in bad.items():
            for value in values:
                with self.subTest(option=option, value=value):
                    said = io.StringIO()
                    with redirect_stderr(said), self.assertRaises(SystemExit) as ended:
                        parse(option, value)
                    self.assertEqual(ended.exception.code, 2)
                    self.assertIn(option, said.getvalue().splitlines()[-1])
