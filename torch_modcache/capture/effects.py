"""Functions written in C whose result or effect a graph cannot hold."""

from typing import Any

from torch_modcache import internals
from torch_modcache.guards.code import is_library

_BY_MODULE = {
    "time": "reads the clock",
    "_random": "uses Python's random module",
    **dict.fromkeys(("posix", "nt"), "asks the operating system"),
    **dict.fromkeys(("io", "_io", "_socket", "select", "sqlite3", "mmap"), "does input or output"),
    "_queue": "uses a queue",
}
_BY_NAME = {
    **dict.fromkeys(("print", "input", "breakpoint"), "does input or output"),
    **dict.fromkeys(("now", "utcnow", "today"), "reads the clock"),
    **dict.fromkeys(("manual_seed", "seed", "set_state", "initial_seed"), "sets or reads torch's seed"),
    **dict.fromkeys(
        ("set_num_threads", "set_flush_denormal", internals.SET_DEFAULT_DTYPE), "changes a setting of torch"
    ),
    "locked": "asks whether a lock is held",
    **dict.fromkeys(("start_new_thread", "start_joinable_thread"), "starts a thread"),
}
_ONLY_IN_USER_CODE = {
    **dict.fromkeys(("globals", "eval", "exec"), "looks up names that cannot be followed"),
    "get_state": "sets or reads torch's seed",  # a checkpoint does that too
}
_HARMLESS = frozenset({"fspath", "getpid"})


def effect_of(function: Any, from_user_code: bool) -> str | None:
    """Completes "forward ...", or None for a function that is safe to trace through."""
    name = function.__name__
    module = function.__module__ or _defining_class(function).__module__
    effect = _BY_MODULE.get(module) or _BY_NAME.get(name) or (from_user_code and _ONLY_IN_USER_CODE.get(name))
    if not effect and from_user_code and not is_library(module):
        effect = f"calls compiled code of {module}"
    return f"{effect} ({name})" if effect and name not in _HARMLESS else None


def _defining_class(method: Any) -> type:
    owner = method.__self__
    bases = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
    # The last match, since a subclass written in Python may override the method and call it through super().
    return next((base for base in reversed(bases[:-1]) if method.__name__ in vars(base)), object)
