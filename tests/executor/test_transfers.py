from pathlib import Path

import pytest
from helpers import run_python


@pytest.mark.slow
def test_device_whose_tensors_are_of_another_type():
    options = ["--quiet", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
    done = run_python("-m", "pytest", *options, Path(__file__).with_name("foreign_scenarios.py"), text=True)
    assert done.returncode == 0, done.stdout + done.stderr
