"""Tells which objects keep state in C, where no guard can watch it. A class that is not listed here is taken to."""

import collections
import contextvars
import datetime
import random
import struct
import threading
import types
from typing import Any

import numpy
import torch

from torch_modcache.guards.structure import native_base
from torch_modcache.packages import Packages

_HIDE_NOTHING = frozenset(
    {
        # All that they hold is in their attributes.
        *(object, types.SimpleNamespace, threading.local),
        # They cannot change.
        *(types.GenericAlias, types.UnionType, types.CodeType, types.NotImplementedType, contextvars.Token),
        *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
        *(datetime.time, datetime.timezone, struct.Struct, torch.qscheme, type(numpy.sum)),
        type(vars(collections.namedtuple("Pair", "first"))["first"]),
        # Only their methods tell their state, and a trace stops at those.
        *(type(threading.Lock()), type(threading.RLock()), native_base(random.Random), torch.Generator),
    }
)
# By name, since torch may be built without them. A process group's rank and size are fixed.
_FIXED_IN_TORCH = ("ProcessGroup",)
_TORCH = Packages("torch")


def hides_state(kind: type) -> bool:
    """For a class whose contents the walk has no way into."""
    base = native_base(kind)
    return base not in _HIDE_NOTHING and not (base.__module__ in _TORCH and base.__name__ in _FIXED_IN_TORCH)


def is_native_enum(kind: type) -> bool:
    """As pybind11 makes them."""
    return "__entries" in vars(kind)


def shares_memory(array: numpy.ndarray) -> bool:
    """Whether another process may write to it, and would see what a trace writes."""
    owner: Any = array
    while isinstance(owner, numpy.ndarray):
        owner = owner.base
    is_private = owner is None or (isinstance(owner, torch.Tensor) and not owner.is_shared())
    return array.flags.writeable and not is_private
