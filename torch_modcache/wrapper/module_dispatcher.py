"""Joins a module's dispatcher with what lies above it: division into parts, and generation."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch

from torch_modcache.capture.dynamo import DynamoGraph
from torch_modcache.dispatch.dispatcher import Dispatcher
from torch_modcache.dispatch.streak import Streak
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.generation import token_loop
from torch_modcache.generation.caches import generating
from torch_modcache.generation.dynamic_rope import DynamicRope
from torch_modcache.guards import watcher
from torch_modcache.partial.division import Division
from torch_modcache.reporting.journal import Answer
from torch_modcache.session.session import Session


class ModuleDispatcher(Dispatcher):
    def __init__(
        self,
        model: torch.nn.Module,
        session: Session,
        name: str = "",
        label: str = "",
        dynamo_graph: DynamoGraph | None = None,
        is_mid_forward: bool = False,
    ) -> None:
        """`is_mid_forward`: it serves a stretch of a forward, which still holds the cache's earlier tensors."""
        label = label or name
        division = Division(model, session, name, label, _dispatcher_of_part, can_divide=not dynamo_graph)
        super().__init__(model, session, division, name, label, dynamo_graph)
        self._is_mid_forward = is_mid_forward

    @cached_property
    def _rope(self) -> DynamicRope | None:
        """Not looked for sooner, since a model that refers to its wrapper is still empty when a copy is wrapped."""
        return rope if (rope := DynamicRope([self.model])).exists else None

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        caches = generating.caches
        if self._rope and not watcher.state.watching and self._rope.is_due():
            with self._rope.updated_in_place():
                answer = self.dispatch(args, kwargs, caches)
        else:
            answer = self.dispatch(args, kwargs, caches)
        if caches and not self._is_mid_forward:
            caches.part_from_earlier_tokens()  # only now has `dispatch` let go of the earlier tensors
            token_loop.note_call(self, args, kwargs)
        return answer

    def streak_from(self, kwargs: dict[str, Any], changing: Collection[str], caches: GrowingCaches) -> Streak | None:
        return None if self._rope else super().streak_from(kwargs, changing, caches)


def _dispatcher_of_part(
    module: torch.nn.Module, session: Session, name: str, label: str = "", dynamo_graph: DynamoGraph | None = None
) -> ModuleDispatcher:
    return ModuleDispatcher(module, session, name, label, dynamo_graph, is_mid_forward=dynamo_graph is not None)
