"""From a plain model and an empty cache to full speed, beside the runtimes that convert a model."""

import statistics

import pytest
from figures import FIGURES, device, run_script

ROUNDS = 3
PEERS = ("modcache", "OpenVINO", "ONNX Runtime")
CASES = {"MiniLM-L6, 8 x 64": ("MiniLM-L6", 8, 64), "ResNet-50, batch 1": ("ResNet-50", 1, 0)}


@pytest.mark.parametrize("case", CASES)
def test_full_speed_from_an_empty_cache(record, tmp_path, case):
    if device() != "cpu":
        pytest.skip("the peers run on the CPU")
    model, rows, tokens = CASES[case]

    def start(peer, turn):
        return run_script("full_speed.py", model, peer, rows, tokens, TORCH_MODCACHE_DIR=str(tmp_path / str(turn)))

    rounds = [{peer: start(peer, turn) for peer in PEERS} for turn in range(ROUNDS)]
    record(f"to full speed, {case}", [turn["modcache"]["seconds"] for turn in rounds])
    seconds = {peer: statistics.median(turn[peer]["seconds"] for turn in rounds) for peer in PEERS}
    calls = {peer: statistics.median(turn[peer]["call"] for turn in rounds) for peer in PEERS}
    FIGURES["Empty cache, to full speed"][case] = {
        **{f"{peer} (s)": seconds[peer] for peer in PEERS},
        **{f"{peer}, a call (ms)": calls[peer] * 1e3 for peer in PEERS},
        "vs the quicker peer": min(seconds[peer] for peer in PEERS[1:]) / seconds["modcache"],
    }
