"""Packs a wrapper."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from typing import Any, Literal

import torch

from torch_modcache import internals
from torch_modcache.backends import host
from torch_modcache.backends.inductor import AVX2_FLAGS, InductorAvx2Backend
from torch_modcache.capture.structure import describe
from torch_modcache.devices import Device
from torch_modcache.encryption import container
from torch_modcache.encryption.container import Duration, Member, Sealing
from torch_modcache.encryption.files import PathLike
from torch_modcache.encryption.header import MODEL, to_json
from torch_modcache.encryption.keys import KeyLike, Keys
from torch_modcache.encryption.tensors import as_member
from torch_modcache.errors import CompileError, ModcacheError
from torch_modcache.plan.channels import carry_layouts
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.plan.plan import Plan, Step
from torch_modcache.plan.spans import span_of
from torch_modcache.runtime.binding import Binding
from torch_modcache.runtime.context import wait_for
from torch_modcache.runtime.engine import Engine
from torch_modcache.runtime.packing.trees import by_name, encode_signature, tree_of, value_of
from torch_modcache.runtime.slots import Effort, Slot, Slots
from torch_modcache.runtime.variant import Variant
from torch_modcache.runtime.wrapper import engine_of

MANIFEST_VERSION = 1


def pack(
    fast: torch.nn.Module,
    path: PathLike,
    key: Keys | None = None,
    expires_in: Duration = None,
    *,
    sign: KeyLike | None = None,
    isa: Literal["native", "avx2"] = "native",
) -> Any:
    """Writes every plan that the wrapper holds, with its code and weights, as one encrypted file. Returns the key.

    `key`, `expires_in` and `sign` are as for `save_encrypted`. `isa="avx2"` builds CPU code that runs on any x86-64
    processor with AVX2, in place of code for this one.
    """
    engine, sealing = engine_of(fast), Sealing.of(key, expires_in, sign)
    if isa not in ("native", "avx2"):
        raise ValueError(f"isa is 'native' or 'avx2', not {isa!r}")
    if any(vars(engine.model)[hooks] for hooks in internals.FORWARD_HOOKS) or engine.hooked_modules():
        raise ModcacheError("forward hooks are Python, and cannot be packed; remove them first")
    held = [one for one in engine.current_plans() if not (one[1].router.plan.training or one[1].changes_arguments)]
    if not held:
        reasons = [event.reason for event in engine.context.journal.events() if event.kind == "eager"]
        last = f" The last call ran eagerly: {reasons[-1]}." if reasons else ""
        raise ModcacheError(f"there is no plan to pack: call warmup(fast, ...) under torch.no_grad() first.{last}")

    signature = inspect.signature(engine.model.forward)
    weights: dict[int, tuple[str, torch.Tensor]] = {}
    entries = [_entry(signature, variant, binding, state, weights) for variant, binding, state in held]
    graphs = {digest: graph for entry in entries for digest, graph in entry["plan"].pop("graphs").items()}
    index, code = _collect_code(engine, held, isa)
    manifest = {
        "version": MANIFEST_VERSION,
        "name": type(engine.model).__name__,
        "signature": encode_signature(signature),
        "entries": entries,
        "layouts": {name: TensorSpec.of(tensor) for name, tensor in weights.values()},
        "code": index,
    }
    # With the memory as it lies, since code relies on the strides.
    stored = as_member({name: span_of(tensor) for name, tensor in weights.values()})
    members = [Member.of(to_json(manifest)), Member.of(to_json(graphs)), Member.of(code), stored]
    container.write(path, MODEL, members, sealing)
    return sealing.keys


def _entry(
    signature: inspect.Signature,
    variant: Variant,
    binding: Binding,
    state: list[torch.Tensor],
    weights: dict[int, tuple[str, torch.Tensor]],
) -> dict[str, Any]:
    plan = carry_layouts(binding.router.plan)
    args, kwargs = tree_of(variant.outline, variant.leaves)["items"]

    def leaf(tree: Any) -> Any:
        return value_of(tree["value"]) if "value" in tree else tree

    return {
        "arguments": list(by_name(signature, args["items"], dict(kwargs["entries"]), leaf).items()),
        "autocast": describe(variant.autocast),
        "result": tree_of(binding.outline, binding.leaves, plan.numbers),
        "state": [weights.setdefault(id(tensor), (str(len(weights)), tensor))[0] for tensor in state],
        "plan": {name: value for name, value in plan.to_json().items() if name != "training"},
    }


def _collect_code(engine: Engine, held: list[Any], isa: str) -> tuple[list[dict[str, Any]], bytes]:
    """Code for each step on each of its devices that this machine has, so that failover finds code too."""
    context = engine.context
    options = dataclasses.replace(context.options, freeze=True)
    if isa == "avx2":
        on_cpu = {device.name for _, _, device, _ in _uses(held) if device.target == "cpu"}
        others = {device.name: options.backends_for(device)[0].name for _, _, device, _ in _uses(held)}
        options = dataclasses.replace(options, backend=others | dict.fromkeys(on_cpu, InductorAvx2Backend.name))
    slots = Slots(options, context.store, context.journal)
    found: dict[Slot, Device] = {}

    def awaited() -> list[Any]:
        for plan, step, device, sizes in _uses(held):
            # The plan's own example comes first, since code for other ranges of sizes is found by way of it.
            found.update(
                {slots.find(plan, step, device, one, Effort.FOREGROUND): device for one in (plan.examples, sizes)}
            )
        return [slot.future for slot in found if slot.future]

    wait_for(awaited)
    index, code, seen = [], b"", set()
    for slot, device in found.items():
        if slot.failure and (options.strict or (isa == "avx2" and device.target == "cpu")):
            raise CompileError(f"{slot.label}: {slot.failure}")
        if slot.failure:
            context.journal.warn_once(("pack", slot.failure), f"{slot.label} is packed without code: {slot.failure}")
        entry = slot.stored_entry
        parts = entry.header["parts"] if entry else {}
        identity = (slot.graph.digest, device.target, parts.get("range of sizes"), parts.get("frozen weights"))
        if entry and identity not in seen:
            seen.add(identity)
            flags = AVX2_FLAGS if slot.backend == InductorAvx2Backend.name else host.cpu_flags()
            place = {"start": len(code), "stop": len(code) + len(entry.payload)}
            index.append(
                {"header": entry.header, "target": device.target, "platform": sys.platform, "cpu": flags, **place}
            )
            code += entry.payload
    return index, code


def _uses(held: list[Any]) -> Iterator[tuple[Plan, Step, Device, dict[str, int]]]:
    for variant, binding, _ in held:
        router = binding.router
        run_at = [program.sizes for owner, program in list(variant.programs.values()) if owner is binding]
        plan = carry_layouts(router.plan)
        for step, routes in zip(plan.steps, router.routes, strict=True):
            for route in routes:
                if not route.device.health.absence:
                    for sizes in run_at or [plan.examples]:
                        yield plan, step, route.device, sizes
