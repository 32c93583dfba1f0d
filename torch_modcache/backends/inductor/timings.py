"""Times our kernels beside torch's, once on each host, where either may be the faster."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from torch_modcache.backends import host
from torch_modcache.cache import measurements
from torch_modcache.cache.code import GENERATOR_DIGEST
from torch_modcache.kernels.calling import call_directly
from torch_modcache.kernels.instructions import Instructions
from torch_modcache.kernels.layers import Layers, Settings
from torch_modcache.operators.quantizing import Weight
from torch_modcache.passes.freezing import torch_layers

_RUNS = 7
# Ours also take in what follows a layer, which these timings leave out.
_LEAD_THAT_TORCH_NEEDS = 1.1


class Untimed(Exception):
    """Timing builds a kernel, so it must wait until the tracing lock is free."""

    def __init__(self, contest: str) -> None:
        super().__init__(contest)
        self.contest = contest  # fx adds to the message of an error that passes through it


class Rivals(NamedTuple):
    ours: Callable[[], Any]
    torchs: Callable[[], Any]


def is_ours_faster(contest: str, instructions: Instructions) -> bool:
    if (seconds := measurements.recall(_parts(contest, instructions))) is None:
        raise Untimed(contest)
    return seconds["ours"] < seconds["torchs"] * _LEAD_THAT_TORCH_NEEDS


def measure(contest: str, instructions: Instructions) -> dict[str, float]:
    """By the processor time of one thread, which compilers that run meanwhile disturb little."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            rivals = CONTESTS[contest](instructions)
            turns = [[_seconds(run) for run in rivals] for _ in range(_RUNS)]
    finally:
        torch.set_num_threads(threads)
    seconds = dict(zip(Rivals._fields, map(min, zip(*turns, strict=True)), strict=True))
    measurements.keep(_parts(contest, instructions), seconds)
    return seconds


def _parts(contest: str, instructions: Instructions) -> dict[str, str]:
    versions = {"torch version": str(torch.__version__), "code generator": GENERATOR_DIGEST}
    return {"contest": contest, "instructions": instructions.name, "CPU features": host.cpu_features(), **versions}


def _seconds(run: Callable[[], Any]) -> float:
    start = time.thread_time()
    run()
    return time.thread_time() - start


def _values(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")


def _prepared(instructions: Instructions, use: Callable[[Layers], Any]) -> Callable[[], Any]:
    """The call of the kernel alone, with its operands laid out beforehand."""
    calls = []

    def note(*call: Any) -> torch.Tensor:
        calls.append(partial(call_directly, instructions, *call))
        return calls[-1]()

    use(Layers(instructions, note))
    return calls[-1]


def _live_linear(dtype: torch.dtype, instructions: Instructions) -> Rivals:
    x, weight = _values(256, 768, dtype=dtype), _values(768, 768, dtype=dtype)
    return Rivals(
        _prepared(instructions, lambda ours: ours.live_linear(x, weight, None)), partial(functional.linear, x, weight)
    )


def _packed_linear(precision: str, instructions: Instructions) -> Rivals:
    x, plain = _values(256, 768), _values(768, 768)
    weight = Weight(precision, plain) if precision == "float32" else Weight.of(plain, precision)
    ours = _prepared(instructions, lambda ours: ours.linear(x, weight, None, Settings()))
    return Rivals(ours, partial(torch_layers.linear, x, weight, None, has_int8_products=True))


def _convolution(instructions: Instructions) -> Rivals:
    x, weight = (_values(*shape).permute(0, 3, 1, 2) for shape in ((2, 28, 28, 256), (128, 1, 1, 256)))
    ours = _prepared(instructions, lambda ours: ours.convolution(x, Weight("float32", weight), None, Settings()))
    return Rivals(ours, partial(functional.conv2d, x, weight))


def _attention(dtype: torch.dtype, instructions: Instructions) -> Rivals:
    x = _values(1, 256, 4, 64, dtype=dtype).transpose(1, 2)
    ours = _prepared(
        instructions, lambda ours: ours.attention([x, x, x], None, 0.125, False, dtype is torch.bfloat16, False)
    )
    return Rivals(ours, partial(functional.scaled_dot_product_attention, x, x, x))


CONTESTS: dict[str, Callable[[Instructions], Rivals]] = {
    **{f"live {dtype}": partial(_live_linear, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)},
    **{f"packed {precision}": partial(_packed_linear, precision) for precision in ("float32", "bf16", "int8")},
    **{f"attention {dtype}": partial(_attention, dtype) for dtype in (torch.float32, torch.bfloat16)},
    "convolution": _convolution,
}
