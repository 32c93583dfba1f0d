"""`len(x)` and `math.sqrt(n)` force a size into a Python number, which would tie a plan to that one size.

During a trace with dynamic sizes, stand-ins take their place. For any other argument they are the originals, so other
threads notice nothing.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.capture.code import is_library
from torch_modcache.capture.watcher import Watcher
from torch_modcache.plan.expressions import SYMBOLIC

_plain_sqrt = math.sqrt


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, internals.FakeTensor) and value.ndim else len(value)


def _sqrt(number: Any) -> Any:
    return torch.sym_sqrt(torch.sym_float(number)) if isinstance(number, SYMBOLIC) else _plain_sqrt(number)


@contextmanager
def sizes_kept_symbolic(watched: Watcher) -> Iterator[None]:
    users = {id(space): space for code, space in watched.ran.values() if "len" in code.co_names}
    spaces = [space for space in users.values() if "len" not in space and not is_library(space.get("__name__"))]
    for space in spaces:
        space["len"] = _len
    math.sqrt = _sqrt
    try:
        yield
    finally:
        math.sqrt = _plain_sqrt
        for space in spaces:
            del space["len"]
