"""Mutates the programs of small models, and their operands, for the runtime under the sanitizers.

`python tests/support/program_fuzzing.py SECONDS` runs it at length.
"""

import math
import os
import random
import re
import subprocess
import sys
import time
from typing import NamedTuple
from unittest import mock

import torch
from cpp_driver import sanitized_runtime
from helpers import Forward, wrap
from torch import nn
from torch.nn import functional

import torch_modcache as modcache
from torch_modcache import internals
from torch_modcache.native.running import ProgramFunction

# As torch numbers them. The runtime passes complex64 on without knowing it.
DTYPES = {
    **dict(zip([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], range(5), strict=True)),
    **{torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.complex64: 9, torch.bool: 11, torch.bfloat16: 15},
}
SMALL_NUMBERS = [0, 1, 1, 2, 2, 3, 4, 5, 7, 15, 16, 17, 31, 33, 64, 65]
ODD_NUMBERS = [-1, -2, 12, 96, 255, 2**16, 2**31, 2**32 + 1, 2**48, 2**62, 2**63 - 1, -(2**63), 2**64]
ODD_WORDS = ["", "_", "[", "]", "(", ")", ";", "\n", "\0", "nan", "s0", "s9", "(// 1 0)", "(** 2 64)", "(+ " * 40]
KINDRED_WORDS = [
    ["float32", "bfloat16", "float16", "float64", "int64", "int32", "uint8", "bool"],
    ["float32", "bf16", "int8", "int8_weights", "int4", "winograd", "depthwise", "grouped"],
    ["none", "relu", "relu6", "gelu", "silu", "hardswish"],
    ["tanh", "gru", "lstm"],
]
# A step that asks for more memory is refused, which keeps each case short.
SANITIZER_OPTIONS = "allocator_may_return_null=1:max_allocation_size_mb=4"


class Operand(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    strides: list[int]


class Case(NamedTuple):
    text: str
    bindings: list[str]
    sizes: list[int]
    operands: list[Operand]
    contents: int = 0  # the seed of the operands' bytes

    def encoded(self):
        def counted(items):
            return " ".join(map(str, [len(items), *items]))

        texts = [f"{len(text)} {text}" for text in (self.text, *self.bindings)]
        operands = [f"{DTYPES[dtype]} {counted(shape)} {counted(strides)}" for dtype, shape, strides in self.operands]
        return f"{texts[0]} {counted(texts[1:])} {counted(self.sizes)} {self.contents} {counted(operands)}\n"


PREPARATION = Case(
    "program 1 symbols 0 inputs 3\n%3 = panels %0 %1\n%4 = winograd_panels %3\n%5 = panels %2 _\nreturn",
    bindings=[],
    sizes=[],
    operands=[
        Operand(torch.float32, [20, 9, 3], [27, 1, 9]),
        Operand(torch.float32, [20], [1]),
        Operand(torch.bfloat16, [20, 1, 2], [2, 2, 1]),
    ],
)

# Written out, because inference checks infinite values strictly and would give these gradients to torch.
ATTENTION_GRADIENTS = Case(
    "program 1 symbols 0 inputs 1\n%1 %2 = attention %0 %0 %0 _ _ _ _ 1 0 float32\n"
    "%3 %4 %5 = attention_gradients %0 %0 %0 _ %1 %2 %0 _ 1\nreturn",
    bindings=[],
    sizes=[],
    operands=[Operand(torch.float32, [2, 2, 18, 8], [288, 144, 8, 1])],
)


def _moves(self, x, ids):
    rows = self.table(ids) + torch.arange(x.shape[1])[:, None]
    joined = torch.cat([x, rows.transpose(1, 2).flatten(1).view_as(x), x[:, :1].expand_as(x)], 1)
    padded = functional.pad(joined[:, 1::2], [2, -1])
    return padded.cumsum(1).softmax(-1), padded[:, 0].unsqueeze(0).squeeze(0).clone() > 0, ids * 2 + 1, x.lgamma()


def _attention(self, query, cache, mask):
    keys = torch.cat([cache, query[:, :1]], 2)
    masked = functional.scaled_dot_product_attention(query, keys, keys, mask, enable_gqa=True)
    return masked, functional.scaled_dot_product_attention(cache, cache, cache, is_causal=True)


def _other_products(self, x, experts, offsets):
    return torch.bmm(experts, experts.mT), functional.grouped_mm(x, experts.mT, offs=offsets)


def _gradients(self, x):
    aten, norm = torch.ops.aten, self.norm
    normed, *statistics = internals.batch_norm_functional(
        x, norm.weight, None, norm.bias, norm.weight, True, 0.1, 1e-5
    )[:3]
    of_norm = aten.native_batch_norm_backward(normed, x, norm.weight, None, None, *statistics, True, 1e-5, [True] * 3)
    settings = [[2, 2], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3]
    of_convolution = aten.convolution_backward(x[:, :, ::2, ::2], x, self.convolution.weight, [16], *settings)
    return of_norm, of_convolution


def _models():
    def layers():
        return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 70))

    def images():
        return nn.Sequential(
            *[nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)],
            *[nn.MaxPool2d(3, 2, 1), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 20, 1, stride=2)],
        )

    for rows, precision in [(3, None), (3, "bf16"), (20, "int8"), (2, "int8"), (2, "int4")]:
        yield layers(), [torch.randn(rows, 64)], {"freeze": True, "precision": precision}
    for rows in (2, 130):
        yield nn.Linear(6, 33), [torch.randn(rows, 6)], {}
    for precision in (None, "int8"):
        yield images(), [torch.randn(1, 3, 12, 13)], {"freeze": True, "precision": precision}
    light = [nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 1), nn.GroupNorm(4, 16)]
    others = [nn.Conv2d(16, 16, 3, groups=4), nn.Conv2d(16, 9, 2, dilation=2), nn.ConvTranspose2d(9, 17, 3, 2)]
    yield nn.Sequential(*light, *others), [torch.randn(2, 3, 7, 9)], {"freeze": True}
    yield (
        Forward(_other_products),
        [torch.randn(9, 8), torch.randn(2, 12, 8), torch.tensor([0, 0], dtype=torch.int32)],
        {},
    )
    wide = nn.Sequential(nn.Conv2d(3, 256, 1), nn.ReLU(), nn.Conv2d(256, 8, 1))
    yield wide, [torch.randn(1, 3, 12, 11)], {"freeze": True, "precision": "int8"}
    trained = Forward(_gradients, norm=nn.BatchNorm2d(16), convolution=nn.Conv2d(16, 16, 3))
    yield trained, [torch.randn(2, 16, 16, 17)], {}
    for queries in (1, 6):
        operands = [torch.randn(2, 2, queries, 8), torch.randn(2, 1, 5, 8), torch.randn(2, 1, queries, 5 + queries)]
        yield Forward(_attention), operands, {}
    yield Forward(_moves, table=nn.Embedding(5, 4)), [torch.randn(2, 3, 4), torch.randint(5, (2, 3))], {"dynamic": True}
    yield nn.LSTM(4, 5, bidirectional=True), [torch.randn(3, 2, 4)], {"freeze": True}
    yield nn.GRU(4, 5), [torch.randn(3, 2, 4)], {}


@torch.no_grad()
def lowered_cases():
    """Each program that these models run, with the layouts of the operands that it last had."""
    cases, call = {}, ProgramFunction.__call__

    def recorded(self, arguments):
        loaded, first = self.loaded, bool(self.loaded.symbol_count)
        sizes = list(arguments[0].shape[-loaded.symbol_count :]) if first else []
        operands = [Operand(one.dtype, list(one.shape), list(one.stride())) for one in arguments[first:]]
        bindings = [one.binding() or "" for one in loaded.calls]
        cases[len(models), loaded.program.text] = Case(loaded.program.text, bindings, sizes, operands)
        return call(self, arguments)

    models = []
    # oneDNN's LSTM does not check its operands, which is beyond the runtime's reach.
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with mock.patch.object(ProgramFunction, "__call__", recorded), without_onednn:
        for model, inputs, options in _models():
            models.append(model)
            modcache.warmup(wrap(model.eval(), backend="native", cache=False, strict=True, **options), *inputs)
    return [*cases.values(), PREPARATION, ATTENTION_GRADIENTS]


def _mutated_text(rng, text, vocabulary):
    words = re.findall(r"[^\s()\[\]]+|.|\n", text)
    arguments = [n for n, word in enumerate(words) if word[-1].isalnum() and words[n + 2 : n + 3] != ["="]]
    word = words[position := rng.choice(arguments)]
    if rng.random() < 0.15:
        words[rng.randrange(len(words))] = rng.choice([*ODD_WORDS, rng.choice(words)])
    elif kin := next((names for names in KINDRED_WORDS if word in names), None):
        words[position] = rng.choice(kin)
    elif word[0] == "%":
        words[position] = rng.choice([one for one in words[: position + 1] if one[0] in "%_"])
    elif word.lstrip("-s").isdigit():
        words[position] = str(rng.choice(SMALL_NUMBERS if rng.random() < 0.7 else ODD_NUMBERS))
    else:
        words[position] = rng.choice(vocabulary)
    return "".join(words)


def _dense(operand, shape, order):
    strides, stride = [0] * len(shape), 1
    for dim in order:
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    return operand._replace(shape=shape, strides=strides)


def _with_shape(operand, shape):
    return _dense(operand, shape, sorted(range(len(shape)), key=lambda dim: (operand.strides[dim], -dim)))


def _mutated_operand(rng, operand):
    shape, strides, dim = list(operand.shape), list(operand.strides), rng.randrange(max(len(operand.shape), 1))
    match rng.randrange(5) if shape else 0:
        case 0:
            return operand._replace(dtype=rng.choice(list(DTYPES)))
        case 1:
            shape[dim] = max(rng.choice([0, 1, shape[dim] - 1, shape[dim] + 1]), 0)
            return _with_shape(operand, shape)
        case 2:
            strides[dim] = rng.choice([0, 1, strides[dim] + 1])
            return operand._replace(strides=strides)
        case 3:
            return _dense(operand, shape, rng.sample(range(len(shape)), len(shape)))
    shape[dim : dim + 1] = rng.choice([[], [1, shape[dim]]])
    return _dense(operand, shape, reversed(range(len(shape))))


def _resized(rng, case):
    """One size changes wherever it stands, so that the operands still fit each other and the kernels run."""
    old = rng.choice([size for operand in case.operands for size in operand.shape if size > 1] or [2])
    new = rng.choice(SMALL_NUMBERS)
    operands = [_with_shape(one, [new if size == old else size for size in one.shape]) for one in case.operands]
    if any(math.prod(one.shape) > 2**16 for one in operands):
        return case
    sizes = [new if size == old else size for size in case.sizes]
    return case._replace(text=re.sub(rf"(?<=[ \[]){old}\b", str(new), case.text), sizes=sizes, operands=operands)


def mutated(rng, case, vocabulary):
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        way, operands = rng.random(), list(case.operands)
        if way < 0.55 or not operands:
            case = case._replace(text=_mutated_text(rng, case.text, vocabulary))
        elif way < 0.75:
            position = rng.randrange(len(operands))
            operands[position] = _mutated_operand(rng, operands[position])
            case = case._replace(operands=operands)
        elif way < 0.8 and case.sizes:
            case = case._replace(sizes=[rng.choice([size, *ODD_NUMBERS[:-1]]) for size in case.sizes])
        else:
            case = _resized(rng, case)
    return case._replace(contents=rng.choice([0, 0, 0, rng.randrange(1, 1000)]))


def outcomes(cases):
    """Raises, with the case, if a sanitizer ends the process."""
    text = "".join(case.encoded() for case in cases)
    environment = {**os.environ, "ASAN_OPTIONS": SANITIZER_OPTIONS, "OMP_NUM_THREADS": "2"}
    run = subprocess.run(sanitized_runtime(), input=text, env=environment, capture_output=True, text=True, timeout=300)
    found = run.stdout.split()
    report = run.stderr[max(run.stderr.find("ERROR: "), run.stderr.find("runtime error") - 200, 0) :][:4000]
    assert run.returncode == 0 and len(found) == len(cases), f"{cases[len(found) :][:1]}\n{report}"
    return found


def fuzz(cases, seed, rounds):
    rng, vocabulary = random.Random(seed), sorted({word for one in cases for word in re.findall(r"[a-z]\w+", one.text)})
    return outcomes([mutated(rng, rng.choice(cases), vocabulary) for _ in range(rounds)])


if __name__ == "__main__":
    originals, deadline, seeds = lowered_cases(), time.monotonic() + float(sys.argv[1]), 0
    while time.monotonic() < deadline:
        fuzz(originals, seeds := seeds + 1, 5000)
    print(f"{seeds * 5000} mutated programs, and the sanitizers found nothing")
