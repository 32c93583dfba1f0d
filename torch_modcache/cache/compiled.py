"""The compiled callables that all wrappers in the process share, and the keys of code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_modcache.cache.keys import Parts, changed_parts, digest_json
from torch_modcache.cache.store import DiskStore, Entry
from torch_modcache.cache.verdict import Verdict

Function = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]

# How code is called. Packed code with another value is not run.
CALLING_CONVENTION = "2"
# Raise this when the same key would lead to other code, or to another verdict on it.
CODE_VERSION = "3"


@dataclass
class Compiled:
    function: Any  # what the back end's `load` returned
    entry: Entry  # kept to fill another wrapper's cache folder
    verdict: Verdict  # the same as in the entry
    preparation: Any  # the back end's, if the code is for frozen weights


compiled: dict[str, Compiled] = {}


def code_parts(graph_digest: str, backend: str, device: str, target: Parts) -> dict[str, str]:
    versions = {
        "code format": CALLING_CONVENTION,
        "code generator": CODE_VERSION,
        "torch version": str(torch.__version__),
    }
    return {"graph": graph_digest, "back end": backend, "device": device, **versions, **target}


def code_name(parts: Parts) -> str:
    return f"{_family(parts)}{digest_json(parts)}"


def explain_code_miss(store: DiskStore | None, parts: Parts) -> str:
    entries = (store.get(name, touch=False) for name in store.names(_family(parts))) if store else ()
    differences = [changed_parts(entry.header["parts"], parts) for entry in entries if entry]
    if not differences:
        return "no code is cached for this graph"
    closest = min(differences, key=len)
    return f"changed: {'back end' if 'back end' in closest else ', '.join(closest)}"


def _family(parts: Parts) -> str:
    return f"code-{parts['graph'][:16]}-"
