"""Packs the built-in transformer, builds the C++ example, and compares its output with Python's."""

import subprocess
import tempfile
from pathlib import Path

import torch

import torch_modcache as modcache
from torch_modcache.cpp import build_project, cmake_dir
from torch_modcache.demo.examples import load_example


@torch.no_grad()
def run_demo(folder: Path) -> None:
    model, inputs = load_example(None)
    print("Packing a transformer", flush=True)
    modcache.warmup(fast := modcache.wrap(model, strict=True), **inputs)
    modcache.pack(fast, folder / "model.enc", modcache.generate_key()).save(folder / "key")

    print(f"Building the example against {cmake_dir()}", flush=True)
    build_project(cmake_dir() / "example", folder / "build")

    tokens = map(str, inputs["input_ids"][0].tolist())
    printed = subprocess.check_output([folder / "build/embed", folder / "model.enc", folder / "key", *tokens])
    vector, expected = torch.tensor(list(map(float, printed.split()))), model(**inputs)[0, -1]
    torch.testing.assert_close(vector, expected, rtol=1e-4, atol=1e-4)
    print(f"C++ and eager Python agree on {len(vector)} values, to within {(vector - expected).abs().max():.0e}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_demo(Path(scratch))
