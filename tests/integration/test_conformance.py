"""A quick seeded part of `make conformance`. Torch's samples change its global settings, so they get a process."""

import pytest
from helpers import TESTS, WITH_COMPILERS, run_python


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_few_of_torchs_own_samples():
    options = ["--pick", "12", "--samples", "3", "--extreme-samples", "1", "--processes", "1"]
    done = run_python(TESTS.parent / "conformance/run.py", *options, server=WITH_COMPILERS, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in done.stdout.splitlines()[-3:]]
    runs = ["native", "native, extreme values", "native, with gradients"]
    assert [run for run, compiled in rows if int(compiled) >= 7] == runs
