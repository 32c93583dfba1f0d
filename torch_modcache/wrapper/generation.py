"""`generate` calls parts of a model directly, such as Whisper's encoder, or the model inside a PEFT wrapper."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_modcache import huggingface
from torch_modcache.patches import undone_afterwards
from torch_modcache.reporting.journal import Answer
from torch_modcache.wrapper.children import ChildDispatch, Serve, diverted
from torch_modcache.wrapper.dispatcher import Dispatcher
from torch_modcache.wrapper.session import Session


class Generation:
    def __init__(self, model: torch.nn.Module, session: Session) -> None:
        def make_server(part: torch.nn.Module, name: str) -> Serve:
            dispatcher = Dispatcher(part, session, name)

            def serve(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
                session.journal.count(answer := dispatcher.answer(args, kwargs))
                return answer

            return serve

        self._model, self._session, self._children = model, session, ChildDispatch(model, make_server)

    @contextmanager
    def serving_parts(self) -> Iterator[None]:
        uses, modules = self._session.uses, self._model.named_modules()
        parts = {part: name for name, part in modules if name and huggingface.is_model_of_its_own(part)}
        uses.start_divided_call()
        uses.generating += 1

        def end() -> None:
            uses.generating -= 1

        with undone_afterwards(end), diverted(self._children.servers_for(parts)):
            yield
