"""What only Inductor does: its build, frozen layers on torch's operators, and a compiler that can fail."""

import shutil

import pytest
import torch
from helpers import Forward, check, compiled_call, mlp, own_warnings, reasons, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.cache import memory

pytestmark = pytest.mark.inductor
# The errors that each precision must lie between. The lower one shows that it was used.
ERRORS = {None: (0, 1e-5), "bf16": (1e-4, 0.02), "int8": (1e-3, 0.06), "int4": (0.01, 0.3)}


def test_frozen_layers_at_every_precision_in_one_lean_library():
    def forward(self, x, image):
        rows = {name: getattr(self, name)(x) for name in ("first", "second", "half_width", "bytes", "nibbles")}
        images = {name: getattr(self, name)(image) for name in ("normed", "half_width_image", "bytes_image")}
        return {**rows, **images, "bytes_few": self.bytes_few(x[:2])}

    linears = ("first", "second", "half_width", "bytes", "nibbles", "bytes_few")
    members = {name: nn.Linear(64, 64) for name in linears}
    members |= {name: nn.Conv2d(3, 8, 3) for name in ("half_width_image", "bytes_image")}
    model = Forward(forward, normed=nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), **members)
    model(*(inputs := (torch.randn(40, 64), torch.randn(1, 3, 9, 9))))  # which moves the statistics
    prefixes = {"half_width": "bf16", "bytes": "int8", "nibbles": "int4"}
    asked = {f"{prefix}*": precision for prefix, precision in prefixes.items()}
    modcache.warmup(fast := wrap(model.eval(), backend="inductor", precision=asked, strict=True), *inputs)
    results = compiled_call(fast, *inputs, backend="inductor")
    for name, expected in model(*inputs).items():
        least, most = ERRORS[next((one for prefix, one in prefixes.items() if name.startswith(prefix)), None)]
        assert least <= (results[name] - expected).norm() / expected.norm() < most, name
        assert results[name].stride() == expected.stride()

    (subgraph,) = modcache.report(fast).subgraphs
    entry = memory.code.get(subgraph.key).entry
    prepares = {node[0].split(".")[1] for node in entry.header["preparation"]["graph"]["nodes"]}
    assert subgraph.copies_weights and prepares >= {"cat", "rsqrt"}  # merged layers, and a folded batch norm
    assert b"ConstantMap" not in entry.payload and len(entry.payload) < 400_000
    assert not reasons(fast, "build") and not reasons(fast, "rebuilt")


@pytest.mark.usefixtures("own_compiler_process")
def test_broken_compiler_costs_only_speed(monkeypatch, npu):
    monkeypatch.setenv("CXX", shutil.which("false"))
    npu.backends = ("inductor", "torchscript")
    with pytest.warns(modcache.ModcacheWarning, match="inductor failed") as caught:
        check(wrap(model := mlp(), devices=[npu.name]), model, torch.ones(8), backend="torchscript")
    (warning,) = own_warnings(caught)
    assert "takes over" in str(warning.message)
