"""What takes over where the native library is missing, and the choice of its kernels."""

import json

import pytest
import torch
from helpers import check, forget_process_state, mlp, own_warnings, wrap

import torch_modcache as modcache
from torch_modcache.native import library


@pytest.fixture
def reopen(monkeypatch):
    """Makes the process look for the library again. It gets the earlier one back after the test."""
    opened = library.library()
    variant, find = opened.variant, library._opened.__wrapped__
    yield lambda: monkeypatch.setattr(library, "_opened", library.cache(find))
    opened.use_variant(variant)


@pytest.fixture
def remove_library(reopen, monkeypatch, tmp_path):
    def remove():
        monkeypatch.setattr(library, "FILE", tmp_path / "nothing.so")
        monkeypatch.setenv("CXX", "no-such-compiler")
        reopen()
        forget_process_state()

    return remove


def test_one_warning_even_where_the_cache_has_programs(remove_library):
    model, x = mlp(), torch.randn(3, 8)
    check(wrap(model), model, x)
    remove_library()
    with pytest.warns(modcache.ModcacheWarning) as caught:
        check(fast := wrap(model), model, x, backend="torchscript")
        check(fast, model, torch.randn(5, 8), backend="torchscript")
    (warning,) = own_warnings(caught)
    assert "a slower back end takes over" in str(warning.message) and "without its native library" in str(warning)


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4", {"0": "int8"}])
def test_the_precision_is_not_lowered(remove_library, precision):
    model, x = mlp(32), torch.randn(3, 32)
    remove_library()
    with pytest.warns(modcache.ModcacheWarning) as caught:
        check(fast := wrap(model, precision=precision, backend="auto"), model, x, backend="torchscript")
    (warning,) = own_warnings(caught)
    assert "precision is not lowered" in str(warning) and "without its native library" in str(warning)
    assert modcache.report(fast).precision is None


def test_a_back_end_that_is_named_needs_no_library(remove_library):
    model, x = mlp(32), torch.randn(3, 32)
    remove_library()
    modcache.warmup(fast := wrap(model, precision="bf16", backend="torchscript"), x)
    assert 0 < (fast(x) - model(x)).abs().max() < 0.05
    assert set(modcache.report(fast).precision.layers.values()) == {"bf16"}


def test_the_command_tells_of_the_kernels(run, remove_library):
    assert f"The native kernels are {library.library().variant}." in run("devices")
    remove_library()
    found = json.loads(run("devices --json"))
    (native,) = (row for row in found["backends"] if row["name"] == "native")
    assert found["kernels"] is None and "without its native library" in native["reason"]


def test_a_variable_chooses_the_kernels(reopen, monkeypatch):
    monkeypatch.setenv("TORCH_MODCACHE_KERNELS", slowest := library.library().variants[0])
    reopen()
    check(wrap(model := mlp()), model, torch.randn(3, 8))
    assert library.library().variant == slowest


def test_unknown_kernels_are_an_error(reopen, monkeypatch, run):
    monkeypatch.setenv("TORCH_MODCACHE_KERNELS", "sse9")
    reopen()
    with pytest.raises(ValueError, match=r"'sse9' are unknown; unset \$TORCH_MODCACHE_KERNELS, or choose from a"):
        modcache.wrap(mlp())
    assert "'sse9' are unknown" in run("devices", status=1)
