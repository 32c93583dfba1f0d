"""What a route has to offer for a subgraph at the moment."""

import enum
from concurrent.futures import Future
from typing import Any, NamedTuple

from torch_modcache.plan.graph import Function


class Runner(enum.Enum):
    EAGER_KERNELS = enum.auto()
    CODE = enum.auto()  # which takes the weights as arguments
    ENGINE = enum.auto()  # which holds them


class Runnable(NamedTuple):
    runner: Runner
    function: Function | None = None  # None for eager kernels, which need nothing built
    is_compared: bool = True  # False: its next run will be compared with torch's kernels
    awaited: Future[Any] | None = None  # the build that will give something better
