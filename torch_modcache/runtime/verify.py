"""Compares a plan with eager once before it is trusted. Tracing can take another branch than eager does."""

from collections.abc import Container
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.capture.call import Call
from torch_modcache.capture.structure import Flattened, describe
from torch_modcache.errors import CaptureError, summarize
from torch_modcache.runtime.binding import Binding
from torch_modcache.runtime.comparison import close
from torch_modcache.runtime.program import Program
from torch_modcache.runtime.side_effects import RandomState, tensors_restored

# As a share of a tensor's largest value. Both sides run eager kernels, so they differ only where the path does.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-4, 3e-2


def verify(model: torch.nn.Module, binding: Binding, call: Call, eager_result: Any, shared: Container[int]) -> None:
    plan = binding.router.plan
    sizes = plan.sizes_for(call.layouts)
    if sizes is None or binding.live is None:
        raise CaptureError("the trace does not cover the call that it was made from")
    program, state = Program(binding.router, sizes), binding.live[1]
    sources = call.tensors + state
    changed = [sources[target] for target, _ in plan.updates]

    def outcome(run: Any) -> tuple[str, list[torch.Tensor]]:
        random = RandomState(step.home for step in plan.steps) if plan.random else None
        try:
            with tensors_restored(changed):
                parts = Flattened(run(), shared)
                flags = tuple((tensor.requires_grad, tuple(vars(tensor))) for tensor in parts.tensors)
                tensors = [tensor.clone() for tensor in (*parts.tensors, *changed)] if changed else parts.tensors
                return describe((parts.outline, tuple(parts.leaves), flags)), tensors
        except CaptureError:
            raise
        except Exception as error:
            raise CaptureError(f"comparing the trace with eager failed with {summarize(error)}") from error
        finally:
            if random:
                random.restore()

    def run_plan() -> Any:
        with internals.DisableAutocast():
            return binding.finish(program, program.compute_plainly(call.tensors, state))

    planned = outcome(run_plan)
    half = bool(call.autocast) or any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in sources)
    tolerance = _HALF_PRECISION_TOLERANCE if half else _TOLERANCE
    if not changed and not plan.random and _agree(planned, outcome(lambda: eager_result), tolerance):
        return
    # The result at hand came from an earlier state: of buffers, of the generator, or of a first-call flag.
    if not _agree(planned, outcome(lambda: model.forward(*call.args, **call.kwargs)), tolerance):
        raise CaptureError("the traced graph gives another result than eager")


def _agree(left: tuple[str, list[torch.Tensor]], right: tuple[str, list[torch.Tensor]], tolerance: float) -> bool:
    return left[0] == right[0] and all(_close(a, b, tolerance) for a, b in zip(left[1], right[1], strict=True))


def _close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    # With other strides the caller's .view() would fail.
    return (actual.is_contiguous() or not expected.is_contiguous()) and close(actual, expected, tolerance)
