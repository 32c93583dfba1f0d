"""Makes torch's kernels round a little differently, to show which of their results depend on rounding."""

from functools import partial
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.operators.families import RUNNING_STATISTICS, UNINITIALIZED
from torch_modcache.passes.operators import is_dense, named_arguments, short_name
from torch_modcache.spans import span_of

# Primes, so that the pattern of noise lines up with no dimension, and starts elsewhere for each tensor.
_PERIOD, _SHIFT = 32771, 7919

# These move, choose or compare values. Any right implementation of them gives the same bits, ties included.
_EXACT = frozenset(
    """
    _local_scalar_dense _unsafe_index _unsafe_view abs all amax amin aminmax any argmax argmin bucketize cat ceil clamp
    clamp_max clamp_min clone constant_pad_nd copy embedding eq equal fill flip floor full full_like gather ge gt histc
    index index_select isinf isnan kthvalue le lt masked_fill max max_pool2d_with_indices max_pool3d_with_indices
    maximum min minimum ne neg new_full new_ones new_zeros ones ones_like relu repeat roll round scalar_tensor
    select_scatter sign slice_scatter sort stack topk tril triu trunc where zero zeros zeros_like
    """.split()  # noqa: SIM905
)
_KNOWN = ("aten", "modcache")
# Whether these make NaN or infinity of an infinite term depends on the order of their sums and products.
_COMBINE_INFINITIES = frozenset(
    {
        "_log_softmax_backward_data",
        "_softmax_backward_data",
        "native_group_norm",
        "native_layer_norm",
        "std_mean",
        "var_mean",
    }
)
# The position of the first result that only the kernel's own backward can read, and that may be partly uninitialized.
_WORKSPACES = {
    **dict.fromkeys(("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn"), 3),
    **dict.fromkeys(("_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"), 2),
    "_scaled_dot_product_efficient_attention": 1,
    "_embedding_bag_forward_only": 1,
}


def _gelu_of_infinity(given: dict[str, Any], result: torch.Tensor) -> None:
    """OneDNN's kernel gives NaN for it, and torch's own gives infinity."""
    result.masked_fill_(given["self"] == torch.inf, torch.inf)


def _hardtanh_gradient_at_nan(given: dict[str, Any], result: torch.Tensor) -> None:
    """The vector code gives zero, and the scalar code for a row's last elements passes the gradient on."""
    result.masked_fill_(given["self"].isnan(), 0)


def _attention_as_a_product(given: dict[str, Any], results: Any) -> None:
    """The fused kernel lets NaN spread less far than the plain one does."""
    tensors = [given[name] for name in ("query", "key", "value", "attn_mask")]
    settings = {"is_causal": given["is_causal"], "scale": given["scale"], "enable_gqa": True}
    results[0].copy_(internals.plain_attention(*tensors, **settings)[0])


# Torch has two kernels for these, which disagree on values that are not finite. Each puts in the other's result.
_OTHER_KERNELS = {
    "gelu": _gelu_of_infinity,
    "hardtanh_backward": _hardtanh_gradient_at_nan,
    "_scaled_dot_product_flash_attention_for_cpu": _attention_as_a_product,
}


class RoundingNoise(internals.WithoutDynamo, internals.TorchDispatchMode):
    """Scales each float that an arithmetic operator reads or writes by about 1 ± `level`.

    Memory that a kernel leaves undefined gets arbitrary values, so that nothing is expected of it.
    """

    def __init__(self, seed: int, level: float) -> None:
        super().__init__()
        draws = torch.rand(2 * _PERIOD, generator=torch.Generator().manual_seed(seed), device="cpu").double() - 0.5
        self._noise = (draws + draws.sign() / 2) * level
        self._uses, self._is_upwards = 0, level > 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, short_name(func).rstrip("_")
        if name == "_to_copy":
            return self._with_undefined_casts(args[0], func(*args, **kwargs))
        if func.is_view or name in _EXACT or torch.Tag.inplace_view in func.tags or func.namespace not in _KNOWN:
            return func(*args, **kwargs)
        if name in ("sum", "cumsum") and kwargs.get("dtype") in (torch.int32, torch.int64):  # it adds up integers
            return func(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):  # it may return its input
            with self:
                return func.decompose(*args, **kwargs)
        if name in UNINITIALIZED:
            return self._scrambled(func(*args, **kwargs))
        # Noise in what a sum reads stands for the rounding of its partial sums.
        operands = [
            value
            if declared.alias_info or declared.name in RUNNING_STATISTICS
            else _map_tensors(self._perturbed, value)
            for declared, value in zip(internals.schema(func).arguments, args, strict=False)
        ]
        result = func(*operands, **kwargs)
        if name in _OTHER_KERNELS and not all(one.isfinite().all() for one in operands[:3] if torch.is_tensor(one)):
            _OTHER_KERNELS[name](named_arguments(func, operands, kwargs), result)
        if name in _COMBINE_INFINITIES:
            _map_tensors(_swap_nan_and_infinity, result)
        _map_tensors(partial(self._perturbed, in_place=True), result)
        if func is internals.grouped_product and result.ndim == 2:
            _spoil_beyond_groups(named_arguments(func, args, kwargs), result, torch.nan if self._is_upwards else 0)
        if name in _WORKSPACES:
            _map_tensors(self._scrambled, result[_WORKSPACES[name] :])
        return result

    def _perturbed(self, tensor: torch.Tensor, in_place: bool = False) -> torch.Tensor:
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        if not is_inexact or tensor.layout is not torch.strided or tensor.is_nested or not tensor.data_ptr():
            return tensor
        if not len(span := span_of(tensor)):
            return tensor
        self._uses += 1
        dtype = torch.float64 if span.dtype in (torch.float64, torch.complex128) else torch.float32
        block = self._noise[self._uses * _SHIFT % _PERIOD :][: min(len(span), _PERIOD)]
        factors = (1 + block).to(span.device, dtype)
        if in_place and is_dense(tensor):
            _scale_periodically(span, factors, span)
            return tensor
        _scale_periodically(span, factors, scaled := torch.empty_like(span))
        scaled = scaled.as_strided(tensor.shape, tensor.stride())
        return tensor.copy_(scaled) if in_place else scaled

    def _scrambled(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is torch.strided:
            if tensor.is_floating_point() or tensor.is_complex():
                span_of(tensor).fill_(torch.nan if self._is_upwards else 0)
            else:
                span_of(tensor).fill_(self._extreme(tensor.dtype))
        return tensor

    def _with_undefined_casts(self, source: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        """C++ leaves open what becomes of a float that no integer of the type can hold."""
        is_integer = not (result.is_floating_point() or result.is_complex() or result.dtype is torch.bool)
        if is_integer and source.is_floating_point() and source.device == result.device:
            limits = torch.iinfo(result.dtype)
            fits = (source > float(limits.min) - 1) & (source < float(limits.max) + 1)
            result.masked_fill_(~fits, self._extreme(result.dtype))
        return result

    def _extreme(self, dtype: torch.dtype) -> int:
        if dtype is torch.bool:
            return self._is_upwards
        return torch.iinfo(dtype).max if self._is_upwards else torch.iinfo(dtype).min


def _scale_periodically(flat: torch.Tensor, factors: torch.Tensor, out: torch.Tensor) -> None:
    """By broadcasting, since a factor for each element would take as much memory and time again."""
    rest = len(flat) % len(factors)
    whole = len(flat) - rest
    torch.mul(flat[:whole].view(-1, len(factors)), factors, out=out[:whole].view(-1, len(factors)))
    if rest:
        torch.mul(flat[whole:], factors[:rest], out=out[whole:])


def _spoil_beyond_groups(given: dict[str, Any], result: torch.Tensor, filler: float) -> None:
    """A grouped product leaves what follows its last group undefined."""
    (result if given["self"].ndim == 2 else result.t())[int(given["offs"][-1]) :] = filler


def _swap_nan_and_infinity(tensor: torch.Tensor) -> None:
    if tensor.is_floating_point():
        torch.nan_to_num(tensor, torch.inf, torch.nan, torch.nan, out=tensor)


def _map_tensors(function: Any, value: Any) -> Any:
    return fx.node.map_aggregate(value, lambda item: function(item) if isinstance(item, torch.Tensor) else item)
