"""Compares a subgraph's code with the same subgraph on torch's own kernels."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.checking.batch_sizes import with_fitting_batch_sizes
from torch_modcache.checking.samples import Kind, Origins, Sampler, bytes_needed, is_integer, other_sizes
from torch_modcache.checking.threads import THREAD_COUNTS, on_threads
from torch_modcache.checking.tolerance import Results, find_difference, is_for_lowered
from torch_modcache.devices.device import Declined, is_out_of_memory
from torch_modcache.errors import summarize
from torch_modcache.passes.operands import OperandChecks
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import GETITEM, Function, Graph, find_operator, values_in
from torch_modcache.plan.interpreter import Interpreter, call_operator
from torch_modcache.spans import exact_copy, span_of

MOST_SAMPLE_BYTES = 2**30
_OTHER_SIZES = 3
# Right code differs on these, because it rounds its layers' inputs and the graph does not.
_NOT_FOR_LOWERED = (Kind.NAN, Kind.INFINITE, Kind.LARGE, Kind.OFFSET)
# On these, rounding can move millions of elements beyond the tolerance, and by chance the noise then misses a few.
_FORGIVEN_SHARES = dict.fromkeys((Kind.TINY, Kind.LARGE, Kind.OFFSET), 0.05)


class WrongResult(Exception):
    """Says how code differs from torch."""


def require_agreement(
    results: Sequence[torch.Tensor],
    arguments: Sequence[torch.Tensor],
    reference: Interpreter,
    reference_arguments: Sequence[torch.Tensor],
    tolerance: float,
    expected: Sequence[torch.Tensor] | None = None,
    forgiven_share: float = 0,
) -> None:
    """Raises WrongResult unless what code made of the `arguments` is what the reference makes of its own copies.

    `expected` has the reference's results, if they are at hand. Strides are left out, because the runtime gives every
    result the planned ones.
    """
    if len(results) != len(reference.graph.outputs):
        raise WrongResult(f"it returns {len(results)} tensors in place of {len(reference.graph.outputs)}")
    names = _names_of_results(reference.graph)
    counterparts = dict(zip(map(_memory, arguments), map(_memory, reference_arguments), strict=True))

    def with_memory_checked(pairs: Iterable[tuple[int, torch.Tensor]]) -> Results:
        for position, theirs in pairs:
            viewed = counterparts.get(_memory(results[position]))
            if viewed is not None and viewed is not _memory(theirs):
                raise WrongResult(f"{names[position]} shares memory with an input or a weight")
            yield names[position], theirs

    def compute_again() -> Results:
        return ((names[position], tensor) for position, tensor in reference.stream(reference_arguments))

    actual = {names[position]: tensor for position, tensor in enumerate(results)}
    pairs = reference.stream(reference_arguments) if expected is None else enumerate(expected)
    if difference := find_difference(actual, with_memory_checked(pairs), compute_again, tolerance, forgiven_share):
        raise WrongResult(difference)


class _Sample(NamedTuple):
    description: str
    arguments: list[torch.Tensor]
    expected: list[torch.Tensor]
    kind: Kind


class Trials:
    """Runs code on generated inputs."""

    def __init__(
        self, graph: Graph, origins: Origins, tolerance: float, weights: Mapping[int, torch.Tensor] | None = None
    ) -> None:
        """`weights` are for code that has them built in, by position among the graph's inputs."""
        self._graph, self._forward, self._tolerance = graph, origins.forward, tolerance
        self._interpreter = Interpreter(graph)
        self._weights = set(origins.weights)
        self._sampler = Sampler(graph, origins.weights, weights or {})
        self._forward_sampler = self._forward and Sampler(self._forward.graph, self._forward.weights, {})

    def run(
        self,
        function: Function,
        examples: Mapping[str, int],
        serves: Callable[[dict[str, int]], bool],
        kinds: Iterable[Kind] = Kind,
        thread_counts: Sequence[int] = THREAD_COUNTS,
        other_size_count: int = _OTHER_SIZES,
    ) -> int:
        """Returns the number of samples, or raises WrongResult. `serves` says if the code is meant for some sizes.

        The samples take the `thread_counts` in turn.
        """
        count, earlier = 0, list[torch.Tensor]()
        with torch.inference_mode(False), torch.no_grad(), internals.DisableAutocast():
            try:
                samples = self._samples(dict(examples), serves, kinds, other_size_count)
                for threads in cycle(thread_counts):
                    with on_threads(threads):  # torch's side too, since the count decides the order of its sums
                        if (sample := next(samples, None)) is None:
                            break
                        earlier = self._try(function, sample, earlier if count == 1 else [])
                    count += 1
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):  # which says nothing about the code
                    raise
        return count

    def ordinary_arguments(self, sizes: Mapping[str, int]) -> list[torch.Tensor] | None:
        """None if there can be no sample of these sizes."""
        return sample.arguments if (sample := self._sample(Kind.ORDINARY, dict(sizes))) else None

    def _try(self, function: Function, sample: _Sample, earlier: list[torch.Tensor]) -> list[torch.Tensor]:
        arguments, first = sample.arguments, bool(self._graph.symbols)
        given = [one if n - first in self._weights else exact_copy(one) for n, one in enumerate(arguments)]
        try:
            results = _results_of(function, given)
            if not all(map(_has_same_bytes, given, arguments)):
                raise WrongResult("it changes an input")
            if {*map(_memory, results)} & {*map(_memory, earlier)} - {None, *map(_memory, given)}:
                raise WrongResult("it returns the same memory on each call")
            actual, expected, forgiven = results, sample.expected, _FORGIVEN_SHARES.get(sample.kind, 0)
            if self._forward and sample.kind is Kind.INFINITE:
                # Gradients are long sums, whose order decides between NaN and infinity. To training they are alike.
                actual, expected = _with_nan_for_infinity(actual), _with_nan_for_infinity(expected)
            require_agreement(actual, given, self._interpreter, arguments, self._tolerance, expected, forgiven)
        except Declined:  # the next device would answer
            return []
        except WrongResult as wrong:
            raise WrongResult(f"{wrong}, with {sample.description}") from None
        return results

    def _samples(
        self,
        examples: dict[str, int],
        serves: Callable[[dict[str, int]], bool],
        kinds: Iterable[Kind],
        other_size_count: int,
    ) -> Iterator[_Sample]:
        resized = (self._sample(Kind.ORDINARY, sizes) for sizes in other_sizes(examples) if serves(sizes))
        if is_for_lowered(self._tolerance):
            kinds = [kind for kind in kinds if kind not in _NOT_FOR_LOWERED]
        # Torch's kernel rounds the scores in another way than its forward pass has, and so makes NaN of huge ones.
        if any(node.operator == str(internals.cpu_attention_gradients) for node in self._graph.nodes):
            kinds = [kind for kind in kinds if kind is not Kind.LARGE]
        yield from filter(None, (self._sample(kind, examples) for kind in kinds))
        yield from islice(filter(None, resized), other_size_count)

    def _sample(self, kind: Kind, sizes: dict[str, int]) -> _Sample | None:
        """None if it would be too large, or if torch refuses it."""
        graph = self._graph
        description = kind.value + (f" at sizes {list(sizes.values())}" if sizes else "")
        for integers in (self._forward_sampler or self._sampler).integer_ranges:
            try:
                if bytes_needed(graph, sizes) > MOST_SAMPLE_BYTES:
                    return None
                inputs = self._inputs(kind, sizes, integers)
                expected = _compute_safely(self._interpreter, inputs, sizes)
            except (RuntimeError, IndexError, ValueError, ArithmeticError):
                if any(is_integer(getattr(torch, dtype)) for dtype in graph.dtypes()):
                    continue
                return None
            arguments = [*graph.size_carriers(list(sizes.values())), *inputs]
            return _Sample(description, arguments, expected, kind)
        return None

    def _inputs(self, kind: Kind, sizes: dict[str, int], integers: range) -> list[torch.Tensor]:
        if not (self._forward and self._forward_sampler):
            return with_fitting_batch_sizes(self._interpreter, self._sampler.inputs(kind, sizes, integers), sizes)
        forward_sizes = {name: evaluate(size, sizes) for name, size in self._forward.sizes.items()}
        forward, values = Interpreter(self._forward.graph), self._forward_sampler.inputs(kind, forward_sizes, integers)
        values = with_fitting_batch_sizes(forward, values, forward_sizes)
        values += _compute_safely(forward, values, forward_sizes)
        return [
            self._sampler.input(position, Kind.ORDINARY, sizes, integers)
            if source is None
            else self._graph.inputs[position].laid_out(values[source], sizes)
            for position, source in enumerate(self._forward.feeds)
        ]


def _compute_safely(interpreter: Interpreter, inputs: list[torch.Tensor], sizes: dict[str, int]) -> list[torch.Tensor]:
    """No kernel sees an index out of range, which on a GPU would end the process's use of it."""
    checks = OperandChecks(_call_unless_fatal, only_on_cpu=False)
    results = interpreter.run(inputs, sizes, checks.call)
    if not all(checks.valid):
        raise IndexError("an index is out of range, or an integer is divided by zero")
    for result, spec in zip(results, interpreter.graph.output_specs, strict=True):
        if list(result.shape) != [evaluate(size, sizes) for size in spec.shape]:
            raise ValueError("the graph was not traced for these sizes")
    return results


def _call_unless_fatal(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Torch never hands this kernel an empty operand, for which it divides by zero."""
    if operator in (internals.cpu_attention, internals.cpu_attention_gradients) and not all(
        one.numel() for one in args[:3]
    ):
        raise ValueError("the graph was not traced for these sizes")
    return call_operator(operator, args, kwargs)


def _results_of(function: Function, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
    try:
        return list(function(list(arguments)))
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, Declined):
            raise
        raise WrongResult(f"it failed with {summarize(error)}") from None


def _with_nan_for_infinity(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [one.nan_to_num(torch.nan, torch.nan, torch.nan) if one.is_floating_point() else one for one in tensors]


def _has_same_bytes(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left is right or torch.equal(span_of(left).view(torch.uint8), span_of(right).view(torch.uint8))


def _memory(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if tensor.numel() else None


def _names_of_results(graph: Graph) -> list[str]:
    """Each with the operator that makes it, views aside, which is the first place to look for a fault."""

    def maker(value: int) -> str:
        while value >= len(graph.inputs):
            node = graph.nodes[value - len(graph.inputs)]
            if node.operator != GETITEM and not getattr(find_operator(node.operator), "is_view", False):
                return node.operator.rpartition(".")[0]
            value = values_in(node.args)[0]
        return "an input"

    return [f"result {position} (of {maker(value)})" for position, value in enumerate(graph.outputs)]
