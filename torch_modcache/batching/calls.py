"""Calls of forward that wait at the same time run as one batch, where that is shown to change no answer."""

import contextlib
import logging
from collections.abc import Hashable, Iterator, Sequence
from functools import cache

import torch

from torch_modcache.batching.agreement import agree
from torch_modcache.batching.jobs import DONE, Job
from torch_modcache.batching.padding import joined, lengthwise_dimensions, mask_position, share_of
from torch_modcache.errors import NoDeviceError
from torch_modcache.packing.families import Fit, PlanFamily, families_of
from torch_modcache.packing.packed_plan import PackedPlan
from torch_modcache.text.lengths import groups_by_length

logger = logging.getLogger("torch_modcache.server")
_MOST_ROWS, _MOST_BYTES = 64, 32 << 20  # of a batch, with its inputs and outputs
_TOKENS_OF_A_TRIAL = 8


class Call(Job):
    """It reports one result: a list of the outputs that are `wanted`, by their positions."""

    def __init__(self, fit: Fit, inputs: list[torch.Tensor], wanted: Sequence[int]) -> None:
        self.fit, self.inputs, self.wanted = fit, inputs, wanted
        self.rows = len(inputs[0]) if inputs and inputs[0].ndim else 0
        self.kind: Hashable = None  # calls of one kind can be joined, and None joins no other
        self.length: int | None = None  # if padding may follow its tokens


class CallQueue:
    def __init__(self, plans: list[PackedPlan]) -> None:
        self._families, self._waiting = families_of(plans), list[Call]()
        self._joinable = {self._families[plan] for plan in plans if not plan.independence.obstacle}
        self._masks = {self._families[plan]: mask_position(plan) for plan in plans if _may_pad(plan)}
        self._agreeing: set[tuple[PackedPlan, PackedPlan, bool]] = set()  # alone, in a batch, and whether padded
        self._lengthwise = cache(lengthwise_dimensions)
        for family in dict.fromkeys(self._families.values()):
            if family not in self._joinable:
                obstacles = [plan.independence.obstacle or "" for plan in family.plans]
                logger.info("some calls will run one by one, because %s", max(obstacles, key=len))

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def add(self, call: Call) -> None:
        self._classify(call)
        self._waiting.append(call)

    def fail(self, error: Exception) -> None:
        while self._waiting:
            self._waiting.pop().report(error)

    def round(self) -> Iterator[int]:
        self._waiting = [call for call in self._waiting if not call.is_cancelled]
        group = self._group_of_the_oldest() if self._waiting else []
        if len(group) > 1 and (results := self._together(group)):
            for call, result in zip(group, results, strict=True):
                self._answer(call, result)
            yield sum(call.rows for call in group)
            return
        for call in group:
            try:
                self._answer(call, [] if call.is_cancelled else _alone(call))
            except Exception as error:
                self._waiting.remove(call)
                call.report(error)
            yield max(call.rows, 1)

    def _answer(self, call: Call, result: list[torch.Tensor]) -> None:
        self._waiting.remove(call)
        call.report(result)
        call.report(DONE)

    def _classify(self, call: Call) -> None:
        family, shapes = self._families[call.fit.plan], [tensor.shape for tensor in call.inputs]
        call.kind = call.length = None
        if family not in self._joinable or not call.rows or any(shape[:1] != (call.rows,) for shape in shapes):
            return
        mask = self._masks.get(family)
        # A position that sees no token at all would look at the padding too.
        if mask is not None and len(set(shapes)) == 1 and shapes[0][1] and all(call.inputs[mask][:, 0].tolist()):
            call.kind, call.length = family, shapes[0][1]
        else:
            call.kind = family, *(shape[1:] for shape in shapes)

    def _group_of_the_oldest(self) -> list[Call]:
        oldest = self._waiting[0]
        alike = [call for call in self._waiting if call.kind == oldest.kind] if oldest.kind else [oldest]
        if len(alike) > 1 and oldest.length:
            # As if all had as many rows as the oldest, which is mostly so.
            groups = groups_by_length([(call.length or 0) * oldest.rows for call in alike], _MOST_ROWS)
            alike = [alike[position] for position in sorted(next(group for group in groups if 0 in group))]
        group, rows = alike[:1], oldest.rows
        most_rows = _most_rows_like(oldest) if len(alike) > 1 else 0
        for call in alike[1:]:
            if rows + call.rows <= most_rows:
                group.append(call)
                rows += call.rows
        return group

    def _together(self, group: list[Call]) -> list[list[torch.Tensor]] | None:
        """None: they must run one by one. That also shows whose values the model refuses."""
        family, lengths = self._families[group[0].fit.plan], {call.length or 0 for call in group}
        is_padded = len(lengths) > 1
        with contextlib.suppress(ValueError, IndexError, RuntimeError, ArithmeticError, MemoryError, NoDeviceError):
            inputs = joined([call.inputs for call in group], max(lengths) if is_padded else None)
            plan, sizes = family.fit_for(inputs)
            if plan.independence.obstacle or (is_padded and not self._ignores_padding(plan, group[0], inputs)):
                return None
            outputs, results, start = plan.outputs(inputs, sizes), [], 0
            dims = (is_padded and self._lengthwise(plan)) or [[]] * len(outputs)
            for call in group:
                rows, start = slice(start, start + call.rows), start + call.rows
                results.append([share_of(outputs[n], rows, dims[n], call.length or 0) for n in call.wanted])
                if not self._agrees(call, plan, outputs, rows, dims):
                    self._give_up(family, "a call's answer was another in a batch")
                    return None
            return results
        return None

    def _agrees(
        self, call: Call, plan: PackedPlan, outputs: list[torch.Tensor], rows: slice, dims: list[list[int]]
    ) -> bool:
        """Forward may go another way for another batch size, so the first call of each plan is compared."""
        if call.fit.plan is not plan and (key := (call.fit.plan, plan, False)) not in self._agreeing:
            shares = [share_of(output, rows, own, call.length or 0) for output, own in zip(outputs, dims, strict=True)]
            if not agree(shares, call.fit.plan.outputs(call.inputs, call.fit.sizes), plan.is_rounded):
                return False
            self._agreeing.add(key)
        return True

    def _ignores_padding(self, plan: PackedPlan, call: Call, batch: list[torch.Tensor]) -> bool:
        """Tried once, on a few of the call's tokens in rows that are mostly padding."""
        if (plan, plan, True) in self._agreeing:
            return True
        family, (rows, length) = self._families[plan], batch[0].shape
        kept, mask = min(_TOKENS_OF_A_TRIAL, length // 2, call.length or 0), self._masks[family]
        if not _may_pad(plan) or mask is None or kept < 2:
            return False
        short = [tensor[:1, :kept].repeat(rows, 1) for tensor in call.inputs]
        short[mask].fill_(1)
        padded = joined([short], length)
        refilled = [tensor.repeat(1, length)[:, :length].contiguous() for tensor in short]
        refilled[mask] = padded[mask]
        dims = self._lengthwise(plan) or []
        with_zeros, with_tokens = (
            [share_of(output, slice(None), own, kept) for output, own in zip(family.outputs(inputs), dims, strict=True)]
            for inputs in (padded, refilled)
        )
        if agree(with_zeros, with_tokens) and agree(with_zeros, family.outputs(short), plan.is_rounded):
            self._agreeing.add((plan, plan, True))
            return True
        logger.info("only calls of equal length will run together, because the model reads its padding")
        del self._masks[family]
        self._classify_again()
        return False

    def _give_up(self, family: PlanFamily, cause: str) -> None:
        logger.info("some calls will run one by one, because %s", cause)
        self._joinable.discard(family)
        self._classify_again()

    def _classify_again(self) -> None:
        for call in self._waiting:
            self._classify(call)


def _may_pad(plan: PackedPlan) -> bool:
    is_shown = not (plan.independence.obstacle or plan.independence.measures_its_length)
    return is_shown and mask_position(plan) is not None and lengthwise_dimensions(plan) is not None


def _alone(call: Call) -> list[torch.Tensor]:
    outputs = call.fit.plan.outputs(call.inputs, call.fit.sizes)
    return [outputs[position] for position in call.wanted]


def _most_rows_like(call: Call) -> int:
    size = sum(tensor.nbytes for tensor in call.inputs) + sum(call.fit.output_bytes())
    return min(_MOST_ROWS, _MOST_BYTES * call.rows // max(size, 1))
