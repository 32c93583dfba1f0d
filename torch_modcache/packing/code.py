"""Collects what a packed model runs: programs for the CPU, and each other device's own code."""

import dataclasses
import sys
from typing import Any, NamedTuple

from torch_modcache.backends import host
from torch_modcache.backends.native import NativeBackend
from torch_modcache.compiler.finder import CodeFinder
from torch_modcache.compiler.sources import CodeSources, Found
from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.devices import Device, find_device
from torch_modcache.errors import CompileError, ModcacheError
from torch_modcache.options import Options
from torch_modcache.packing.programs import require_valid_program
from torch_modcache.plan.plan import Plan, Subgraph
from torch_modcache.session.session import Session
from torch_modcache.session.waiting import wait_for

_NOT_COMPARED = "no input could be generated on which to compare its program with torch"


class Need(NamedTuple):
    plan: Plan
    subgraph: Subgraph
    device: Device
    sizes: dict[str, int]


class CodeMember:
    """The bytes of the file's third member, and the two lists of the manifest that point into them."""

    def __init__(self, session: Session, needs: list[Need]) -> None:
        self.programs: list[dict[str, Any]] = []
        self.code: list[dict[str, Any]] = []
        self.data = bytearray()
        self._session = session
        on_cpu = [need._replace(device=find_device("cpu")) for need in needs if need.device.target == "cpu"]
        for code, found in self._find(on_cpu, Options(NativeBackend.name, freeze=True)):
            self._add_program(code, found)
        elsewhere = [need for need in needs if need.device.target != "cpu"]
        for code, found in self._find(elsewhere, dataclasses.replace(session.options, freeze=True)):
            self._add_code(code, found)

    def _find(self, needs: list[Need], options: Options) -> list[tuple[SubgraphCode, Found]]:
        """Each distinct piece of code that can be stored."""
        session, distinct = self._session, {}
        for code in _built(needs, CodeFinder(CodeSources(options, session.store, session.journal))):
            request, found = code.request, code.found
            if code.failure and session.options.strict:
                raise CompileError(f"{request.subgraph.name}: {code.failure}")
            if code.failure:
                self._warn(code, code.failure)
            elif found and found.key.backend.stored:
                frozen = found.key.parts.get("frozen weights")
                distinct[request.graph.digest, request.device.target, request.size_range, frozen] = code, found
        return list(distinct.values())

    def _add_program(self, code: SubgraphCode, found: Found) -> None:
        entry, verdict = found.code.entry, found.code.verdict
        preparation = entry.header.get("preparation")
        if not (verdict.samples or verdict.agreed_in_a_call):  # C++ compares nothing
            self._warn(code, _NOT_COMPARED)
            return
        try:
            require_valid_program(entry.payload, preparation, code.request.graph)
        except ModcacheError as error:
            self._warn(code, f"a loader would refuse its program ({error})")
            return
        place = self._append(entry.payload)
        self.programs.append({"graph": code.request.subgraph.graph, "preparation": preparation, **place})

    def _add_code(self, code: SubgraphCode, found: Found) -> None:
        entry = found.code.entry
        # In the cache, code for a GPU goes by a digest that leaves the GPU's number out.
        header = {**entry.header, "parts": {**entry.header["parts"], "graph": code.request.subgraph.graph}}
        flags = host.flags_needed_by(header["parts"])
        machine = {"target": code.request.device.target, "platform": sys.platform, "cpu": flags}
        self.code.append({"header": header, **machine, **self._append(entry.payload)})

    def _append(self, payload: bytes) -> dict[str, int]:
        start = len(self.data)
        self.data += payload
        return {"start": start, "stop": len(self.data)}

    def _warn(self, code: SubgraphCode, reason: str) -> None:
        message = f"{code.request.subgraph.name} is packed without code: {reason}"
        self._session.journal.warn_once(("pack", reason), message)


def _built(needs: list[Need], finder: CodeFinder) -> list[SubgraphCode]:
    codes: dict[SubgraphCode, None] = {}

    def awaited() -> list[Any]:
        for plan, subgraph, device, sizes in needs:
            # The plan's own example comes first, since code for other ranges of sizes is found by way of it.
            codes.update(dict.fromkeys(finder.find(plan, subgraph, device, one) for one in (plan.examples, sizes)))
        for code in codes:
            while code.found and code.found.code.verdict.lacks_trials:
                code.complete_trials()
                code.poll(may_compile=True)  # for a plainer build, if that has failed
        return [task for code in codes if (task := code.awaited)]

    wait_for(awaited)
    return list(codes)
