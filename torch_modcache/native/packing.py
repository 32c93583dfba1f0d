"""Operators that rearrange weights for the kernels. A preparation holds them, so that happens where a model runs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from torch_modcache.native.library import tensor_array
from torch_modcache.native.program import VERSION, Program
from torch_modcache.native.running import LoadedProgram, ProgramSequence

# As in src/kernels/table.h.
FEATURES_IN_PANEL, _WINOGRAD_POINTS, _WINOGRAD_TRAILER = 64, 36, 16


def _panels_result(weights: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
    features, taps, words = weights.shape
    return weights.new_empty(features + -features % FEATURES_IN_PANEL, taps * words)


def _winograd_result(panels: torch.Tensor) -> torch.Tensor:
    return panels.new_empty(panels.numel() // 9 * _WINOGRAD_POINTS + _WINOGRAD_TRAILER)


@cache
def _one_step(step: str, inputs: int, rank: int) -> ProgramSequence:
    layout = "[s0 s1] [s1 1]" if rank == 2 else "[s0] [1]"
    lines = [f"program {VERSION} symbols {rank} inputs {inputs}", f"%{inputs} = {step}", f"return %{inputs} {layout}"]
    return LoadedProgram(Program("\n".join(lines), [])).by_itself()


def _defined(step: str, parameters: str, result_for: Callable[..., torch.Tensor]) -> Any:
    def run(*operands: torch.Tensor | None) -> torch.Tensor:
        operands += (None,) * (parameters.count("Tensor") - len(operands))
        shape = result_for(*(None if one is None else one.to("meta") for one in operands)).shape
        words = ["_" if one is None else f"%{number}" for number, one in enumerate(operands)]
        given = [one for one in operands if one is not None]
        return _one_step(" ".join([step, *words]), len(given), len(shape)).run(tensor_array(given), shape)[0]

    if not hasattr(torch.ops.modcache, step):  # a notebook may import the package afresh
        torch.library.define(f"modcache::{step}", f"({parameters}) -> Tensor")
        torch.library.impl(f"modcache::{step}", "CPU", run)
        torch.library.impl(f"modcache::{step}", "Meta", result_for)
    return getattr(torch.ops.modcache, step).default


# The weights are [feature, tap, word]. Each feature is multiplied by its factor.
PANELS = _defined("panels", "Tensor weights, Tensor? factors", _panels_result)
WINOGRAD_PANELS = _defined("winograd_panels", "Tensor panels", _winograd_result)


def panel_width() -> int:
    """How many features lie side by side in this processor's panels, which are [panel, line, feature]."""
    lines = torch.arange(2, dtype=torch.int32, device="cpu").repeat(FEATURES_IN_PANEL, 1, 1)
    return int(PANELS(lines, None).flatten().tolist().index(1))
