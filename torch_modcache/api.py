"""`wrap`, and the controls of what it returns. They are functions so that no name of the model is shadowed."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch

from torch_modcache import internals
from torch_modcache.compiler.targets import require_known_targets
from torch_modcache.encryption import container
from torch_modcache.encryption.files import Readable
from torch_modcache.encryption.header import WEIGHTS
from torch_modcache.encryption.keys import Key, Keys, keys_from
from torch_modcache.encryption.pickling import note_as_decrypted
from torch_modcache.encryption.tensors import views_of
from torch_modcache.encryption.weights import load_into
from torch_modcache.errors import ModcacheWarning
from torch_modcache.huggingface.pipelines import is_pipeline, modules_of
from torch_modcache.options import Cache, Devices, Options, Precision
from torch_modcache.packing.reader import PackedModel
from torch_modcache.planning.functions import FunctionModule, module_for
from torch_modcache.planning.placement import require_matching_patterns
from torch_modcache.process.interrupts import imports_uninterrupted
from torch_modcache.reporting.report import Report
from torch_modcache.session.session import Session
from torch_modcache.wrapper.callables import WrappedFunction, WrappedPipeline, sessions_in, wrap_pipeline
from torch_modcache.wrapper.explanation import explanation
from torch_modcache.wrapper.module import Wrapper, dispatcher_of, make_wrapper
from torch_modcache.wrapper.torch_compile import latest_session
from torch_modcache.wrapper.warmup import rehearsal_of, warm_up

Model = TypeVar("Model", bound=Callable[..., Any])
_AS_DECORATOR: Any = object()


@imports_uninterrupted()
def wrap(
    model: Model = _AS_DECORATOR,
    devices: Devices = None,
    placement: Mapping[str, str | torch.device] | None = None,
    backend: str | Mapping[str, str] = "auto",
    cache: Cache = None,
    freeze: bool = False,
    background: bool = True,
    strict: bool = False,
    weights: Readable | None = None,
    key: Keys | None = None,
    *,
    memory: Mapping[str, int | str] | None = None,
    trusted: Keys | None = None,
    check: bool = False,
    dynamic: bool = False,
    cached_only: bool = False,
    precision: Precision = None,
    license: Readable | None = None,
) -> Model:
    """Returns a module that shares all of `model`'s state and runs compiled. `model` itself stays eager.

    It also takes a function, or a pipeline of transformers or diffusers. Without a `model`, it returns a decorator.

    Args:
        devices: In order of preference. None: where the weights are now, then the CPU. "auto": the best present.
        placement: Pins modules to devices by name, as in {"encoder.layer.*": "cuda:0"}.
        backend: "auto", the name of a back end, or a mapping from device to name.
        cache: The cache folder. None: $TORCH_MODCACHE_DIR, else the user's cache folder. False: memory only.
            A URL, such as "s3://bucket/path": a shared tier behind that folder. It needs $TORCH_MODCACHE_SECRET.
        freeze: A promise that weights change only through `load_state_dict`.
        background: Answer eagerly while tracing and compiling. False: the call that misses waits for both.
        strict: Raise where a failed capture or compile would otherwise make the call run eagerly.
        weights: An encrypted state_dict to load into the model first. `key`, `trusted` and `license` are as for
            `load_encrypted`.
        key: Also lets code that holds weights be kept in the disk cache, encrypted.
        memory: How many bytes of weights each device may hold, as in {"cuda:0": "4GB"}.
        check: For test suites. Compare every compiled call, gradients included, with the plain model, and raise
            CheckError on a difference.
        dynamic: Make the sizes of the inputs dynamic from the first call. One `warmup` then covers them all.
        cached_only: Serve what the cache holds, and never trace or compile. Any other call runs eagerly.
        precision: "bf16", "int8" or "int4", or a mapping from patterns of module names to those. It implies `freeze`.
    """
    options = Options(
        backend, cache, freeze, background, strict, devices, placement, memory, check, dynamic, cached_only, precision
    )
    require_known_targets(options)  # before any weight is loaded
    if model is _AS_DECORATOR:
        return cast(
            Model, functools.partial(wrap, weights=weights, key=key, trusted=trusted, license=license, **vars(options))
        )
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"wrap takes a torch.nn.Module, a function or a pipeline, not {given}")
    if inspect.isgeneratorfunction(model) or inspect.iscoroutinefunction(model):
        raise TypeError("wrap cannot compile a generator or a coroutine; wrap the model that it calls")
    pipeline = _owner_of(model) if is_pipeline(_owner_of(model)) else None
    require_matching_patterns(options, _as_module(model if pipeline is None else pipeline))
    secret = None if weights is not None or key is None else keys_from(key, Key)[0].raw
    if weights is not None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError("weights can only be loaded into a torch.nn.Module")
        with container.opening(weights, key, trusted, WEIGHTS, license) as opened:
            load_into(model, views_of(*opened.decrypt()))
        secret = opened.file_key
        note_as_decrypted(dispatcher_of(model).model if isinstance(model, Wrapper) else model)
    elif trusted is not None or license is not None:
        raise ValueError("trusted and license say who may have signed and who may open `weights`, and none were given")
    if isinstance(model, torch.nn.Module):
        return cast(Model, make_wrapper(model, options, secret))
    if pipeline is None:
        return cast(Model, WrappedFunction(model, options, secret))
    return cast(Model, _same_call_on(wrap_pipeline(pipeline, options, secret), model))


@imports_uninterrupted()
def warmup(fast: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Returns once a call like this one is compiled. Weights, gradients, optimizers and inputs stay as they were.

    `fast` may also be a method of a wrapper, such as `fast.generate`. Call it in the modes that later calls will have,
    such as `torch.no_grad()`.
    """
    owner = _owner_of(fast)
    sessions = sessions_in(owner) if isinstance(owner, WrappedPipeline) else [dispatcher_of(owner).session]
    warm_up(sessions, fast, rehearsal_of(fast, _modules_behind(fast), args, kwargs))


@imports_uninterrupted()
def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compiles a call, and prints how much of it runs compiled, why the rest does not, its speed, and hints.

    It takes whatever `wrap` does, what `wrap` has returned, or a method of either. The model is left as it was.
    """
    fast, owner = model, _owner_of(model)
    if not isinstance(owner, Wrapper | WrappedFunction | WrappedPipeline):
        is_method = isinstance(model, types.MethodType) and isinstance(owner, torch.nn.Module)
        fast = getattr(wrap(owner), model.__name__) if is_method else wrap(model)
    sessions, modules = _sessions_of(fast), _modules_behind(fast)
    call = rehearsal_of(fast, modules, args, kwargs)
    with (
        call.state_restored(fast, keeps_setup=False),
        warnings.catch_warnings(action="ignore", category=ModcacheWarning),  # the text has their reasons
    ):
        warm_up(sessions, fast, call)
        print(explanation(sessions, fast, call, modules))


@imports_uninterrupted()
def wait(fast: Callable[..., Any]) -> None:
    """Returns once pending traces, compiles, timings and moves are done. Failed devices are probed first."""
    for session in _sessions_of(fast):
        session.rivals.wait()
        session.wait()


def report(fast: Callable[..., Any]) -> Report:
    """What the wrapper has traced, compiled and run, and why. It starts and changes nothing."""
    return Report.of_all([session.report() for session in _sessions_of(fast)])


def _owner_of(fast: Any) -> Any:
    """What has been wrapped, if `fast` is one of its methods."""
    if not isinstance(fast, types.MethodType):
        return fast
    return fast.__func__ if isinstance(fast.__func__, WrappedFunction) else fast.__self__


def _same_call_on(wrapped: Any, called: Any) -> Any:
    """`called` is a pipeline, or a method of one."""
    if not isinstance(called, types.MethodType):
        return wrapped
    return wrapped if called.__name__ == "__call__" else types.MethodType(called.__func__, wrapped)


def _as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    return torch.nn.ModuleDict(modules_of(model)) if is_pipeline(model) else module_for(model)


def _modules_behind(fast: Any) -> list[torch.nn.Module]:
    """Those whose buffers a call may change."""
    owner = _owner_of(fast)
    if isinstance(owner, WrappedPipeline):
        return list(modules_of(owner).values())
    model = dispatcher_of(owner).model
    if not isinstance(model, FunctionModule):
        return [model]
    model.find_modules((fast.__self__,) if isinstance(fast, types.MethodType) else (), {})
    return list(model.children())


def _sessions_of(fast: Any) -> list[Session]:
    owner = _owner_of(fast)
    is_from_torch_compile = hasattr(owner, internals.MARK_OF_COMPILED) and not isinstance(owner, Wrapper)
    if is_from_torch_compile and (session := latest_session()):
        return [session]
    if isinstance(owner, WrappedPipeline):
        return sessions_in(owner)
    return [owner._contents.session if isinstance(owner, PackedModel) else dispatcher_of(owner).session]
