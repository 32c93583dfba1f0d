"""`wrap`, and the controls of what it returns. They are functions so that no name of the model is shadowed."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_modcache.compiler.targets import require_known_targets
from torch_modcache.encryption import container
from torch_modcache.encryption.files import Readable
from torch_modcache.encryption.header import WEIGHTS
from torch_modcache.encryption.keys import Key, Keys, keys_from
from torch_modcache.encryption.tensors import views_of
from torch_modcache.encryption.weights import load_into
from torch_modcache.errors import CaptureError
from torch_modcache.executor.side_effects import rehearsal
from torch_modcache.guards.structure import Flattened, Unread, builder
from torch_modcache.options import Cache, Devices, Options
from torch_modcache.packing.reader import PackedModel
from torch_modcache.reporting.report import Report
from torch_modcache.wrapper.module import Model, Wrapper, dispatcher_of, make_wrapper
from torch_modcache.wrapper.placement import require_matching_patterns
from torch_modcache.wrapper.session import Session
from torch_modcache.wrapper.torch_compile import latest_session

_MOST_REHEARSALS = 8


def wrap(
    model: Model,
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
) -> Model:
    """Returns a module that shares all of `model`'s state and runs compiled. `model` itself stays eager.

    Args:
        devices: In order of preference. None: where the weights are now, then the CPU. "auto": the best present.
        placement: Pins modules to devices by name, as in {"encoder.layer.*": "cuda:0"}.
        backend: "auto", the name of a back end, or a mapping from device to name.
        cache: The cache folder. None: $TORCH_MODCACHE_DIR, else the user's cache folder. False: memory only.
            A URL, such as "s3://bucket/path": a shared tier behind that folder. It needs $TORCH_MODCACHE_SECRET.
        freeze: A promise that weights change only through `load_state_dict`.
        background: Answer eagerly while compiling. False: the call that misses waits for the compiler.
        strict: Raise where a failed capture or compile would otherwise make the call run eagerly.
        weights: An encrypted state_dict to load into the model first. `key` and `trusted` are as for `load_encrypted`.
        key: Also lets code that holds weights be kept in the disk cache, encrypted.
        memory: How many bytes of weights each device may hold, as in {"cuda:0": "4GB"}.
        check: For test suites. Compare every compiled call, gradients included, with the plain model, and raise
            CheckError on a difference.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"wrap takes a torch.nn.Module, not a {type(model).__name__}")
    options = Options(backend, cache, freeze, background, strict, devices, placement, memory, check)
    require_known_targets(options)  # before any weight is loaded
    require_matching_patterns(options, model)
    secret = None if weights is not None or key is None else keys_from(key, Key)[0].raw
    if weights is not None:
        with container.opening(weights, key, trusted, WEIGHTS) as opened:
            load_into(model, views_of(*opened.decrypt()))
        secret = opened.file_key
    elif trusted is not None:
        raise ValueError("trusted says who may have signed `weights`, and none were given")
    return make_wrapper(model, options, secret)


def warmup(fast: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Returns once a call like this one is compiled. Buffers, inputs and torch's random state stay as they were.

    Call it in the modes that later calls will have, such as `torch.no_grad()`.
    """
    dispatcher = dispatcher_of(fast)
    session, journal = dispatcher.session, dispatcher.session.journal
    calls = journal.compiled_calls, journal.eager_calls
    try:
        given = Flattened((args, kwargs))
    except CaptureError:
        given = None
    # A model that is not one graph shows its parts only on the next call, and a part may have parts of its own.
    # Plans and code are compared with torch in the first call that uses them, and what fails there is built again.
    for _ in range(_MOST_REHEARSALS):
        known = session.divisions
        if given:  # fresh containers, so that a key/value cache does not grow
            leaves = [leaf.original if type(leaf) is Unread else leaf for leaf in given.leaves]
            args, kwargs = builder(given.outline)(given.tensors, leaves, [])
        with rehearsal(dispatcher.model, given.tensors if given else []):
            fast(*args, **kwargs)
        if session.divisions == known:
            session.wait()
            if not any(use.has_checks_left() for use in list(session.uses.in_last_call.values())):
                break
    session.wait()
    journal.compiled_calls, journal.eager_calls = calls


def wait(fast: torch.nn.Module | PackedModel) -> None:
    """Returns once pending compiles and moves are done. Failed devices are probed first."""
    _session_of(fast).wait()


def report(fast: torch.nn.Module | PackedModel) -> Report:
    """What the wrapper has traced, compiled and run, and why. It starts and changes nothing."""
    return _session_of(fast).report()


def _session_of(fast: torch.nn.Module | PackedModel) -> Session:
    is_from_torch_compile = hasattr(fast, "get_compiler_config") and not isinstance(fast, Wrapper)
    if is_from_torch_compile and (session := latest_session()):
        return session
    return fast._session if isinstance(fast, PackedModel) else dispatcher_of(fast).session
