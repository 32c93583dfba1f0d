"""A quick part of `make models`. The sweep forks and changes global settings, so it gets a process."""

import pytest
from helpers import TESTS, WITH_COMPILERS, run_python


def sweep(*options):
    return run_python(TESTS.parent / "sweep/run.py", "--processes", "1", *options, server=WITH_COMPILERS, text=True)


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_few_architectures_compile_and_get_a_row_each(tmp_path):
    done = sweep("GPT-2", "ResNet", "--page", tmp_path / "models.md")
    assert done.returncode == 0, done.stdout + done.stderr
    page = (tmp_path / "models.md").read_text()
    assert "Of 5 runs over 2 architectures, 100.0%" in page
    assert "| GPT-2 | decoder | " in page and "| ResNet | vision | " in page


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_run_that_passes_the_time_limit_fails_the_sweep():
    done = sweep("MobileNetV2", "--modes", "gradients", "--time-limit", "1")
    assert done.returncode == 1 and "no result after 1 s" in done.stdout, done.stdout + done.stderr
