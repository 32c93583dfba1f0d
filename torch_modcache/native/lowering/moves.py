"""The steps for operators that compute little or nothing: views, copies, constants, pooling and plain products."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_modcache.native.lowering.fusion import Values
from torch_modcache.native.lowering.operands import Operands
from torch_modcache.native.lowering.terms import FLOATS, FUSED_DTYPES, Stored, Term, instructions_for, loaded
from torch_modcache.native.lowering.typed_graph import used_items
from torch_modcache.native.lowering.writer import Slot, Unsupported, Writer
from torch_modcache.plan.expressions import SymbolicArgument
from torch_modcache.plan.graph import find_operator
from torch_modcache.symbolic.traced import VALUE

_TO_THE_END = 2**63 - 1
_LONGEST_STEP = 16  # of a range, which is made whole and then sliced


class Site(NamedTuple):
    """One operator of a graph, and the program that is being written."""

    node: fx.Node
    given: dict[str, Any]
    values: Values

    def example(self, name: str = "self") -> torch.Tensor:
        example: torch.Tensor = self.given[name].meta[VALUE]
        return example

    def slot(self, name: str = "self") -> Slot:
        slot: Slot = self.values[self.given[name]]
        return slot

    def dim(self, name: str = "dim") -> int:
        if not self.example().ndim:
            raise Unsupported
        return int(self.given[name]) % self.example().ndim

    def step(self, name: str, *arguments: Any) -> Slot:
        return self.values.writer.step(name, *arguments)


# Each returns the slot of the operator's result, or a list of them.
WAYS: dict[Any, Callable[[Site], Any]] = {}


def _for(names: str) -> Callable[[Callable[[Site], Any]], Callable[[Site], Any]]:
    def register(way: Callable[[Site], Any]) -> Callable[[Site], Any]:
        WAYS.update({find_operator(f"aten.{name}"): way for name in names.split()})
        return way

    return register


def _sum(*terms: Any) -> Any:
    if all(type(term) is int for term in terms):
        return sum(terms)
    return SymbolicArgument(["+", *(term.number if isinstance(term, SymbolicArgument) else term for term in terms)])


@_for("alias.default detach.default clone.default lift_fresh_copy.default")
def _same(site: Site) -> Slot:
    """No step changes a value, and the library copies a result that would share memory with an input or a result."""
    return site.slot()


@_for("reshape.default")
def _reshape(site: Site) -> Slot:
    return site.step("reshape", site.slot(), site.given["shape"])


@_for("expand.default")
def _expand(site: Site) -> Slot:
    return site.step("expand", site.slot(), site.given["size"])


@_for("permute.default")
def _permute(site: Site) -> Slot:
    return site.step("permute", site.slot(), [dim % site.example().ndim for dim in site.given["dims"]])


@_for("t.default transpose.int")
def _transpose(site: Site) -> Slot:
    dims = list(range(site.example().ndim))
    if len(dims) < 2:
        return site.slot()
    one, other = site.given.get("dim0", 0), site.given.get("dim1", 1)
    dims[one], dims[other] = dims[other], dims[one]
    return site.step("permute", site.slot(), dims)


@_for("unsqueeze.default")
def _unsqueeze(site: Site) -> Slot:
    return site.step("unsqueeze", site.slot(), site.given["dim"] % (site.example().ndim + 1))


@_for("squeeze.default squeeze.dim squeeze.dims")
def _squeeze(site: Site) -> Slot:
    """The trace has made it a condition whether each of these sizes is one."""
    shape, slot = site.example().shape, site.slot()
    named = site.given.get("dim", range(len(shape)))
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1 and not {dim, dim - len(shape)}.isdisjoint([named] if isinstance(named, int) else named):
            slot = site.step("squeeze", slot, dim)
    return slot


@_for("slice.Tensor")
def _slice(site: Site) -> Slot:
    start, end, step = (site.given[name] for name in ("start", "end", "step"))
    bounds = (start or 0, _TO_THE_END if end is None else end, step)
    return site.slot() if bounds == (0, _TO_THE_END, 1) else site.step("slice", site.slot(), site.dim(), *bounds)


@_for("select.int")
def _select(site: Site) -> Slot:
    return site.step("select", site.slot(), site.dim(), site.given["index"])


@_for("split.Tensor split_with_sizes.default unsafe_split.Tensor")
def _split(site: Site) -> list[Slot | None]:
    lengths = site.given.get("split_sizes") or [site.given.get("split_size")] * len(site.node.meta[VALUE])
    if len(lengths) > 16 and not all(type(length) is int for length in lengths):
        raise Unsupported  # the sums would be nested too deeply
    used = used_items(site.node)
    return [
        site.step("slice", site.slot(), site.dim(), start, stop, 1) if position in used else None
        for position, (start, stop) in enumerate(pairwise(accumulate(lengths, _sum, initial=0)))
    ]


@_for("unbind.int")
def _unbind(site: Site) -> list[Slot | None]:
    used, count = used_items(site.node), len(site.node.meta[VALUE])
    return [site.step("select", site.slot(), site.dim(), n) if n in used else None for n in range(count)]


@_for("cat.default stack.default")
def _join(site: Site) -> Slot:
    result, is_stack = site.node.meta[VALUE], site.node.target is torch.ops.aten.stack.default
    # Torch lets an empty tensor of one dimension be joined to anything.
    parts = [part for part in site.given["tensors"] if is_stack or part.meta[VALUE].ndim == result.ndim]
    if any(part.meta[VALUE].dtype is not result.dtype for part in parts):
        raise Unsupported
    slots, dim = [site.values[part] for part in parts], site.given["dim"] % result.ndim
    if is_stack:
        slots = [site.step("unsqueeze", slot, dim) for slot in slots]
    return site.step("cat", slots, dim) if slots[1:] else slots[0]


def _scalar(site: Site, number: Any) -> Slot:
    return scalar(site.values.writer, number, site.node.meta[VALUE].dtype)


def scalar(writer: Writer, number: Any, dtype: torch.dtype) -> Slot:
    """A tensor without dimensions."""
    if dtype not in FUSED_DTYPES:
        raise Unsupported
    term = Operands({"number": number}, dtype, _no_tensors)["number"]
    return writer.step("fused", " ; ".join(instructions_for([Stored(term, dtype)])))


def _no_tensors(node: fx.Node) -> Any:
    raise Unsupported


@_for("scalar_tensor.default")
def _scalar_tensor(site: Site) -> Slot:
    return _scalar(site, site.given["s"])


def _filling(number: int | None) -> Callable[[Site], Slot]:
    """The result is one element, repeated."""

    def fill(site: Site) -> Slot:
        element = _scalar(site, site.given.get("fill_value", site.given.get("value")) if number is None else number)
        if "size" in site.given:
            return site.step("expand", element, site.given["size"])
        return site.step("expand_as", element, site.slot())

    return fill


_for("zeros.default new_zeros.default zeros_like.default zero.default")(_filling(0))
_for("ones.default new_ones.default ones_like.default")(_filling(1))
_for("full.default new_full.default full_like.default fill.Scalar")(_filling(None))


@_for("copy.default")
def _copy(site: Site) -> Slot:
    source, dtypes = site.slot("src"), (site.example("src").dtype, site.example().dtype)
    if site.example("src").ndim > site.example().ndim or not (dtypes[0] is dtypes[1] or set(dtypes) <= set(FLOATS)):
        raise Unsupported
    if dtypes[0] is not dtypes[1]:
        source = site.step("fused", " ; ".join(instructions_for([Stored(loaded(source, dtypes[0]), dtypes[1])])))
    return site.step("expand_as", source, site.slot())


@_for("arange.default arange.start arange.start_step")
def _arange(site: Site) -> Slot:
    start, end, step = site.given.get("start", 0), site.given["end"], site.given.get("step", 1)
    dtype = site.node.meta[VALUE].dtype
    are_integers = all(type(bound) in (int, SymbolicArgument) for bound in (start, end)) and type(step) is int
    if not (are_integers and 0 < step <= _LONGEST_STEP and dtype in (torch.int64, torch.int32, torch.float32)):
        raise Unsupported
    slot = site.step("arange", start, end)
    slot = slot if step == 1 else site.step("slice", slot, 0, 0, _TO_THE_END, step)
    if dtype is torch.int64:
        return slot
    term = loaded(slot, torch.int64)
    term = Term("to_float", (term,)) if dtype is torch.float32 else term
    return site.step("fused", " ; ".join(instructions_for([Stored(term, dtype)])))


@_for("constant_pad_nd.default")
def _pad(site: Site) -> Slot:
    amounts, rank = site.given["pad"], site.example().ndim
    before, after = ([*amounts[side::2], *[0] * rank][:rank][::-1] for side in (0, 1))
    return site.step("pad", site.slot(), _scalar(site, site.given["value"]), before, after)


@_for("slice_backward.default")
def _slice_backward(site: Site) -> Slot:
    shape, dim = site.given["input_sizes"], site.given["dim"]
    length, start, end, step = shape[dim], *(site.given[name] for name in ("start", "end", "step"))
    if step != 1 or not all(type(number) is int for number in (length, start, end)):
        raise Unsupported
    kept, before, after = range(length)[start:end], [0] * len(shape), [0] * len(shape)
    before[dim], after[dim] = kept.start, length - kept.start - len(kept)
    return site.step("pad", site.slot("grad_output"), _scalar(site, 0), before, after)


@_for("embedding.default")
def _embedding(site: Site) -> Slot:
    if site.example("weight").ndim != 2:
        raise Unsupported
    return site.step("embedding", site.slot("weight"), site.slot("indices"))


@_for("max_pool2d_with_indices.default")
def _max_pool(site: Site) -> list[Slot | None]:
    def pair(numbers: Any) -> list[Any]:
        return [numbers] * 2 if isinstance(numbers, int) else [numbers[0], numbers[-1]]

    given, x = site.given, site.example()
    window, (above, beside) = pair(given["kernel_size"]), pair(given["padding"])
    numbers = [*window, *pair(given["stride"] or window), above, above, beside, beside]
    is_plain = pair(given["dilation"]) == [1, 1] and not given["ceil_mode"] and list(used_items(site.node)) == [0]
    if not (is_plain and x.ndim == 4 and x.dtype in FLOATS and all(type(number) is int for number in numbers)):
        raise Unsupported
    if x.shape[1] < 8:  # the kernel's vectors run along the channels
        raise Unsupported
    return [site.step("max_pool", site.slot(), *numbers), None]


@_for("bmm.default")
def _products(site: Site) -> Slot:
    if site.example().dtype is not torch.float32:
        raise Unsupported
    return site.step("product", site.slot(), site.slot("mat2"), None)


@_for("_grouped_mm.default")
def _grouped_product(site: Site) -> Slot:
    left, given = site.example(), site.given
    is_of_experts = (left.ndim, site.example("mat2").ndim) == (2, 3) and given["offs"] and not given["bias"]
    if not (is_of_experts and left.dtype in FLOATS and site.node.meta[VALUE].dtype is left.dtype):
        raise Unsupported
    return site.step("grouped_product", site.slot(), site.slot("mat2"), site.slot("offs"))


@_for("mm.default addmm.default")
def _product(site: Site) -> Slot:
    *bias, left, right = site.node.args[:3]
    result = site.node.meta[VALUE]
    has_plain_bias = all(one.meta[VALUE].shape == result.shape[1:] for one in bias)  # type: ignore[union-attr]
    if result.dtype not in FLOATS or site.node.kwargs or not has_plain_bias:
        raise Unsupported
    return site.step("product", site.values[left], site.values[right], site.values[bias[0]] if bias else None)
