"""Code is right on any number of threads, whatever number built it."""

import pytest
import torch
from helpers import compiled_call, run_script
from torch import nn

import torch_modcache as modcache

X = torch.arange(4 * 150 * 64.0).cos().view(4, 150, 64)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 64), nn.LayerNorm(64)
        self.linear.load_state_dict(
            {"weight": torch.arange(4096.0).sin().view(64, 64) / 8, "bias": torch.arange(64.0).cos() / 8}
        )

    def forward(self, x):
        return self.norm(x + self.linear(x))


WARM_UP = """
from tests.backends.test_thread_counts import X, Residual
modcache.warmup(fast := modcache.wrap(model := Residual().eval(), backend=os.environ["BACKEND"]), X)
finish(fast, model, X)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_code_that_was_built_on_one_thread(tmp_path, backend):
    built = run_script(tmp_path / "warm_up.py", WARM_UP, {"OMP_NUM_THREADS": "1", "BACKEND": backend})
    assert built["compiles"] == 1 and "rebuilt" not in {event["kind"] for event in built["events"]}
    fast, usual = modcache.wrap(model := Residual().eval(), backend=backend), torch.get_num_threads()
    modcache.warmup(fast, X)
    try:
        for threads in (2, 7, 1):
            torch.set_num_threads(threads)
            torch.testing.assert_close(compiled_call(fast, X), model(X))
    finally:
        torch.set_num_threads(usual)
    assert [(part.backend, part.origin) for part in modcache.report(fast).subgraphs] == [(backend, "disk")]
