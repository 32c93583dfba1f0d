"""The private memory that generating with SmolLM2-135M in int8 adds to a new process."""

from figures import FIGURES, run_script

SMALL_WEIGHTS_MB = 135


def test_memory_for_generating(tmp_path):
    """In this order, each run leaves what the next one needs."""
    for name, action in {"empty cache": "wrap", "warm cache": "pack", "packed": "packed"}.items():
        row = run_script("memory.py", action, tmp_path / "model.enc", TORCH_MODCACHE_DIR=str(tmp_path / "cache"))
        row["added, as a multiple of the int8 weights"] = row["added (MB)"] / SMALL_WEIGHTS_MB
        FIGURES["Memory for three calls of generate, SmolLM2-135M in int8"][name] = row
