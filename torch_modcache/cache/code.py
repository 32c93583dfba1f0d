"""Code that has been loaded, and the keys of code."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.cache.source_files import NO_SAY_IN_CODE, source_digest
from torch_modcache.cache.verdict import Verdict
from torch_modcache.digests import Parts, changed_parts, digest_json
from torch_modcache.plan.preparation import Preparation

# How code is called. Packed code with another value is not run, so it changes only when that cannot be helped.
CALLING_CONVENTION = "2"
GENERATOR_DIGEST = source_digest(NO_SAY_IN_CODE)


@dataclass(eq=False)
class LoadedCode:
    function: Any  # what the back end's `load` returned: a Function, or a Binder if its code holds weights
    entry: Entry  # kept to fill another wrapper's cache folder
    verdict: Verdict  # the same as in the entry
    preparation: Preparation | None  # if the code is for frozen weights


def code_parts(graph_digest: str, backend: str, device: str, target: Parts) -> dict[str, str]:
    versions = {
        "code format": CALLING_CONVENTION,
        "code generator": GENERATOR_DIGEST,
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
