"""Which calls of forward may run as one batch, and the trials that this takes."""

import contextlib
import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy
import torch

from torch_modcache import huggingface
from torch_modcache.batching.agreement import agree
from torch_modcache.batching.jobs import Job
from torch_modcache.batching.padding import input_names, joined, lengthwise_dimensions, mask_position, share_of
from torch_modcache.errors import InputMismatchError
from torch_modcache.packing.families import Fit, PlanFamily, families_of
from torch_modcache.packing.packed_plan import PackedPlan

logger = logging.getLogger("torch_modcache.server")
_TOKENS_OF_A_TRIAL, _SHORTEST_TRIAL = (4, 9, 5, 7, 3, 8, 6, 5), 4


class Call(Job):
    """It reports one result: a list of the outputs that are `wanted`, by their positions."""

    def __init__(self, fit: Fit, inputs: list[torch.Tensor], wanted: Sequence[int]) -> None:
        self.fit, self.inputs, self.wanted = fit, inputs, wanted
        self.rows = inputs[0].shape[0] if inputs and inputs[0].ndim else 0
        self.kind: Hashable = None  # calls of one kind can be joined, and None joins no other
        self.length = 0  # of its rows, if padding may follow them

    def outputs(self) -> list[torch.Tensor]:
        return self.fit.outputs(self.inputs)


class Joined(NamedTuple):
    calls: list[Call]
    fit: Fit
    inputs: list[torch.Tensor]
    padded_dimensions: list[list[int]]  # of each output

    def results(self, of_all_outputs: bool = False) -> list[list[torch.Tensor]]:
        """For each call."""
        outputs, results, start = self.fit.outputs(self.inputs), [], 0
        for call in self.calls:
            rows, start = slice(start, start + call.rows), start + call.rows
            wanted = range(len(outputs)) if of_all_outputs else call.wanted
            results.append([share_of(outputs[n], rows, self.padded_dimensions[n], call.length) for n in wanted])
        return results


class Joining:
    def __init__(self, plans: list[PackedPlan]) -> None:
        self._families = families_of(plans)
        self._joinable = {self._families[plan] for plan in plans if not plan.independence.obstacle}
        self._masks = {self._families[plan]: mask_position(plan) for plan in plans if _may_pad(plan)}
        self._batches: Counter[tuple[PackedPlan, PackedPlan]] = Counter()  # by the plans of a call and of its batch
        self._ignoring_padding: set[PackedPlan] = set()
        self._lengthwise = cache(lengthwise_dimensions)
        for family in dict.fromkeys(self._families.values()):
            if family not in self._joinable:
                self._give_up(family, max((plan.independence.obstacle or "" for plan in family.plans), key=len))

    def classify(self, call: Call) -> None:
        family, shapes = self._families[call.fit.plan], [tensor.shape for tensor in call.inputs]
        call.kind, call.length = None, 0
        if family not in self._joinable or not call.rows or any(shape[:1] != (call.rows,) for shape in shapes):
            return
        mask = self._masks.get(family)
        if mask is not None and len(set(shapes)) == 1 and shapes[0][1] and _begins_with_tokens(call, mask):
            call.kind, call.length = family, shapes[0][1]
        else:
            call.kind = family, *(shape[1:] for shape in shapes)

    def join(self, calls: list[Call]) -> Joined | None:
        """They are of one kind. None: they must run one by one, and their kinds may have changed."""
        family, lengths = self._families[calls[0].fit.plan], {call.length for call in calls}
        is_padded = len(lengths) > 1
        with contextlib.suppress(Exception):  # no plan takes the batch, or the model refuses some caller's values
            inputs = joined([call.inputs for call in calls], max(lengths) if is_padded else None)
            plan = (fit := family.fit_for(inputs)).plan
            if plan.independence.obstacle or (is_padded and not self._ignores_padding(plan, inputs)):
                return None
            dimensions = (is_padded and self._lengthwise(plan)) or [[]] * len(plan.output_specs)
            return batch if self._agrees(batch := Joined(calls, fit, inputs, dimensions)) else None
        return None

    def _agrees(self, batch: Joined) -> bool:
        """Forward may go another way for another batch size. One call may not show it, so more are tried."""
        plan = batch.fit.plan
        for own, position in {call.fit.plan: position for position, call in enumerate(batch.calls)}.items():
            self._batches[own, plan] += 1
            if own is not plan and self._batches[own, plan].bit_count() == 1:
                together = batch.results(of_all_outputs=True)[position]
                if not agree(together, batch.calls[position].outputs(), plan.is_rounded):
                    self._give_up(self._families[plan], "a call's answer was another in a batch")
                    return False
        return True

    def _ignores_padding(self, plan: PackedPlan, batch: list[torch.Tensor]) -> bool:
        """Tried once for each plan, at the sizes of the `batch`."""
        if plan not in self._ignoring_padding and _may_pad(plan) and batch[0].shape[1] >= _SHORTEST_TRIAL:
            if _padding_changes_nothing(self._families[plan], plan, batch):
                self._ignoring_padding.add(plan)
            else:
                logger.info("only calls of equal length will run together, because the model reads its padding")
                del self._masks[self._families[plan]]
        return plan in self._ignoring_padding

    def _give_up(self, family: PlanFamily, cause: str) -> None:
        logger.info("some calls will run one by one, because %s", cause)
        self._joinable.discard(family)


def _padding_changes_nothing(family: PlanFamily, plan: PackedPlan, batch: list[torch.Tensor]) -> bool:
    """On rows that are mostly padding. A caller's own tokens might be all alike, and so show nothing."""
    (rows, length), names, mask = batch[0].shape, input_names(plan), mask_position(plan)
    kept = min(len(_TOKENS_OF_A_TRIAL), length // 2)
    values = {huggingface.MASK: [1], "token_type_ids": [0], "position_ids": range(length)}
    filled = [
        torch.from_numpy(numpy.resize(values.get(names[n], _TOKENS_OF_A_TRIAL), length)).to(one.dtype).repeat(rows, 1)
        for n, one in enumerate(batch)
    ]
    short = [tensor[:, :kept].contiguous() for tensor in filled]
    padded, dims = joined([short], length), lengthwise_dimensions(plan) or []
    filled = [padded[position] if position == mask else tensor for position, tensor in enumerate(filled)]
    with contextlib.suppress(IndexError, InputMismatchError):  # the model does not take such tokens, or so few
        with_zeros, with_tokens = (
            [share_of(output, slice(None), own, kept) for output, own in zip(family.outputs(inputs), dims, strict=True)]
            for inputs in (padded, filled)
        )
        return agree(with_zeros, with_tokens) and agree(with_zeros, family.outputs(short), plan.is_rounded)
    return False


def _begins_with_tokens(call: Call, mask: int) -> bool:
    """A position that sees no token at all would look at the padding too."""
    return all(call.inputs[mask].numpy(force=True)[:, 0])


def _may_pad(plan: PackedPlan) -> bool:
    is_shown = not (plan.independence.obstacle or plan.independence.measures_its_length)
    return is_shown and mask_position(plan) is not None and lengthwise_dimensions(plan) is not None
