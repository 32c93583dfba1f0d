"""Keys follow the source that makes their entries."""

import shutil

import pytest
import torch
from helpers import Forward, check, counts, forget_process_state, wrap

from tests.test_layout import MODULES, PACKAGE, imports_of
from torch_modcache.cache import code, plans, source_files
from torch_modcache.cache.source_files import NO_SAY_IN_CODE, NO_SAY_IN_PLANS, source_digest


def files_reached_from(*roots):
    """Through imports. A root is a module or a folder."""
    reached = [module for module in MODULES if module in roots or module.partition(".")[0] in roots]
    assert {root.partition(".")[0] for root in roots} == {module.partition(".")[0] for module in reached}
    for module in reached:
        reached += set(imports_of(MODULES[module])).difference(reached)
    return {MODULES[module].relative_to(PACKAGE).as_posix() for module in reached}


def test_every_file_that_shapes_code_is_in_its_key():
    makers = files_reached_from("compiler", "backends", "checking")
    native_sources = {
        path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*") if path.suffix in (".cpp", ".h")
    }
    makers |= {path for path in native_sources if not path.startswith("cpp/")}
    assert len(makers) > 80 and makers - set(source_files.source_files(NO_SAY_IN_CODE)) == set()


def test_every_file_that_shapes_plans_is_in_their_key():
    makers = files_reached_from("wrapper", "generation", "partial", "dispatch", "planning", "capture", "precision")
    assert len(makers) > 150 and makers - set(source_files.source_files(NO_SAY_IN_PLANS)) == set()


def test_all_that_is_left_out_exists():
    assert [name for name in (*NO_SAY_IN_CODE, *NO_SAY_IN_PLANS) if not (PACKAGE / name).exists()] == []


@pytest.mark.parametrize(
    ("file", "misses"),
    [
        ("native/src/kernels/linear.h", (0, 1)),
        ("capture/trace.py", (1, 0)),
        ("passes/split.py", (1, 1)),
        ("a_new_file.py", (1, 1)),
        ("cli/cache.py", (0, 0)),
    ],
)
def test_entries_miss_once_the_source_that_made_them_has_changed(file, misses, tmp_path, monkeypatch):
    model, x = Forward(lambda m, x: x.sin()), torch.randn(3, 8)
    check(wrap(model), model, x)
    copy = shutil.copytree(PACKAGE, tmp_path / "another release", ignore=shutil.ignore_patterns("*.so"))
    with open(copy / file, "a") as changed:
        changed.write("\n")
    forget_process_state()
    monkeypatch.setattr(source_files.resources, "files", lambda package: copy)
    monkeypatch.setattr(plans, "PLAN_FORMAT", source_digest(NO_SAY_IN_PLANS))
    monkeypatch.setattr(code, "GENERATOR_DIGEST", source_digest(NO_SAY_IN_CODE))
    check(fast := wrap(model), model, x)
    assert counts(fast) == misses
