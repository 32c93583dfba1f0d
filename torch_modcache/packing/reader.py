"""Loads and runs a packed model."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from torch_modcache import internals
from torch_modcache.compiler.packed_code import PackedCode
from torch_modcache.compiler.targets import require_known_targets
from torch_modcache.devices.health import epoch
from torch_modcache.encryption import container, fields
from torch_modcache.encryption.files import Readable
from torch_modcache.encryption.header import MODEL
from torch_modcache.encryption.keys import Keys
from torch_modcache.encryption.tensors import views_of
from torch_modcache.errors import DamagedFileError, InputMismatchError, ModcacheError, UnsupportedFileError
from torch_modcache.executor.faults import InputRefused
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.executor.transfers import transfer
from torch_modcache.guards.call import current_autocast
from torch_modcache.guards.structure import describe
from torch_modcache.options import Cache, Devices, Options
from torch_modcache.packing.devices import fit_to_host, usable_home
from torch_modcache.packing.matching import Match, Mismatch
from torch_modcache.packing.trees import builder_of, by_name, decode_signature
from torch_modcache.packing.writer import MANIFEST_VERSION
from torch_modcache.plan.graph import TensorSpec, find_operator
from torch_modcache.plan.plan import Plan, Subgraph
from torch_modcache.reporting.journal import Answer
from torch_modcache.wrapper.session import Session
from torch_modcache.wrapper.uses import Use

_MOST_SIZES = 512


def load(
    path_or_bytes_or_file: Readable,
    key: Keys | None = None,
    devices: Devices = None,
    *,
    trusted: Keys | None = None,
    memory: Mapping[str, int | str] | None = None,
    backend: str | Mapping[str, str] = "auto",
    allow_compile: bool = False,
    cache: Cache = None,
) -> "PackedModel":
    """Opens what `pack` wrote. A packed model is native code, so load only what you trust.

    Args:
        key: As for `load_encrypted`, and so is `trusted`.
        devices: In order of preference. None: those that it was packed with.
        memory: As for `wrap`, and so is `backend`, which serves the subgraphs that have no fitting code.
        allow_compile: Compile such subgraphs on this machine, which writes their graphs and code to disk in the clear,
            in `cache` too. Otherwise they run from their graphs, in memory.
    """
    options = Options(backend, cache if allow_compile else False, freeze=True, devices=devices, memory=memory)
    require_known_targets(options)  # before the file is opened
    with container.opening(path_or_bytes_or_file, key, trusted, MODEL) as opened:
        return unpack(opened.decrypt(), options, allow_compile, opened.file_key)


def unpack(members: list[memoryview], options: Options, allow_compile: bool, secret: bytes) -> "PackedModel":
    manifest, graphs = fields.parse_object(members[0], "manifest"), fields.parse_object(members[1], "graphs")
    if manifest.get("version") != MANIFEST_VERSION:
        raise UnsupportedFileError("the packed model has a newer format than this torch-modcache reads; upgrade it")
    spans = views_of(members[3]).state
    try:
        for item in manifest["code"]:
            fields.as_integer(item["stop"], "end of code", item["start"], len(members[2]))
        session = Session(options, secret, PackedCode(manifest["code"], members[2], allow_compile))
        weights = {name: _weight(spans[name], TensorSpec(*spec)) for name, spec in manifest["layouts"].items()}
        listed = fields.as_list(manifest["entries"], "plans", 1, len(members[0]))
        entries = [_Entry(entry, graphs, weights, session) for entry in listed]
        return PackedModel(str(manifest["name"]), decode_signature(manifest["signature"]), entries, session)
    except ModcacheError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError) as error:
        raise DamagedFileError(f"the file's manifest is malformed ({type(error).__name__})") from None


def _weight(span: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if span.dtype is not getattr(torch, spec.dtype):
        raise DamagedFileError("the file has a weight of another dtype than its manifest says")
    with torch.inference_mode(False):
        tensor, device = span.as_strided(spec.shape, spec.strides).detach(), torch.device(usable_home(spec.device))
        return tensor if tensor.device == device else transfer(tensor, device)


class _Entry:
    """One packed plan."""

    pending_check = None  # it was compared with its model before it was packed

    def __init__(self, data: Any, graphs: dict[str, Any], weights: dict[str, torch.Tensor], session: Session) -> None:
        used = {Subgraph(*subgraph).graph for subgraph in data["plan"]["steps"]}
        plan = Plan.from_json({**data["plan"], "graphs": {digest: graphs[digest] for digest in used}})
        if not plan.is_consistent() or len(data["state"]) != plan.source_count - len(plan.inputs):
            raise DamagedFileError("the file's plan is malformed")
        for name in {node.operator for graph in plan.graphs.values() for node in graph.nodes}:
            try:
                find_operator(name)
            except AttributeError:
                raise ModcacheError(f"the model needs the operator {name}; import what registers it first") from None
        self.state = [weights[name] for name in data["state"]]
        self.arguments, self.autocast, self.build = (
            dict(data["arguments"]),
            data["autocast"],
            builder_of(data["result"]),
        )
        self.router = session.router_for(plan.digest, fit_to_host(plan, self.state, session.options))
        self._sized_plans: dict[tuple[int, ...], SizedPlan] = {}

    def at_sizes(self, sizes: dict[str, int]) -> SizedPlan:
        if (sized := self._sized_plans.get(tuple(sizes.values()))) is None:
            if len(self._sized_plans) >= _MOST_SIZES:
                self._sized_plans.clear()
            sized = self._sized_plans[tuple(sizes.values())] = SizedPlan(self.router, sizes)
        return sized


class PackedModel:
    """Call it as the model was called. `report` and `wait` take it too."""

    __slots__ = ("__weakref__", "_entries", "_name", "_session", "_signature")

    def __init__(self, name: str, signature: inspect.Signature, entries: list[_Entry], session: Session) -> None:
        self._name, self._signature, self._entries, self._session = name, signature, entries, session

    @property
    def __signature__(self) -> inspect.Signature:
        return self._signature

    def __repr__(self) -> str:
        return f"<packed {self._name}{self._signature}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a packed model cannot be pickled or copied; load its file again")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        autocast = current_autocast()
        entry, match = self._match(by_name(self._signature, args, kwargs), describe(autocast))
        session, sized = self._session, entry.at_sizes(match.sizes)
        session.uses.mark("", use := Use(entry, sized))
        with torch.no_grad(), internals.DisableAutocast() if autocast else contextlib.nullcontext():
            schedule = sized.schedule
            if schedule.epoch != epoch.value:
                schedule = session.prepare(use, entry.state)
            run = None
            with contextlib.suppress(InputRefused):
                run = sized.compute(schedule, match.tensors, entry.state)
            run = run or sized.compute(None, match.tensors, entry.state)  # for the error of the plain model
            result = entry.build(sized.finish(run.values), sized.numbers)
        if run.failures:
            session.announce_failures(sized.schedule)
        session.conclude(answer := Answer(result, run.ran_code, sized))
        return session.journal.count(answer)

    def _match(self, arguments: dict[str, Any], autocast: str) -> tuple[_Entry, Match]:
        mismatches = []
        for entry in self._entries:
            try:
                match = Match(entry.router.plan, entry.arguments, arguments)
            except Mismatch as mismatch:
                mismatches.append(mismatch.with_traceback(None))
                continue
            if entry.autocast == autocast:
                return entry, match
            mismatches.append(Mismatch("autocast", entry.autocast, autocast, 4))
        closest = max(mismatches, key=lambda mismatch: mismatch.closeness)
        alike = (one for one in mismatches if (one.argument, one.closeness) == (closest.argument, closest.closeness))
        expected = ", or ".join(dict.fromkeys(one.expected for one in alike))
        raise InputMismatchError(f"{closest.argument}: expected {expected}; got {closest.came}")
