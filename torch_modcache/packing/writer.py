"""Packs a wrapper."""

import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from torch_modcache import huggingface, internals
from torch_modcache.checking.independence import independence_of
from torch_modcache.compiler.packed_code import PackedCode
from torch_modcache.encryption import container
from torch_modcache.encryption.container import Member, Sealing
from torch_modcache.encryption.files import PathLike
from torch_modcache.encryption.header import MODEL, to_json
from torch_modcache.encryption.keys import KeyLike, Keys
from torch_modcache.encryption.tensors import as_member
from torch_modcache.encryption.times import Duration, End
from torch_modcache.errors import ModcacheError
from torch_modcache.generation.check import require_the_models_tokens
from torch_modcache.generation.held_steps import HeldStep, generation_of, is_for_generation
from torch_modcache.generation.steps import TOKEN, UNCACHED, Step, batched_among
from torch_modcache.guards.packed_sequences import positions_of_batch_sizes
from torch_modcache.guards.structure import describe
from torch_modcache.huggingface.tokenizers import is_sentence_transformer
from torch_modcache.options import Options
from torch_modcache.packing import versions
from torch_modcache.packing.code import CodeMember, Need
from torch_modcache.packing.reader import Contents, contents_of
from torch_modcache.packing.returned_arguments import as_a_plain_result
from torch_modcache.packing.small_weights import SmallWeights
from torch_modcache.packing.text_sealing import sealed_text
from torch_modcache.packing.trees import Tree, by_name, encode_signature, tree_of, value_of
from torch_modcache.packing.weights import PackedWeights
from torch_modcache.partial.children import hooked_modules
from torch_modcache.passes.channels import carry_layouts
from torch_modcache.passes.specialize import with_fixed_numbers
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.plan.plan import Plan
from torch_modcache.planning.learner import MOST_PLANS, HeldPlan
from torch_modcache.process.interrupts import imports_uninterrupted
from torch_modcache.reporting.advice import advice_for
from torch_modcache.reporting.journal import EventKind, Journal
from torch_modcache.session.session import Session
from torch_modcache.spans import span_of
from torch_modcache.wrapper.module import dispatcher_of, dispatchers_of_parts, replaced_forward_of

_NOT_PACKED = ("training", "arithmetic")


@imports_uninterrupted()
def pack(
    fast: Callable[..., Any],
    path: PathLike,
    key: Keys | None = None,
    expires_in: Duration = None,
    *,
    sign: KeyLike | None = None,
    isa: Literal["native", "avx2"] = "native",
    expires: End = None,
    tokenizer: Any = None,
) -> Any:
    """Writes every plan that the wrapper holds, with its code and weights, as one encrypted file. Returns the key.

    `key`, `expires_in`, `expires` and `sign` are as for `save_encrypted`. `isa` changes nothing, since the CPU's
    programs serve every supported processor. A `tokenizer` is sealed in the file with its chat template, so that the
    loaded model has `encode` or `chat`. A SentenceTransformer brings its own.
    """
    dispatcher, sealing = dispatcher_of(fast), Sealing.of(key, expires_in, sign, expires)
    sealing.require_writable(path)
    if isa not in ("native", "avx2"):
        raise ValueError(f"isa is 'native' or 'avx2', not {isa!r}")
    if any(vars(dispatcher.model)[hooks] for hooks in internals.FORWARD_HOOKS) or hooked_modules(dispatcher.model):
        raise ModcacheError("forward hooks are Python, and cannot be packed; remove them first")
    if replaced_forward_of(fast):
        raise ModcacheError("a forward that was set on the wrapper cannot be packed; remove it with `del fast.forward`")
    dispatcher.session.wait_for_traces()
    small_weights = SmallWeights()
    left_out: list[str] = []  # why
    of_forward = [one for one in dispatcher.learner.current_plans() if not is_for_generation(one, dispatcher.model)]
    held = [packed for one in of_forward for packed in _packable(one, small_weights, left_out)]
    generation = generation_of(dispatcher, dispatchers_of_parts(fast), left_out)
    steps = [(_packable_step(one, small_weights), one.step) for one in (generation.steps if generation else ())]
    if left_out and not held and not steps:
        raise ModcacheError(f"there is no plan to pack, because {'; and '.join(dict.fromkeys(left_out))}")
    _warn_of_gaps(dispatcher.session.journal, left_out, held, steps)
    if not held and not steps:
        if cause := dispatcher.session.cause_of_division:
            advice = advice_for(cause) or ""
            raise ModcacheError(
                f"there is no plan to pack, because forward is not one graph: {cause}. {advice}".strip()
            )
        reasons = [event.reason for event in dispatcher.session.journal.events() if event.kind == EventKind.EAGER]
        last = f" The last call ran eagerly: {reasons[-1]}." if reasons else ""
        raise ModcacheError(f"there is no plan to pack: call warmup(fast, ...) under torch.no_grad() first.{last}")

    signature = inspect.signature(dispatcher.model.forward)
    weights: dict[int, tuple[str, torch.Tensor]] = {}
    entries = [_entry(signature, one, weights) for one in held]
    step_entries = [_step_entry(packable, step, weights) for packable, step in steps]
    graphs = {key: one for entry in (*entries, *step_entries) for key, one in entry["plan"].pop("graphs").items()}
    collected = CodeMember(dispatcher.session, list(_needs([*held, *(packable for packable, _ in steps)])))
    code = collected.data
    manifest: dict[str, Any] = {
        "version": versions.WITH_PROGRAMS,
        "name": type(dispatcher.model).__name__,
        "signature": encode_signature(signature),
        "entries": entries,
        "layouts": {name: TensorSpec.of(tensor) for name, tensor in weights.values()},
        "programs": collected.programs,
        "code": collected.code,
        "context": huggingface.position_limit(dispatcher.model),
    }
    if generation:
        manifest["generation"] = {**generation.config.to_json(), "entries": step_entries}
    has_text, journal = tokenizer is not None or is_sentence_transformer(dispatcher.model), dispatcher.session.journal
    loaded = _as_loaded(manifest, graphs, bytes(code), dict(weights.values())) if generation or has_text else None
    if loaded and loaded.generator and generation:
        for gap in require_the_models_tokens(loaded.generator, dispatcher.model, generation.steps):
            journal.warn_once("pack prompts", gap)
    if loaded and has_text and (text := sealed_text(dispatcher.model, tokenizer, loaded, journal)):
        manifest["text"] = {**text.description, "start": len(code), "stop": len(code) + len(text.tokenizer)}
        code = code + text.tokenizer
    # With the memory as it lies, since code relies on the strides.
    stored = as_member({name: span_of(tensor) for name, tensor in weights.values()})
    members = [Member.of(to_json(manifest)), Member.of(to_json(graphs)), Member.of(bytes(code)), stored]
    container.write(path, MODEL, members, sealing)
    return sealing.keys


class _Packable(NamedTuple):
    held: HeldPlan
    plan: Plan
    leaves: list[Any]  # of the arguments
    state: list[torch.Tensor]
    run_at: list[dict[str, int]]
    result: Tree | None = None  # if it is not the binding's own


def _warn_of_gaps(
    journal: Journal, left_out: list[str], held: list[_Packable], steps: list[tuple[_Packable, Step]]
) -> None:
    for reason in left_out:
        journal.warn_once(("pack", reason), f"a plan is left out, because {reason}")
    if steps and not any(step.stage in (TOKEN, UNCACHED) for _, step in steps):
        journal.warn_once("pack tokens", "there is no plan for further tokens; generate at least three before packing")
    bindings = [one.held.binding for one in (*held, *(packable for packable, _ in steps))]
    # Two kinds of call may have one plan, which is then measured for only the first.
    measured = {one.router for one in bindings if one.precision and not one.precision.doubt()}
    for binding in bindings:
        if binding.router not in measured and binding.precision and (doubt := binding.precision.doubt()):
            advice = f"a plan may be far less accurate than was asked, because {doubt}; warm up with real inputs"
            journal.warn_once("pack precision", advice)
    if _lacks_a_batch_of_one([one.plan for one in held]):
        advice = "no packed plan takes a batch of 1, since a dynamic size starts at 2; warm up with such a batch too"
        journal.warn_once("pack batch", advice)


def _lacks_a_batch_of_one(plans: list[Plan]) -> bool:
    batches = [spec.shape[0] for plan in plans for spec in [one for one in plan.inputs if one.shape][:1]]
    return 1 not in batches and any(isinstance(batch, str) for batch in batches)


def _packable(held: HeldPlan, small_weights: SmallWeights, left_out: list[str]) -> Iterator[_Packable]:
    """A plan that takes ints as sizes is packed once for each set of values that it has been called with."""
    bindings, binding, state = held
    plan, count = binding.router.plan, len(bindings.counters)
    result = None
    if binding.changes_arguments and not (plan.training or count) and (plain := as_a_plain_result(held, plan)):
        plan, result = plain
    obstacles = {
        "it was called with gradients on; call warmup(fast, ...) under torch.no_grad()": plan.training,
        "forward changes a list or an object that it is given; pack a key/value cache by way of generate": (
            binding.changes_arguments and not result
        ),
        # A loader would have to read its batch size from its values.
        "forward takes a PackedSequence; pass the padded tensor": list(positions_of_batch_sizes(bindings.outline)),
    }
    if reason := next(filter(obstacles.get, obstacles), None):
        left_out.append(reason)
        return
    plan, state = small_weights.stored_in(plan, state)
    runs: dict[tuple[int, ...], list[dict[str, int]]] = {} if count else {(): []}
    for layouts, (owner, sized) in list(bindings.sized_plans.items()):
        if owner is binding:
            runs.setdefault(tuple(shape[0] for shape, _ in layouts[len(layouts) - count :]), []).append(sized.sizes)
    for numbers, run_at in list(runs.items())[:MOST_PLANS]:
        values = dict(zip(bindings.counters, numbers, strict=True))
        leaves = [values.get(position, leaf) for position, leaf in enumerate(bindings.leaves)]
        carriers = [torch.zeros((), dtype=torch.uint8, device="cpu").expand(number) for number in numbers]
        fixed = with_fixed_numbers(plan, count, run_at[0]) if count else plan
        yield _Packable(held, carry_layouts(fixed), leaves, carriers + state, run_at, result)


def _packable_step(step: HeldStep, small_weights: SmallWeights) -> _Packable:
    bindings, binding, state = step.held
    plan, state = small_weights.stored_in(step.plan, state)
    run_at = [sized.sizes for owner, sized in list(bindings.sized_plans.values()) if owner is binding]
    return _Packable(step.held, carry_layouts(plan), [], state, run_at)


def _as_loaded(manifest: Any, graphs: Any, code: bytes, weights: dict[str, torch.Tensor]) -> Contents:
    """What `load` would make of the file, but on the model's own weights."""
    manifest, graphs = json.loads(to_json(manifest)), json.loads(to_json(graphs))
    packed_code = PackedCode(manifest["programs"], manifest["code"], memoryview(code), may_write_files=False)
    session = Session(Options("eager", cache=False, freeze=True), None, packed_code)
    detached = PackedWeights({name: tensor.detach() for name, tensor in weights.items()})
    return contents_of(manifest, graphs, memoryview(code), detached, session)


def _entry(
    signature: inspect.Signature, packable: _Packable, weights: dict[int, tuple[str, torch.Tensor]]
) -> dict[str, Any]:
    (bindings, binding, _), plan, leaves, *_ = packable
    args, kwargs = tree_of(bindings.outline, leaves)["items"]

    def leaf(tree: Any) -> Any:
        return value_of(tree["value"]) if "value" in tree else tree

    return {
        "arguments": list(by_name(signature, args["items"], dict(kwargs["entries"]), leaf).items()),
        "result": packable.result or tree_of(binding.outline, binding.leaves, plan.numbers),
        "independence": independence_of(plan, range(len(plan.inputs)))._asdict(),
        **_stored_plan(packable, weights),
    }


def _step_entry(packable: _Packable, step: Step, weights: dict[int, tuple[str, torch.Tensor]]) -> dict[str, Any]:
    entry = _stored_plan(packable, weights) | step.to_json()
    if step.stage == TOKEN and "mask" in step.feeds:  # only those serve the rows of several callers
        entry["independence"] = independence_of(packable.plan, batched_among(step.feeds))._asdict()
    return entry


def _stored_plan(packable: _Packable, weights: dict[int, tuple[str, torch.Tensor]]) -> dict[str, Any]:
    left_out = _NOT_PACKED if packable.plan.appends else (*_NOT_PACKED, "appends")
    return {
        "autocast": describe(packable.held.bindings.autocast),
        "state": [weights.setdefault(id(tensor), (str(len(weights)), tensor))[0] for tensor in packable.state],
        "plan": {name: value for name, value in packable.plan.to_json().items() if name not in left_out},
    }


def _needs(packables: list[_Packable]) -> Iterator[Need]:
    """Each subgraph on each of its devices that this machine has, so that failover finds code too."""
    for held, plan, _, _, run_at, _ in packables:
        for subgraph, routes in zip(plan.subgraphs, held.binding.router.routes, strict=True):
            for route in routes:
                if not route.device.health.absence:
                    for sizes in run_at or [plan.examples]:
                        yield Need(plan, subgraph, route.device, sizes)
