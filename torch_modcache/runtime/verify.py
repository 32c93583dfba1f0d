"""Compares a plan with eager once before it is trusted. Tracing can take another branch than eager does."""

from collections.abc import Callable, Container
from functools import partial

import torch

from torch_modcache import internals
from torch_modcache.capture.call import Call
from torch_modcache.capture.capture import Observation
from torch_modcache.capture.changes import outcome_of
from torch_modcache.capture.structure import Flattened, describe
from torch_modcache.errors import CaptureError, summarize
from torch_modcache.runtime.binding import Binding
from torch_modcache.runtime.comparison import close
from torch_modcache.runtime.program import Program
from torch_modcache.runtime.side_effects import RandomState, tensors_restored

# As a share of a tensor's largest value. Both sides run eager kernels, so they differ only where the path does.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-4, 3e-2


def verify(model: torch.nn.Module, binding: Binding, call: Call, seen: Observation, shared: Container[int]) -> None:
    plan = binding.router.plan
    sizes = plan.sizes_for(call.layouts)
    if sizes is None or binding.live is None:
        raise CaptureError("the trace does not cover the call that it was made from")
    program, state = Program(binding.router, sizes), binding.live[1]
    sources = call.tensors + state
    changed = [sources[target] for target, _ in plan.updates]

    def summary(run: Callable[[], Flattened]) -> tuple[str, list[torch.Tensor]]:
        random = RandomState(step.home for step in plan.steps) if plan.random else None
        try:
            with tensors_restored(changed):
                for target, _ in plan.updates:
                    if target in seen.positions:  # or a static cache would be written past its end
                        sources[target].copy_(seen.positions[target])
                parts = run()
                flags = [tensor.requires_grad for tensor in parts.tensors]
                if plan.training and run is run_plan:
                    flags = plan.training.differentiable
                # Hints for Dynamo, which transformers puts on its static caches, mean nothing here.
                attributes = tuple(
                    tuple(name for name in vars(tensor) if not name.startswith("_dynamo")) for tensor in parts.tensors
                )
                tensors = [tensor.detach() for tensor in (*parts.tensors, *changed)]
                text = describe((parts.outline, tuple(parts.leaves), tuple(flags), attributes))
                return text, [tensor.clone() for tensor in tensors] if changed else tensors
        except CaptureError:
            raise
        except Exception as error:
            raise CaptureError(f"comparing the trace with eager failed with {summarize(error)}") from error
        finally:
            if random:
                random.restore()

    def run_plan() -> Flattened:
        containers = call.rebuilt(call.tensors)[2]
        with internals.DisableAutocast(), torch.no_grad():
            values = program.compute_plainly(call.tensors, state)
            return Flattened(binding.outcome(program, values, list(containers)), shared, containers)

    def run_eagerly() -> Flattened:
        args, kwargs, containers = call.rebuilt(call.tensors)
        return Flattened(outcome_of(model.forward, args, kwargs, containers), shared, containers)

    planned = summary(run_plan)
    half = bool(call.autocast) or any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in sources)
    tolerance = _HALF_PRECISION_TOLERANCE if half else _TOLERANCE
    at_hand = partial(Flattened, seen.outcome, shared, call.parts.containers)
    if not changed and not plan.random and _agree(planned, summary(at_hand), tolerance):
        return
    # The result at hand came from an earlier state: of buffers, of the generator, or of a first-call flag.
    if not _agree(planned, summary(run_eagerly), tolerance):
        raise CaptureError("the traced graph gives another result than eager")


def _agree(left: tuple[str, list[torch.Tensor]], right: tuple[str, list[torch.Tensor]], tolerance: float) -> bool:
    return left[0] == right[0] and all(_close(a, b, tolerance) for a, b in zip(left[1], right[1], strict=True))


def _close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    # With other strides the caller's .view() would fail.
    return (actual.is_contiguous() or not expected.is_contiguous()) and close(actual, expected, tolerance)
