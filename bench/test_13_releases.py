"""Steady speed beside the last release whose kernels ran inside Inductor's code. It needs the git history and g++."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from deployed import ALL, LOWERED
from figures import FIGURES, MODELS

RELEASE, TURNS = "c50a635", 5
ROOT = Path(__file__).parents[1]
WORKLOADS = [
    *((kind, name) for kind in ("live", "frozen") for name in MODELS),
    *(("float32", name) for name in ALL),
    *((precision, name) for precision in ("bf16", "int8") for name in LOWERED),
    *((kind, name) for name in ("as loaded", "int8", "int4") for kind in ("decoding", "prompt")),
    *(("training", name) for name in ("MiniLM-L6", "ResNet-50")),
]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "torch_modcache"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    releases = {"native": (ROOT, "native"), RELEASE: (folder, "inductor")}
    with contextlib.ExitStack() as stack:
        yield {label: stack.enter_context(start_worker(*release)) for label, release in releases.items()}


def start_worker(folder, backend):
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, ROOT / "bench" / "release_worker.py", backend]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path}, **pipes)


def ask(worker, request=None):
    print(json.dumps(request), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


@pytest.mark.parametrize(("kind", "name"), WORKLOADS)
def test_beside_the_release(record, workers, kind, name):
    for worker in workers.values():
        ask(worker, [kind, name])
    ours, theirs = zip(*([ask(worker) for worker in workers.values()] for _ in range(TURNS)), strict=True)
    FIGURES[f"Beside inductor at {RELEASE}"][f"{kind}, {name}"] = {
        "native (ms)": record(f"{kind}, {name}", ours) * 1e3,
        f"{RELEASE} (ms)": statistics.median(theirs) * 1e3,
        f"vs {RELEASE}": statistics.median(other / own for own, other in zip(ours, theirs, strict=True)),
    }
