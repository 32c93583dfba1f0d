"""The package as a user gets it: from its source distribution, and outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import TESTS

from torch_modcache.native import build

pytestmark = pytest.mark.slow
ROOT = TESTS.parent
REPORT = "\nimport json; print(json.dumps(modcache.report(fast).to_dict() | {'file': modcache.__file__}))"


def python(*arguments, folder, **variables):
    environment = {**os.environ, "PYTHONPATH": "", **variables}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    checkout, unpacked = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "torch_modcache", checkout / "torch_modcache", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, checkout)
    python("-c", "from setuptools import build_meta; build_meta.build_sdist('.')", folder=checkout)
    subprocess.run(["tar", "xf", *checkout.glob("*.tar.gz"), "--strip-components=1"], cwd=unpacked, check=True)
    assert not list(unpacked.rglob("*.so"))
    if build.OBJECTS.exists():  # which saves minutes
        shutil.copytree(build.OBJECTS, unpacked / build.OBJECTS.relative_to(build.ROOT))
    return unpacked


def install(source, folder, **variables):
    """Into `folder`/site. Returns the wheel."""
    offline = ["--quiet", "--no-deps", "--no-index", "--no-cache-dir"]
    python("-m", "pip", "wheel", *offline, "--no-build-isolation", source, folder=folder, **variables)
    (wheel,) = folder.glob("*.whl")
    python("-m", "pip", "install", *offline, "--no-compile", "--target", "site", wheel, folder=folder)
    return wheel


def run_readme_example(folder, options=""):
    """With no program on PATH. Returns the report and the warnings."""
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[0]
    comparison = "with torch.no_grad(): torch.testing.assert_close(y, model(x), atol=1e-4, rtol=1e-4)"
    (folder / "example.py").write_text(example.replace("wrap(model", f"wrap(model{options}") + comparison + REPORT)
    done = python("example.py", folder=folder, PATH=str(folder / "nothing"), CXX="g++", PYTHONPATH=str(folder / "site"))
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["file"].startswith(str(folder / "site")) and report["compiled_calls"]
    return report, re.findall("ModcacheWarning: (.*)", done.stderr)


def test_the_wheel_runs_programs_with_no_compiler(source, tmp_path):
    wheel = install(source, tmp_path)
    assert wheel.name.endswith("-py3-none-linux_x86_64.whl")
    assert "torch_modcache/native/src/interface.h" in zipfile.ZipFile(wheel).namelist()  # for the C++ loader
    report, warnings = run_readme_example(tmp_path)
    assert {part["backend"] for part in report["subgraphs"]} == {"native"} and report["compiled_share"] == 1
    assert warnings == []


def test_it_installs_without_the_library_if_the_compiler_fails(source, tmp_path):
    names = zipfile.ZipFile(install(source, tmp_path, CXX="false")).namelist()
    assert "torch_modcache/api.py" in names and not [name for name in names if name.endswith(".so")]


def test_without_the_library_a_slower_back_end_takes_over_with_one_warning(source, tmp_path):
    install(source, tmp_path, CXX="no-such-compiler")
    report, (warning,) = run_readme_example(tmp_path, ', precision="int8"')
    assert {part["backend"] for part in report["subgraphs"]} == {"torchscript"}
    assert "precision is not lowered" in warning and "installed without its native library" in warning
