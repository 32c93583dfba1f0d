"""The one rule for whether a result agrees with torch's.

Integers must be equal. A float may be off by the tolerance times its own size plus the tensor's scale. An element that
is further off still agrees if torch's own result moves about as far when its arithmetic rounds a little differently,
as it does at a near tie, or where large terms cancel.

Lowered precisions move single elements too far for that. There the tolerance limits the norm of the difference.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch

from torch_modcache.devices import Device
from torch_modcache.operators.families import CONVOLUTIONS, RECURRENCES
from torch_modcache.plan.graph import Graph
from torch_modcache.process.interrupts import imports_uninterrupted

HALF_PRECISION = 3e-2
# Of a lowered plan's results against the plain model's, on the call that it is made from.
ALLOWED_ERRORS = {"bf16": 0.04, "int8": 0.12, "int8 weights": 0.12, "int4": 0.3}
# Of code against its graph, which rounds the weights but not the inputs of its layers.
_BF16_CODE, _INTEGER_CODE = 0.08, 0.25
_MASKED = 1e30  # larger values stand for infinity
_TOLERANCES = {
    **dict.fromkeys(("float64", "complex128"), 1e-7),
    **dict.fromkeys(("float32", "complex64"), 1e-4),
    **dict.fromkeys(("float16", "bfloat16", "complex32"), HALF_PRECISION),
}
# The scale is the largest value, unless that is an outlier such as the -1e9 of a mask.
_MOST_TIMES_THE_LOWER_QUARTILE = 100
_SAMPLE_SIZE = 4099
_MOST_SUSPECTS, _MOST_NAMED = 2**16, 6
_NOISE_SHARE_OF_TOLERANCE, _ALLOWED_TIMES_THE_SPREAD, _NOISE_SEEDS = 1 / 4, 4, 4

# Results by name. They may be made one at a time, so that only one of them takes memory.
Results = Iterable[tuple[str, torch.Tensor]]


def tolerance_of(graphs: Iterable[Graph], devices: Iterable[Device] = ()) -> float:
    """That of the lowest precision in which any of the graphs computes on these devices."""
    tolerances = [_TOLERANCES["float64"], *(HALF_PRECISION for one in devices if one.computes_in_half_precision)]
    for graph in graphs:
        dtypes = graph.dtypes()
        tolerances += map(_tolerance_of_dtype, dtypes)
        tolerances += [_BF16_CODE if mark.precision == "bf16" else _INTEGER_CODE for mark in graph.lowered]
        if "float32" in dtypes and _may_lower_float32(graph):
            tolerances.append(HALF_PRECISION)
    return max(tolerances)


def _tolerance_of_dtype(name: str) -> float:
    return _TOLERANCES.get(name, HALF_PRECISION if getattr(torch, name).is_floating_point else 0)


def tolerance_against_the_model(graphs: Collection[Graph], devices: Iterable[Device] = ()) -> float:
    """Lowered weights may cost other inputs twice what they were allowed to cost the first."""
    of_weights = [2 * ALLOWED_ERRORS[mark.precision] for graph in graphs for mark in graph.lowered]
    return max([tolerance_of(graphs, devices), *of_weights])


def is_for_lowered(tolerance: float) -> bool:
    return tolerance > HALF_PRECISION


def usable_pairs(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Flat, in float64, and without the places at which the expected value is not finite or is a mask's."""
    actual, expected = (_numbers(tensor).cpu().double() for tensor in (actual, expected))
    is_usable = expected.abs() < _MASKED
    return (actual, expected) if is_usable.all() else (actual[is_usable], expected[is_usable])


def _differs_in_norm(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """An integer may be a choice among nearly equal values, which lowering changes, so integers are not compared."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return False
    if expected.isnan().any():  # an int8 layer spreads a NaN over all that shares a range with it
        return not actual.isnan().any()
    actual, expected = usable_pairs(actual, expected)
    return not (actual - expected).norm() <= tolerance * expected.norm()


def _may_lower_float32(graph: Graph) -> bool:
    """Whether torch's settings let its kernels compute in TF32 or bfloat16, as cuDNN's convolutions do by default."""
    libraries = torch.backends
    on_gpu = any(spec.device.startswith("cuda") for spec in graph.output_specs)
    products = libraries.cuda.matmul if on_gpu else libraries.mkldnn.matmul  # type: ignore[attr-defined]
    layers: Any = libraries.cudnn if on_gpu else libraries.mkldnn
    settings = [products]
    if graph.has_any_of(CONVOLUTIONS):
        settings.append(layers.conv)
    if graph.has_any_of(RECURRENCES):
        settings.append(layers.rnn)
    return any(setting.fp32_precision in ("tf32", "bf16") for setting in settings)


class _Suspects(NamedTuple):
    """The elements of one result that are beyond the tolerance."""

    order: list[int]  # of the dimensions, in which the positions count
    positions: torch.Tensor
    expected: torch.Tensor
    errors: torch.Tensor
    share_of_each: float  # of the result. Of very many, only some are kept, and each stands for its neighbours.

    def among(self, result: torch.Tensor) -> torch.Tensor:
        return _numbers(result.permute(self.order))[self.positions]

    def without_those_that_move(self, noisy: torch.Tensor) -> "_Suspects":
        remaining = self.errors > _ALLOWED_TIMES_THE_SPREAD * _distance(noisy, self.expected)
        return self._replace(
            positions=self.positions[remaining], expected=self.expected[remaining], errors=self.errors[remaining]
        )

    @property
    def share(self) -> float:
        return len(self.positions) * self.share_of_each


def find_difference(
    actual: Mapping[str, torch.Tensor],
    expected: Results,
    compute_again: Callable[[], Results] | None,
    tolerance: float,
    forgiven_share: float = 0,
) -> str | None:
    """Says which result differs, and shows none of its values. `compute_again` makes the expected results afresh.

    `forgiven_share` of each result's elements may differ.
    """
    suspects: dict[str, _Suspects] = {}
    for name, theirs in expected:
        ours = actual[name]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{name} is {ours.dtype}{list(ours.shape)} in place of {theirs.dtype}{list(theirs.shape)}"
        if is_for_lowered(tolerance):
            if _differs_in_norm(ours, theirs, tolerance):
                return f"{name} differs by over {tolerance:.0%} of its norm"
        elif found := _find_suspects(ours, theirs, tolerance):
            suspects |= {name: found} if found.share > forgiven_share else {}
    if suspects and compute_again:
        suspects = _beyond_rounding(suspects, compute_again, tolerance, forgiven_share)
    for name, found in suspects.items():
        count = len(found.positions)
        kind = "which values are NaN or infinite" if found.errors.isinf().all() else "value"
        others = f", as do {', '.join(list(suspects)[1:_MOST_NAMED])}" if len(suspects) > 1 else ""
        return f"{name} differs in {kind}, at {count} {'place' if count == 1 else 'places'} or more{others}"
    return None


@imports_uninterrupted()
def _beyond_rounding(
    suspects: dict[str, _Suspects], compute_again: Callable[[], Results], tolerance: float, forgiven_share: float
) -> dict[str, _Suspects]:
    from torch_modcache.checking.noise import RoundingNoise  # a dispatch mode, which most processes never need

    # Each pattern of noise is used with both signs, so that one of the two crosses any threshold that is near.
    for seed, sign in ((seed, sign) for seed in range(_NOISE_SEEDS) for sign in (1, -1)):
        try:
            with RoundingNoise(seed, sign * tolerance * _NOISE_SHARE_OF_TOLERANCE):
                wanted = ((name, tensor) for name, tensor in compute_again() if name in suspects)
                # What comes after the last of them is not computed.
                picked = {name: suspects[name].among(tensor) for name, tensor in islice(wanted, len(suspects))}
                del wanted  # which holds that computation's tensors
        except Exception:  # the noise has pushed a value out of some operator's domain
            continue
        remaining = {name: found.without_those_that_move(picked[name]) for name, found in suspects.items()}
        if not (suspects := {name: found for name, found in remaining.items() if found.share > forgiven_share}):
            break
    return suspects


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Flat, real, and of a dtype that every operator takes."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    if flat.is_floating_point():
        return flat.float() if flat.element_size() < 4 else flat
    return flat.long() if flat.dtype in (torch.uint16, torch.uint32, torch.uint64) else flat


def _find_suspects(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> _Suspects | None:
    # As the dimensions lie in memory, so that a channels-last result is not copied.
    order = sorted(range(expected.ndim), key=lambda dim: -expected.stride()[dim])
    actual, expected = _numbers(actual.permute(order)).to(expected.device), _numbers(expected.permute(order))
    if torch.equal(actual, expected):
        return None
    if expected.is_floating_point():
        allowed = tolerance * _scale(expected)
        if (actual - expected).abs_().max() <= allowed:
            return None
        differs = torch.isclose(actual, expected, rtol=tolerance, atol=allowed, equal_nan=True).logical_not_()
    else:
        differs = actual != expected
    positions = differs.nonzero().flatten()
    if not len(positions):
        return None
    step = 1 + len(positions) // _MOST_SUSPECTS
    positions = positions[::step].clone()
    errors = _distance(actual[positions], expected[positions])
    return _Suspects(order, positions, expected[positions], errors, step / len(expected))


def _scale(expected: torch.Tensor) -> float:
    for stride in (len(expected) // _SAMPLE_SIZE | 1, 1):  # all of it, if the sample has only zeros
        sizes = expected[::stride].abs()
        # Infinities and a mask's finfo.min say nothing about the rest, however many they are.
        sizes = sizes[(sizes > 0) & (sizes < torch.finfo(torch.bfloat16).max / 4)].cpu()
        if len(sizes):
            lower_quartile = float(sizes.kthvalue(1 + len(sizes) // 4).values)
            return min(float(sizes.max()), _MOST_TIMES_THE_LOWER_QUARTILE * lower_quartile)
    return 0.0


def _distance(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Infinite where the two are not both finite, or the same kind of value that is not."""
    if not left.is_floating_point():
        gap = (left.cpu().double() - right.cpu().double()).abs().float().to(left.device)
        return gap.clamp(min=(left != right).float())  # large integers can be equal as doubles
    same = (left == right) | (left.isnan() & right.isnan())
    return (left - right).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
