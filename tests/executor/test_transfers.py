import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_device_whose_tensors_are_of_another_type():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("foreign_scenarios.py"),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
