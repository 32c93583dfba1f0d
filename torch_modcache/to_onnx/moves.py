"""Views, copies and new tensors. ONNX has no layouts, so all of them give dense results."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch

from torch_modcache.plan.expressions import example
from torch_modcache.to_onnx.writer import Value, Writer, fixed, require, translates

moves = partial(translates, only_moves=True)


@moves("alias detach clone contiguous lift_fresh_copy _to_copy")
def _same(writer: Writer, given: dict[str, Any], result: Value) -> str:
    require(result.dtype.is_floating_point or given["self"].dtype is torch.bool)
    return writer.name_of(given["self"])


@moves("view.default _unsafe_view reshape squeeze unsqueeze")
def _reshape(writer: Writer, given: dict[str, Any], result: Value) -> str:
    return writer.reshaped(given["self"], result.shape)


@moves("t transpose.int permute")
def _permute(writer: Writer, given: dict[str, Any], result: Value) -> str:
    if result.rank < 2:
        return writer.name_of(given["self"])
    order = [dim % result.rank for dim in given.get("dims", range(result.rank))]
    if "dims" not in given:
        one, other = given.get("dim0", 0), given.get("dim1", 1)
        order[one], order[other] = order[other], order[one]
    return writer.add("Transpose", given["self"], perm=order)


def expanded(writer: Writer, operand: Any, result: Value) -> str:
    if isinstance(operand, Value) and list(map(str, operand.shape)) == list(map(str, result.shape)):
        return writer.name_of(operand)
    return writer.add("Expand", operand, writer.integers(result.shape)) if result.rank else writer.name_of(operand)


@moves("expand")
def _expand(writer: Writer, given: dict[str, Any], result: Value) -> str:
    return expanded(writer, given["self"], result)


@translates("copy.default")
def _copy(writer: Writer, given: dict[str, Any], result: Value) -> str:
    return expanded(writer, given["src"], result)


@moves("repeat")
def _repeat(writer: Writer, given: dict[str, Any], result: Value) -> str:
    x = given["self"]
    padded = writer.reshaped(x, [1] * (result.rank - x.rank) + list(x.shape))
    return writer.add("Tile", padded, writer.integers(given["repeats"] or [1]))


def _stretch(writer: Writer, x: Any, dim: int, start: Any, stop: Any, step: Any = 1) -> str:
    return writer.add("Slice", x, *(writer.integers([number]) for number in (start, stop, dim, step)))


@moves("slice.Tensor")
def _slice(writer: Writer, given: dict[str, Any], result: Value) -> str:
    x, dim, step = given["self"], given["dim"] % result.rank, given["step"]
    start = 0 if given["start"] is None else given["start"]
    start = torch.sym_max(start + x.shape[dim], 0) if start < 0 else start
    return _stretch(writer, x, dim, start, start + (result.shape[dim] - 1) * step + 1, step)


def _item(writer: Writer, x: Value, dim: int, index: Any, result: Value) -> str:
    return writer.reshaped(_stretch(writer, x, dim % x.rank, index, index + 1), result.shape)


@moves("select.int")
def _select(writer: Writer, given: dict[str, Any], result: Value) -> str:
    x, dim, index = given["self"], given["dim"], given["index"]
    return _item(writer, x, dim, index + x.shape[dim] if index < 0 else index, result)


@moves("unbind.int")
def _unbind(writer: Writer, given: dict[str, Any], results: list[Value]) -> list[str]:
    return [_item(writer, given["self"], given["dim"], index, result) for index, result in enumerate(results)]


@moves("split split_with_sizes unsafe_split")
def _split(writer: Writer, given: dict[str, Any], results: list[Value]) -> list[str]:
    x = given["self"]
    dim = given["dim"] % x.rank
    bounds = list(accumulate((result.shape[dim] for result in results), initial=0))
    return [_stretch(writer, x, dim, bounds[n], bounds[n + 1]) for n in range(len(results))]


def _joined(writer: Writer, parts: list[Any], dim: int) -> str:
    return writer.add("Concat", *parts, axis=dim) if len(parts) > 1 else writer.name_of(parts[0])


@moves("cat.default")
def _cat(writer: Writer, given: dict[str, Any], result: Value) -> str:
    return _joined(writer, [one for one in given["tensors"] if not one.is_empty], given["dim"] % result.rank)


@moves("stack")
def _stack(writer: Writer, given: dict[str, Any], result: Value) -> str:
    dim = given["dim"] % result.rank
    shape = [*result.shape[:dim], 1, *result.shape[dim + 1 :]]
    return _joined(writer, [writer.reshaped(one, shape) for one in given["tensors"]], dim)


@moves("roll")
def _roll(writer: Writer, given: dict[str, Any], result: Value) -> str:
    require(given["dims"])
    x = writer.name_of(given["self"])
    for shift, dim in zip(given["shifts"], (dim % result.rank for dim in given["dims"]), strict=True):
        size = result.shape[dim]
        if (cut := -shift % size) != 0:
            x = _joined(writer, [_stretch(writer, x, dim, cut, size), _stretch(writer, x, dim, 0, cut)], dim)
    return x


@translates("constant_pad_nd")
def _pad(writer: Writer, given: dict[str, Any], result: Value) -> str:
    amounts = [*given["pad"], *[0] * (2 * result.rank - len(given["pad"]))]
    require(all(amount >= 0 for amount in amounts))
    if not any(map(example, amounts)) and all(amount == 0 for amount in amounts):
        return writer.name_of(given["self"])
    pads = writer.integers([*amounts[-2::-2], *amounts[::-2]])
    return writer.add("Pad", given["self"], pads, writer.scalar(*fixed(given["value"])))


@translates("scalar_tensor full full_like new_full zeros zeros_like new_zeros ones ones_like new_ones")
@translates("empty empty_like new_empty")
def _filled(writer: Writer, given: dict[str, Any], result: Value) -> str:
    number = given.get("s", given.get("fill_value", int("ones" in given["operator"])))
    return expanded(writer, writer.filler(number), result)
