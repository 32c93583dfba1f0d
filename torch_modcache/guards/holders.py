"""The objects of torch and the standard library that only hold other objects, and what each holds."""

import dataclasses
import functools
import gc
import inspect
import operator
import types
import weakref
from typing import Any

import numpy
import torch

from torch_modcache import internals
from torch_modcache.guards.memoized import Memoized

GETTERS = (operator.attrgetter, operator.methodcaller, operator.itemgetter)


def held_by(value: Any) -> tuple[Any, ...] | None:
    """None: the value is no such object."""
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.MethodWrapperType):
        return value.__name__, value.__self__
    if isinstance(value, types.BuiltinFunctionType):
        owner = None if isinstance(value.__self__, types.ModuleType) else value.__self__
        return f"{value.__module__}.{value.__qualname__}", owner
    if isinstance(value, types.MethodDescriptorType | types.WrapperDescriptorType):
        return (value.__qualname__,)
    if isinstance(value, numpy.ufunc | internals.OpOverload | internals.OpOverloadPacket):
        return (str(value),)
    if isinstance(value, torch.jit.ScriptFunction):
        return (value.code,)
    if isinstance(value, GETTERS):
        return tuple(value.__reduce__()[:2])
    if isinstance(value, slice):
        return "slice", value.start, value.stop, value.step
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, functools.cached_property | functools.partialmethod):
        return (value.func,)
    if isinstance(value, Memoized):
        return (value.__wrapped__,)
    if isinstance(value, torch.autocast):  # its other attributes only remember the mode to go back to
        return value.device, value.fast_dtype, internals.is_autocast_enabled_by(value)
    if isinstance(value, dataclasses.Field):
        return (value.name,)
    if isinstance(value, inspect.Signature):  # cannot change, so its many slots need no guard
        return tuple((name, parameter.default) for name, parameter in value.parameters.items())
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, types.MappingProxyType):
        return tuple(gc.get_referents(value))
    return None
