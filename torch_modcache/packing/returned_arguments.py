"""A forward that fills the dict which it is given and returns it, as a SentenceTransformer's does.

Packed, it returns a new dict with the same contents, and leaves the caller's alone.
"""

import dataclasses
from typing import Any

import torch

from torch_modcache.guards.changes import apply_changes, changes_in
from torch_modcache.guards.structure import Flattened, builder
from torch_modcache.packing.trees import Tree, tree_of
from torch_modcache.plan.plan import Output, Plan
from torch_modcache.planning.learner import HeldPlan


def as_a_plain_result(held: HeldPlan, plan: Plan) -> tuple[Plan, Tree] | None:
    """None if it makes a change that its result does not show."""
    bindings, binding, _ = held
    # The call is acted out on tensors that only stand for their positions.
    inputs, outputs = ([torch.empty(0, device="cpu") for _ in tensors] for tensors in (plan.inputs, plan.outputs))
    containers: list[Any] = []
    builder(bindings.outline)(inputs, bindings.leaves, containers)
    outcome = binding.outcome_with(outputs, binding.leaves, containers)
    changed = [container for container, _ in changes_in(outcome)]
    result = Flattened(apply_changes(outcome))
    if (
        plan.numbers
        or not {*map(id, changed)} <= {*map(id, result.containers)}
        or not all(isinstance(one, dict) for one in changed)
    ):
        return None
    by_tensor = {id(tensor): Output(value, None) for value, tensor in enumerate(inputs)}
    by_tensor |= dict(zip(map(id, outputs), plan.outputs, strict=True))
    return dataclasses.replace(plan, outputs=[by_tensor[id(one)] for one in result.tensors]), tree_of(
        result.outline, result.leaves
    )
