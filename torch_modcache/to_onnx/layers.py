"""Products, convolutions, pooling and attention."""

from typing import Any

import torch

from torch_modcache.plan.expressions import example
from torch_modcache.to_onnx.formulas import chosen, reduced
from torch_modcache.to_onnx.writer import Value, Writer, fixed, require, translates


@translates("mm.default bmm.default")
def _product(writer: Writer, given: dict[str, Any], _: Value) -> str:
    return writer.add("MatMul", given["self"], given["mat2"])


@translates("addmm.default baddbmm.default")
def _added_product(writer: Writer, given: dict[str, Any], result: Value) -> str:
    added, (alpha, beta) = given["self"], fixed(given["alpha"], given["beta"])
    left, right = (given[name] for name in ("mat1", "mat2", "batch1", "batch2") if name in given)
    if result.rank == 2 and alpha == beta == 1 and list(map(example, added.shape)) == [example(result.shape[1])]:
        return writer.add("Gemm", left, right, added)
    product = writer.add("MatMul", left, right)
    product = product if alpha == 1 else writer.add("Mul", product, alpha)
    return writer.add("Add", product, added if beta == 1 else writer.add("Mul", added, beta)) if beta else product


def _for_each_side(numbers: list[Any], count: int) -> list[int]:
    return fixed(*(numbers * count if len(numbers) == 1 else numbers))


@translates("convolution")
def _convolution(writer: Writer, given: dict[str, Any], result: Value) -> str:
    x, weight, sides = given["input"], given["weight"], result.rank - 2
    require(sides in (1, 2) and x.rank == weight.rank)
    strides, pads, dilations = (_for_each_side(given[name], sides) for name in ("stride", "padding", "dilation"))
    settings = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": given["groups"]}
    settings["kernel_shape"] = fixed(*weight.shape[2:])
    if given["transposed"]:
        require(max(dilations) == given["groups"] == 1)
        # The NPU leaves rows unwritten that lie beyond the last product.
        ends = [pad - more for pad, more in zip(pads, _for_each_side(given["output_padding"], sides), strict=True)]
        require(min(ends) >= 0)
        settings["pads"] = pads + ends
        weight = writer.add("Neg", writer.add("Neg", weight))  # a copy, or a Conv of the same weight gets this layout
    operator = "ConvTranspose" if given["transposed"] else "Conv"
    return writer.add(operator, x, weight, *filter(None, [given["bias"]]), **settings)


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(writer: Writer, given: dict[str, Any], _: list[Value]) -> list[str | None]:
    x = given["input"]
    require(x.rank <= 4)
    gain, shift = (
        given[name] or writer.add("Expand", usual, writer.integers(fixed(x.shape[1])))
        for name, usual in (("weight", 1), ("bias", 0))
    )
    statistics = given["running_mean"], given["running_var"]
    return [writer.add("BatchNormalization", x, gain, shift, *statistics, epsilon=given["eps"]), None, None]


def _window_of(given: dict[str, Any]) -> dict[str, Any]:
    """The two libraries round the result's size up in different ways."""
    require(given["self"].rank == 4 and not given["ceil_mode"])
    size = _for_each_side(given["kernel_size"], 2)
    strides, pads = _for_each_side(given["stride"] or size, 2), _for_each_side(given["padding"], 2)
    return {"kernel_shape": size, "strides": strides, "pads": pads * 2}


@translates("max_pool2d_with_indices")
def _max_pool(writer: Writer, given: dict[str, Any], _: list[Value]) -> list[str | None]:
    require(_for_each_side(given["dilation"], 2) == [1, 1])
    return [writer.add("MaxPool", given["self"], **_window_of(given)), None]


@translates("avg_pool2d")
def _average_pool(writer: Writer, given: dict[str, Any], _: Value) -> str:
    require(given["divisor_override"] is None)
    counts_padding = int(given["count_include_pad"] or not any(_for_each_side(given["padding"], 2)))
    return writer.add("AveragePool", given["self"], count_include_pad=counts_padding, **_window_of(given))


@translates("_adaptive_avg_pool2d")
def _adaptive_pool(writer: Writer, given: dict[str, Any], result: Value) -> str:
    x = given["self"]
    require(x.rank == 4)
    if list(map(example, result.shape[2:])) == [1, 1]:
        return reduced(writer, "ReduceMean", x, [2, 3])
    pairs = list(zip(fixed(*x.shape[2:]), fixed(*result.shape[2:]), strict=True))
    require(all(old % new == 0 for old, new in pairs))
    size = [old // new for old, new in pairs]
    return writer.add("AveragePool", x, kernel_shape=size, strides=size)


@translates("upsample_nearest2d.default upsample_bilinear2d.default")
def _resize(writer: Writer, given: dict[str, Any], result: Value) -> str:
    x, is_nearest = given["self"], "nearest" in given["operator"]
    for old, new, scale in zip(x.shape[2:], result.shape[2:], (given["scales_h"], given["scales_w"]), strict=True):
        factor = example(new) // example(old)
        # Between whole multiples, no rounding decides which pixel is nearest.
        require(new == factor * old and scale in (None, factor) if is_nearest or scale else True)
    mode = "asymmetric" if is_nearest else "align_corners" if given["align_corners"] else "half_pixel"
    settings = {"mode": "nearest", "nearest_mode": "floor"} if is_nearest else {"mode": "linear"}
    sizes = writer.integers(result.shape)
    return writer.add("Resize", x, "", "", sizes, coordinate_transformation_mode=mode, **settings)


@translates("_scaled_dot_product_flash_attention_for_cpu scaled_dot_product_attention")
def _attention(writer: Writer, given: dict[str, Any], results: Any) -> Any:
    query, key, value, mask = given["query"], given["key"], given["value"], given["attn_mask"]
    require(query.rank == key.rank == value.rank == 4 and not given["dropout_p"])
    (batch, heads, rows, depth), (_, key_heads, columns, _) = query.shape, key.shape
    fixed(heads, key_heads, depth)
    require(key.shape[0] == batch and value.shape[1] == key_heads)
    scores = writer.add("Mul", query, depth**-0.5 if given["scale"] is None else given["scale"])
    # The heads that share their keys go one below the other.
    grouped, apart = [batch, key_heads, heads // key_heads * rows], [batch, heads, rows]

    def times(left: str, right: Any, inner: Any, outer: Any) -> str:
        if heads == key_heads:
            return writer.add("MatMul", left, right)
        return writer.reshaped(writer.add("MatMul", writer.reshaped(left, [*grouped, inner]), right), [*apart, outer])

    scores = times(scores, writer.add("Transpose", key, perm=[0, 1, 3, 2]), depth, columns)
    if given["is_causal"]:
        scores = writer.add("Add", scores, writer.causal_mask(rows, columns))
    truths = mask and (mask if mask.dtype is torch.bool else writer.truths_of_masks.get(mask.name))
    if truths:  # a row that sees nothing, as with left padding, is to be zero. So it sees everything, and is cleared.
        sees_some = reduced(writer, "ReduceMax", truths, [max(truths.rank - 1, 0)])
        mask = chosen(writer, writer.add("Add", truths, writer.add("Sub", 1, sees_some)), 0, writer.filler(-torch.inf))
    scores = writer.add("Add", scores, mask) if mask else scores
    attended = times(writer.add("Softmax", scores, axis=3), value, columns, value.shape[3])
    attended = writer.add("Mul", attended, sees_some) if truths else attended
    return attended if isinstance(results, Value) else [attended, None]
