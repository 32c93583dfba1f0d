import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import IMPORT_PATH


@pytest.mark.slow
def test_two_gloo_ranks_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        *address,
        Path(__file__).with_name("ranks.py"),
        tmp_path,
    ]
    subprocess.run(
        command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": IMPORT_PATH}, check=True, timeout=300
    )
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert all(report["compiled_calls"] == 3 for rank in ranks for report in rank.values())
    assert sum(rank["one cache"]["compiles"] for rank in ranks) == 6
    assert [rank["warm and cold"]["compiles"] for rank in ranks] == [0, 6]
