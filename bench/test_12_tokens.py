"""What generation costs beside the model's arithmetic: our own Python for each token, and the warm-up."""

import itertools
import statistics
import time

import pytest
from figures import FIGURES, run_script
from language_models import language_model, real_text, token_times
from stopwatch import Stopwatch

import torch_modcache as modcache

TOKENS = 129


def between_tokens(times):
    return [later - earlier for earlier, later in itertools.pairwise(times[1:])]


@pytest.mark.parametrize("precision", [None, "int8"])
def test_own_python_for_a_token(record, monkeypatch, precision):
    """All of a token but the plan's native call, which also chooses the greedy token."""
    fast = modcache.wrap(language_model("SmolLM2-135M"), precision=precision, background=False, strict=True)
    for _ in range(3):
        whole = between_tokens(token_times(fast, ids := real_text(1, 32), 40))
    eager_calls = modcache.report(fast).eager_calls
    native = Stopwatch(monkeypatch)
    own = between_tokens(token_times(fast, ids, TOKENS, lambda: time.perf_counter() - native.seconds))
    assert modcache.report(fast).eager_calls == eager_calls
    FIGURES["A decoded token of SmolLM2-135M"][precision or "as loaded"] = {
        "our own Python (ms)": record("our own Python", own) * 1e3,
        "the whole token (ms)": statistics.median(whole) * 1e3,
    }


def test_warming_up_generate(record, tmp_path):
    row = run_script("warming_up.py", TORCH_MODCACHE_DIR=str(tmp_path))
    record("warmup(fast.generate)", [row["seconds"]])
    FIGURES["Warming up generate, from an empty cache"]["SmolLM2-135M in int8"] = row
