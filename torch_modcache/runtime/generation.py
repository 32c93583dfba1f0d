"""`generate` calls parts of a model directly, such as Whisper's encoder, or the model inside a PEFT wrapper."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_modcache.runtime.context import Context
from torch_modcache.runtime.detour import Answer, Detour, Serve, diverted
from torch_modcache.runtime.engine import Engine


class Generation:
    def __init__(self, model: torch.nn.Module, context: Context) -> None:
        def make_server(part: torch.nn.Module, name: str) -> Serve:
            engine = Engine(part, context, name)

            def serve(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
                context.journal.count(answer := engine.answer(args, kwargs))
                return answer

            return serve

        self._model, self._context, self._detour = model, context, Detour(model, make_server)

    @contextmanager
    def serving_parts(self) -> Iterator[None]:
        context = self._context
        # The parts that transformers treats as models of their own.
        parts = {
            part: name for name, part in self._model.named_modules() if name and hasattr(type(part), "main_input_name")
        }
        if not context.generating:
            context.last_used = {}
        context.generating += 1
        try:
            with diverted(self._detour.servers_for(parts)):
                yield
        finally:
            context.generating -= 1
