"""Traces one call into a functional graph."""

import traceback
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.capture.batch_sizes import batch_sizes_left_symbolic
from torch_modcache.capture.fast_paths import fast_paths_open
from torch_modcache.capture.flow import GradientFlow, one_kind_of_checkpoint
from torch_modcache.capture.recorder import MethodMonitor, Recorder
from torch_modcache.capture.replay import Replays
from torch_modcache.capture.watcher import Refusal, TraceWatcher
from torch_modcache.capture.whole import restore_originals
from torch_modcache.errors import CaptureError, summarize
from torch_modcache.guards.call import Call
from torch_modcache.guards.changes import Outcome, outcome_of
from torch_modcache.guards.structure import Flattened
from torch_modcache.passes.operators import is_dense
from torch_modcache.plan.expressions import SYMBOLIC, SymbolicArgument, example
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.process.garbage import collection_paused
from torch_modcache.symbolic.compositions import composed_as_in_eager
from torch_modcache.symbolic.symbols import SymbolicWorld
from torch_modcache.symbolic.traced import REGION, SCOPE, VALUE, Traced


def trace(
    model: torch.nn.Module,
    call: Call,
    specs: list[TensorSpec],
    examples: dict[str, int],
    watcher: TraceWatcher,
    shared: Container[int],
    eager: Outcome,
) -> Traced:
    """Raises CaptureError with the reason if the call is not a graph. Python state that it wrote is left as it is."""
    with failures_explained(watcher):
        traced, mutates = _run_forward(model, call, specs, SymbolicWorld(examples), watcher, shared, eager)
        traced = without_mutation(traced, watcher) if mutates else traced
    restore_originals(traced.graph)
    return traced


@contextmanager
def failures_explained(watcher: TraceWatcher) -> Iterator[None]:
    try:
        yield
    except CaptureError:
        raise
    except (Refusal, Exception) as error:
        # Torch 2.11's checkpoint takes its hooks off only when its frame goes.
        traceback.clear_frames(error.__traceback__)
        refusal, watcher.refusal = watcher.refusal, None
        raise (refusal or CaptureError(f"tracing failed with {summarize(error)}")) from error


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    # Autocast's cache would hand real casts to the trace, and keep fake ones for the next real call.
    cached, grad = torch.is_autocast_cache_enabled(), torch.is_grad_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            collection_paused(),
            internals.enable_python_dispatcher(),
            recorder.world.any_convolution_kernel(),
            recorder.world.arithmetic.in_use(),
            composed_as_in_eager(),
            recorder.world.mode,
            recorder,
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
        torch.clear_autocast_cache()
        torch.set_grad_enabled(grad)


def _run_forward(
    model: torch.nn.Module,
    call: Call,
    specs: list[TensorSpec],
    world: SymbolicWorld,
    watcher: TraceWatcher,
    shared: Container[int],
    eager: Outcome,
) -> tuple[Traced, bool]:
    has_gradients = torch.is_grad_enabled()
    recorder = Recorder(world, watcher, GradientFlow() if has_gradients else None)
    inputs = [recorder.placeholder(spec) for spec in specs]
    fakes = [
        node.meta[VALUE].requires_grad_(real.requires_grad) for node, real in zip(inputs, call.tensors, strict=True)
    ]
    args, kwargs, containers = call.rebuilt(fakes)
    checkpoints = one_kind_of_checkpoint() if has_gradients else nullcontext()
    recorder.first_items = {inputs[sizes]: fakes[carrier].shape[0] for sizes, carrier in call.batch_carriers}
    with (
        checkpoints,
        fast_paths_open(),
        batch_sizes_left_symbolic(),
        recording(recorder),
        MethodMonitor(watcher, Replays(recorder).call),
        watcher.watching(),
    ):
        outcome = outcome_of(model.forward, args, kwargs, containers)
    if watcher.refusal:
        raise Refusal

    result = Flattened(outcome, shared, containers)
    if any(callable(leaf) and not isinstance(leaf, type) and id(leaf) not in shared for leaf in result.leaves):
        raise CaptureError("the result holds a function or module that forward has just made")
    if not has_gradients and any(tensor.grad_fn is not None for tensor in result.tensors):
        raise CaptureError("forward turns gradients on by itself")
    if any(tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg() for tensor in result.tensors):
        raise CaptureError("the result is a sparse tensor or a lazily conjugated view")
    nodes = _in_eagers_layouts(recorder, result.tensors, Flattened(eager, shared, call.parts.containers).tensors)
    outputs = _outputs(recorder.graph, nodes)
    numbers = {position: leaf for position, leaf in enumerate(result.leaves) if isinstance(leaf, SYMBOLIC)}
    sources = (inputs, recorder.weights, recorder.constants)
    differentiable = [has_gradients and tensor.requires_grad for tensor in result.tensors]
    traced = Traced(
        world, recorder.graph, specs, *sources, [], outputs, numbers, result.digest(numbers), differentiable
    )
    return traced, recorder.mutates


def _storage(node: fx.Node) -> Any:
    return internals.StorageWeakRef(node.meta[VALUE].untyped_storage())


def _in_eagers_layouts(recorder: Recorder, results: list[torch.Tensor], eager: list[torch.Tensor]) -> list[fx.Node]:
    """The node of each result. Some operators' shape functions foretell other strides than their kernels give."""
    nodes = list(map(recorder.node_of, results))
    sharers = Counter(map(_storage, [*nodes, *recorder.graph.find_nodes(op="placeholder")]))
    for position, (node, real) in enumerate(zip(nodes, eager, strict=False)):
        fake = results[position]
        is_comparable = real.layout is torch.strided and real.shape == tuple(map(example, fake.shape))
        if not (is_comparable and sharers[_storage(node)] == 1 and real.numel() and is_dense(real)):
            continue
        if all(
            size == 1 or example(a) == b for size, a, b in zip(real.shape, fake.stride(), real.stride(), strict=True)
        ):
            continue
        order = sorted(range(real.ndim), key=lambda dim: -real.stride()[dim])
        with recording(recorder):
            relaid = fake.permute(order).contiguous().permute([order.index(dim) for dim in range(real.ndim)])
        nodes[position] = recorder.node_of(relaid)
    return nodes


def _outputs(graph: fx.Graph, nodes: list[fx.Node]) -> list[tuple[fx.Node, Any]]:
    """An output that shares memory with an input, a weight or another output is rebuilt as a view, as in eager."""
    owners: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        if isinstance(node.meta[VALUE], torch.Tensor):
            owners.setdefault(_storage(node), node)
    sharers = Counter(map(_storage, nodes))
    outputs: list[tuple[fx.Node, Any]] = []
    for node in nodes:
        tensor, owner = node.meta[VALUE], owners[_storage(node)]
        base = owner.meta[VALUE]
        alone = owner.op != "placeholder" and sharers[_storage(node)] == 1
        if tensor is base:
            outputs.append((owner, None))
        elif alone and (is_dense(tensor) or tensor.dtype != base.dtype):
            outputs.append((node, None))
        elif tensor.dtype == base.dtype:
            outputs.append((owner, (tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset())))
        else:
            raise CaptureError("the result views an input's or another output's memory as another dtype")
    return outputs


def without_mutation(raw: Traced, watcher: TraceWatcher) -> Traced:
    """Replays the graph with each in-place operator made pure. Changes to inputs and weights become updates."""
    recorder = Recorder(raw.world, watcher)
    with torch.inference_mode(False):
        sources = {
            node: recorder.placeholder(TensorSpec.of(node.meta[VALUE], raw.world.name_of))
            for node in raw.graph.find_nodes(op="placeholder")
        }
    computed = [node for node, _ in raw.outputs if node not in sources]

    def replay(*tensors: torch.Tensor) -> list[torch.Tensor]:
        values: dict[fx.Node, Any] = dict(zip(sources, tensors, strict=True))

        def resolve(item: Any) -> Any:
            if isinstance(item, fx.Node):
                return values[item]
            return item.number if isinstance(item, SymbolicArgument) else item

        for node in raw.graph.nodes:
            if node not in sources:
                watcher.scope, watcher.region = node.meta[SCOPE], node.meta[REGION]
                args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), resolve)
                values[node] = node.target(*args, **kwargs)
        watcher.scope, watcher.region = (), 0
        return [laid_out_like(values[node], node.meta[VALUE]) for node in computed]

    with internals.DisableAutocast(), torch.inference_mode(False), torch.no_grad(), recording(recorder):
        results = torch.func.functionalize(replay)(*[node.meta[VALUE] for node in sources.values()])

    renamed = sources | {node: recorder.node_of(result) for node, result in zip(computed, results, strict=True)}
    updates = []
    for node in list(recorder.graph.nodes):
        if node.target is torch.ops.aten.copy_.default and node.args[0].op == "placeholder":
            updates.append(node.args[:2])
            recorder.graph.erase_node(node)
        elif isinstance(node.target, internals.OpOverload) and internals.schema(node.target).is_mutable:
            raise CaptureError(f"{node.target} changes its input and has no pure form")
    return Traced(
        raw.world,
        recorder.graph,
        raw.input_specs,
        [renamed[node] for node in raw.inputs],
        [(renamed[node], tensor) for node, tensor in raw.weights],
        [(renamed[node], tensor) for node, tensor in raw.constants],
        updates,
        [(renamed[node], view) for node, view in raw.outputs],
        raw.numbers,
        raw.result_digest,
        raw.differentiable,
    )


def laid_out_like(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """The pure form of an operator may choose other strides than the tensor that eager changed in place."""
    if list(map(example, tensor.stride())) == list(map(example, model.stride())):
        return tensor
    return torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device=model.device).copy_(tensor)
