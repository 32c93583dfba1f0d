"""Loads and runs a packed model."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from torch_modcache.compiler.packed_code import PackedCode
from torch_modcache.compiler.targets import require_known_targets
from torch_modcache.encryption import container, fields
from torch_modcache.encryption.files import Readable
from torch_modcache.encryption.header import MODEL
from torch_modcache.encryption.keys import Keys
from torch_modcache.encryption.tensors import views_of
from torch_modcache.errors import DamagedFileError, InputMismatchError, ModcacheError, UnsupportedFileError
from torch_modcache.executor.transfers import transfer
from torch_modcache.generation.config import GenerationConfig
from torch_modcache.generation.generator import Generator
from torch_modcache.generation.stepping import PackedStep
from torch_modcache.guards.call import current_autocast
from torch_modcache.guards.structure import describe
from torch_modcache.native.library import why_missing
from torch_modcache.options import Cache, Devices, Options
from torch_modcache.packing import versions
from torch_modcache.packing.devices import usable_home
from torch_modcache.packing.matching import closest_match, signature_of
from torch_modcache.packing.packed_plan import PackedPlan
from torch_modcache.packing.packed_text import PackedText
from torch_modcache.packing.programs import require_valid_program
from torch_modcache.packing.trees import by_name, decode_signature
from torch_modcache.packing.weights import PackedWeights
from torch_modcache.plan.graph import Graph, TensorSpec
from torch_modcache.process.interrupts import imports_uninterrupted
from torch_modcache.session.session import Session

_WHY_MISSING = {
    **dict.fromkeys(("generate", "stream"), "it had not generated when it was packed"),
    "chat": "it was not packed as a generator, with a tokenizer that has a chat template",
    "encode": "it was not packed as an embedder, with a tokenizer",
}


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
    license: Readable | None = None,
) -> "PackedModel":
    """Opens what `pack` wrote. A packed model can call any of torch's operators, so load only what you trust.

    Args:
        key: As for `load_encrypted`, and so are `trusted` and `license`.
        devices: In order of preference. None: those that it was packed with.
        memory: As for `wrap`, and so is `backend`, which serves the subgraphs that have no fitting code.
        allow_compile: Let a compiler build such subgraphs, which writes their graphs and code to disk in the clear,
            in `cache` too. Otherwise they are lowered to programs, or run from their graphs, in memory.
    """
    options = Options(backend, cache if allow_compile else False, freeze=True, devices=devices, memory=memory)
    require_known_targets(options)  # before the file is opened
    with container.opening(path_or_bytes_or_file, key, trusted, MODEL, license) as opened:
        return unpack(opened.decrypt(), options, allow_compile, opened.file_key)


@imports_uninterrupted()
def unpack(members: list[memoryview], options: Options, allow_compile: bool, secret: bytes) -> "PackedModel":
    """The model takes over the memory of the weights, and may discard parts of it."""
    manifest, graphs = fields.parse_object(members[0], "manifest"), fields.parse_object(members[1], "graphs")
    if manifest.get("version") not in versions.READABLE:
        raise UnsupportedFileError("the packed model has a newer format than this torch-modcache reads; upgrade it")
    spans = views_of(members[3]).state
    try:
        session = Session(options, secret, _checked_code(manifest, graphs, members[2], allow_compile))
        weights = {name: _weight(spans[name], TensorSpec(*spec)) for name, spec in manifest["layouts"].items()}
        fields.as_list(manifest["entries"], "plans", "generation" not in manifest, len(members[0]))
        return PackedModel(contents_of(manifest, graphs, members[2], PackedWeights(weights, members[3]), session))
    except ModcacheError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError) as error:
        raise DamagedFileError(f"the file's manifest is malformed ({type(error).__name__})") from None


def _checked_code(manifest: dict[str, Any], graphs: Any, data: memoryview, allow_compile: bool) -> PackedCode:
    programs = manifest["programs"] if manifest["version"] >= versions.WITH_PROGRAMS else []
    for item in [*programs, *manifest["code"]]:
        start = fields.as_integer(item["start"], "start of code", 0, len(data))
        fields.as_integer(item["stop"], "end of code", start, len(data))
    for item in () if why_missing() else programs:  # without the library, none of them runs
        graph = Graph.from_json(graphs[item["graph"]])
        require_valid_program(bytes(data[item["start"] : item["stop"]]), item["preparation"], graph)
    return PackedCode(programs, manifest["code"], data, allow_compile)


class Contents(NamedTuple):
    name: str
    signature: inspect.Signature
    entries: list[PackedPlan]
    generator: Generator | None
    text: PackedText | None
    context: int | None  # the most tokens in a row, if the model says so
    weight_bytes: int
    session: Session

    @property
    def plans(self) -> list[Any]:
        return [*self.entries, *(step.plan for step in (self.generator.steps if self.generator else ()))]

    def signatures(self) -> list[str]:
        texts = [signature_of(entry.router.plan, entry.arguments) for entry in self.entries]
        steps = self.generator.first_steps() if self.generator else []
        lines = (f"generate: {signature_of(step.plan.router.plan, step.callers_arguments)}" for step in steps)
        return [*texts, *dict.fromkeys(lines)]  # steps can differ in what the caller does not pass


def contents_of(manifest: Any, graphs: Any, code: memoryview, weights: PackedWeights, session: Session) -> Contents:
    load_plan = partial(PackedPlan, graphs=graphs, weights=weights, session=session)
    generator = _generator_in(manifest, load_plan) if "generation" in manifest else None
    entries = list(map(load_plan, manifest["entries"]))
    text = PackedText(manifest["text"], code, entries, generator) if "text" in manifest else None
    context = manifest.get("context", generator.config.position_limit if generator else None)
    signature = decode_signature(manifest["signature"])
    specs = [TensorSpec(*spec) for spec in manifest["layouts"].values()]
    size = sum(math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize for spec in specs)
    return Contents(str(manifest["name"]), signature, entries, generator, text, context and int(context), size, session)


def _generator_in(manifest: dict[str, Any], load_plan: Callable[[Any], PackedPlan]) -> Generator:
    data = manifest["generation"]
    steps = [
        PackedStep(one["stage"], [name for name, _ in one["arguments"]], load_plan(one)) for one in data["entries"]
    ]
    if manifest["version"] == versions.WITH_SAMPLING_ONLY:
        return Generator(GenerationConfig.from_sampling_only(data), steps)
    return Generator(GenerationConfig.from_json(data), steps)


def _weight(span: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if span.dtype is not getattr(torch, spec.dtype):
        raise DamagedFileError("the file has a weight of another dtype than its manifest says")
    with torch.inference_mode(False):
        tensor, device = span.as_strided(spec.shape, spec.strides).detach(), torch.device(usable_home(spec.device))
        return tensor if tensor.device == device else transfer(tensor, device)


class PackedModel:
    """Call it as the model was called. `report` and `wait` take it too."""

    __slots__ = ("__weakref__", "_contents")

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def __signature__(self) -> inspect.Signature:
        return self._contents.signature

    def __repr__(self) -> str:
        return f"<packed {self._contents.name}{self.__signature__}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a packed model cannot be pickled or copied; load its file again")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (entries := self._contents.entries):
            raise InputMismatchError("this model was packed only for generate")
        arguments = by_name(self.__signature__, args, kwargs)
        entry, match = closest_match(((one, one.arguments, arguments) for one in entries), describe(current_autocast()))
        return entry.run(match.tensors, match.sizes)

    def signatures(self) -> list[str]:
        """The arguments that each plan takes, as text."""
        return self._contents.signatures()

    def __getattr__(self, name: str) -> Any:
        """`generate`, `stream`, `chat` and `encode` exist only if the file has what they need."""
        if name not in _WHY_MISSING:
            raise AttributeError(f"a packed model has no {name}")
        owner: Any = self._contents.generator
        if name in ("chat", "encode"):
            text = self._contents.text
            owner = text and (text.embedder if name == "encode" else text.can_chat and text.generator)
        if not owner:
            raise AttributeError(f"this model has no {name}, because {_WHY_MISSING[name]}")
        return getattr(owner, name)
