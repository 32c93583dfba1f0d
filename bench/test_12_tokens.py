"""What generation costs beside the model's arithmetic: our own Python for each token, and the warm-up."""

import functools
import itertools
import statistics
import time

import pytest
from figures import FIGURES, run_script
from language_models import language_model, real_text, token_times
from stopwatch import Stopwatch

import torch_modcache as modcache

TOKENS = 129


def own_seconds(fast, ids, monkeypatch):
    """For each decoded token: the time in the wrapper's forward, less that of the native call which runs the plan."""
    plan, samples, forward = Stopwatch(monkeypatch), [], fast.forward

    @functools.wraps(forward)
    def timed(*args, **kwargs):
        plan.seconds, start = 0.0, time.perf_counter()
        result = forward(*args, **kwargs)
        samples.append(time.perf_counter() - start - plan.seconds)
        return result

    fast.forward = timed
    token_times(fast, ids, TOKENS)
    return samples[1:]


@pytest.mark.parametrize("precision", [None, "int8"])
def test_own_python_for_a_token(record, monkeypatch, precision):
    fast = modcache.wrap(language_model("SmolLM2-135M"), precision=precision, background=False, strict=True)
    for _ in range(3):
        times = token_times(fast, ids := real_text(1, 32), 20)
    eager_calls = modcache.report(fast).eager_calls
    own = record("our own Python", own_seconds(fast, ids, monkeypatch))
    assert modcache.report(fast).eager_calls == eager_calls
    whole = statistics.median(later - earlier for earlier, later in itertools.pairwise(times[1:]))
    row = {"our own Python (ms)": own * 1e3, "the whole token (ms)": whole * 1e3}
    FIGURES["A decoded token of SmolLM2-135M"][precision or "as loaded"] = row


def test_warming_up_generate(record, tmp_path):
    row = run_script("warming_up.py", TORCH_MODCACHE_DIR=str(tmp_path))
    record("warmup(fast.generate)", [row["seconds"]])
    FIGURES["Warming up generate, from an empty cache"]["SmolLM2-135M in int8"] = row
