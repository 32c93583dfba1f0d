"""Rehearses a call until all of it is compiled and checked."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.checking.simulation import rounded_weights_kept
from torch_modcache.errors import CaptureError
from torch_modcache.executor.side_effects import rehearsal
from torch_modcache.generation.dynamic_rope import DynamicRope
from torch_modcache.generation.prompts import other_calls
from torch_modcache.generation.recording import generations_noted
from torch_modcache.guards import watcher
from torch_modcache.guards.structure import Flattened, Unread, builder
from torch_modcache.huggingface import pipelines
from torch_modcache.huggingface.logs import advice_dropped
from torch_modcache.partial import inner_calls
from torch_modcache.planning.divider import Serve
from torch_modcache.session.session import Session
from torch_modcache.wrapper.saved_state import SavedState

_MOST_REHEARSALS = 24
_MOST_FURTHER_ROUNDS = 4  # of a generation's calls: two for plans, one for their code, and one for widened layers
_MOST_DIMENSIONS = 3  # that may be 1, since each doubles the number of plans
_IN_PLACE_OF_ONE = (3, 16)  # for a batch, and for any other dimension


class Rehearsal:
    """Makes one call again and again. Buffers, inputs and torch's random state stay as they were."""

    def __init__(self, modules: Sequence[torch.nn.Module], args: Any, kwargs: Any) -> None:
        given = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.nn.Module)]
        self.modules = [*modules, *given]
        kept_whole = {whole for one in (*args, *kwargs.values()) for whole in _ids_kept_whole(one)}
        self._parts = Flattened((args, kwargs), kept_whole)
        self.tensors = self._parts.tensors
        self._saved: SavedState | None = None

    @contextlib.contextmanager
    def state_restored(self, fast: Callable[..., Any], keeps_setup: bool) -> Iterator[None]:
        """Around all the calls. Weights, gradients, optimizers and Python state end as they began."""
        if self._saved:
            yield
            return
        DynamicRope(self.modules).make_writable()  # now, or putting its state back would make the guards fail
        is_forward = isinstance(fast, torch.nn.Module) or turns_gradients_off(fast)
        roots = [fast, *self.modules, *self.tensors, *self._parts.leaves]
        self._saved = saved = SavedState(roots, may_train=torch.is_grad_enabled() and not is_forward)
        try:
            yield
        finally:
            self._saved = None
            saved.restore(keeps_setup)

    @contextlib.contextmanager
    def arguments(self, tensors: list[torch.Tensor]) -> Iterator[tuple[Any, Any]]:
        """Fresh containers around the tensors, so that a key/value cache does not grow."""
        leaves = [leaf.original if type(leaf) is Unread else leaf for leaf in self._parts.leaves]
        arguments = builder(self._parts.outline)(tensors, leaves, [])
        with rehearsal(self.modules, tensors):
            yield arguments
            if self._saved:
                self._saved.note_call()

    def run(self, function: Callable[..., Any], tensors: list[torch.Tensor]) -> None:
        with self.arguments(tensors) as (args, kwargs):
            function(*args, **kwargs)


def _ids_kept_whole(argument: Any, depth: int = 2) -> set[int]:
    """A list or dict around such an object is still made afresh, since a speech pipeline empties the dict it gets."""
    if _can_be_taken_apart(argument, set()):
        return set()
    if depth and type(argument) in (list, dict):
        items = argument.values() if type(argument) is dict else argument
        inner = {whole for item in items for whole in _ids_kept_whole(item, depth - 1)}
        if _can_be_taken_apart(argument, inner):
            return inner
    return {id(argument)}


def _can_be_taken_apart(argument: Any, kept_whole: set[int]) -> bool:
    try:
        Flattened(((argument,),), kept_whole)  # at its depth among the arguments
    except CaptureError:
        return False
    return True


def rehearsal_of(fast: Callable[..., Any], modules: Sequence[torch.nn.Module], args: Any, kwargs: Any) -> Rehearsal:
    if is_pipeline := pipelines.is_of_transformers(owner := _owner_of(fast)):
        args, kwargs = pipelines.with_inputs_at_hand(owner, args, kwargs)
    may_stream = is_pipeline or _generates(fast)
    return Rehearsal(modules, args, huggingface.without_a_streamer(kwargs) if may_stream else kwargs)


def turns_gradients_off(fast: Callable[..., Any]) -> bool:
    return pipelines.is_pipeline(_owner_of(fast)) or _generates(fast)


def _owner_of(fast: Callable[..., Any]) -> Any:
    return fast.__self__ if isinstance(fast, types.MethodType) else fast


def _generates(fast: Callable[..., Any]) -> bool:
    return getattr(fast, "__name__", "") == huggingface.GENERATE


def warm_up(sessions: Sequence[Session], fast: Callable[..., Any], call: Rehearsal) -> None:
    """There are several sessions if wrappers have been assigned to a pipeline."""
    with calls_uncounted(sessions):
        for session in sessions:
            session.wait()
            with call.state_restored(fast, keeps_setup=True), session.warming_up():
                if pipelines.is_of_transformers(_owner_of(fast)):
                    _rehearse_pipeline(session, fast, call)
                else:
                    (_rehearse_generation if _generates(fast) else _rehearse_every_size)(session, fast, call)


@contextlib.contextmanager
def calls_uncounted(sessions: Sequence[Session]) -> Iterator[None]:
    counts = {one.journal: (one.journal.compiled_calls, one.journal.eager_calls) for one in sessions}
    try:
        yield
    finally:
        for journal, earlier in counts.items():
            journal.compiled_calls, journal.eager_calls = earlier


def _rehearse_pipeline(session: Session, fast: Callable[..., Any], call: Rehearsal) -> None:
    def uncounted(*args: Any, **kwargs: Any) -> None:
        """If every call changed something, what the first one has set up in the model would be put back too."""
        with pipelines.call_count_kept(_owner_of(fast)):
            fast(*args, **kwargs)

    with generations_noted() as generations:
        call.run(uncounted, call.tensors)
    for wrapper, args, kwargs, in_inference_mode in generations:
        generate = getattr(wrapper, huggingface.GENERATE)
        with torch.inference_mode(in_inference_mode), torch.no_grad(), advice_dropped():
            _rehearse_generation(session, generate, rehearsal_of(generate, [wrapper], args, kwargs), of_a_pipeline=True)
    if generations:
        _rehearse(session, uncounted, call, call.tensors)
    else:
        _rehearse_every_size(session, uncounted, call)


def _rehearse_every_size(session: Session, fast: Callable[..., Any], call: Rehearsal) -> None:
    _rehearse(session, fast, call, call.tensors)
    if session.options.dynamic:
        _rehearse_sizes_of_one(session, fast, call)
        _rehearse(session, fast, call, call.tensors)  # last, for the report


@rounded_weights_kept()
def _rehearse_generation(
    session: Session, generate: Callable[..., Any], call: Rehearsal, of_a_pipeline: bool = False
) -> None:
    call.run(generate, call.tensors)  # first for its errors, and for the imports that the forked traces inherit
    with call.arguments(call.tensors) as (args, kwargs):
        others = other_calls(next(iter(call.modules), None), generate, args, kwargs, of_a_pipeline)

    def make_other_calls(side_by_side: bool) -> bool:
        """Returns whether that left more to do. No plan is waited for before all are made, so that no core is idle."""
        before = _progress_of(session)
        with session.traces_gathered() if side_by_side else contextlib.nullcontext():
            for other in others:
                # A model may refuse some of these, as one with a fixed batch size does.
                with contextlib.suppress(ValueError, RuntimeError, IndexError, TypeError, AttributeError):
                    Rehearsal(call.modules, (), {}).run(other, [])
        session.wait()
        return _progress_of(session) != before or any(use.has_checks_left() for use in session.uses.all())

    # A call waits for a plan on its way that may serve it, and only the next round shows whether that one does.
    make_other_calls(side_by_side=True)
    for number in range(_MOST_FURTHER_ROUNDS):
        if not make_other_calls(side_by_side=number == 0):
            break
    _rehearse(session, generate, call, call.tensors)


def _progress_of(session: Session) -> list[int]:
    return [session.journal.traces, session.journal.compiles, session.divisions]


def _rehearse_sizes_of_one(session: Session, fast: Callable[..., Any], call: Rehearsal) -> None:
    others = _with_sizes_of_one(fast, call)
    for tensors in others:
        _rehearse(session, fast, call, tensors)
    pairs = (pair for tensors in others for pair in zip(tensors, call.tensors, strict=True))
    if all(new.shape[:1] == old.shape[:1] for new, old in pairs):  # the batch is made inside, as from texts or images
        with inner_calls.announced_to(_InnerRehearsals(session, call.modules)):
            call.run(fast, call.tensors)


class _InnerRehearsals:
    """Varies the sizes of the modules' own inputs. That happens in the middle of the call, for its modes and state."""

    def __init__(self, session: Session, modules: Sequence[torch.nn.Module]) -> None:
        self._session, self._modules = session, modules
        self._done: set[Any] = set()

    def __call__(self, serve: Serve, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        def call_module(*args: Any, **kwargs: Any) -> None:
            serve(args, kwargs)

        call = Rehearsal(self._modules, args, kwargs)
        kind = serve, tuple(kwargs), tuple((tensor.dtype, tensor.ndim) for tensor in call.tensors)
        if kind not in self._done:  # as in a loop over batches or timesteps
            self._done.add(kind)
            for tensors in _with_sizes_of_one(call_module, call):
                _rehearse(self._session, call_module, call, tensors)
        return bool(call.tensors)


def _rehearse(session: Session, fast: Callable[..., Any], call: Rehearsal, tensors: list[torch.Tensor]) -> None:
    # A model that is not one graph shows its parts only on the next call, and a part may have parts of its own.
    # Plans and code are compared with torch in the first call that uses them, and what fails there is built again.
    for _ in range(_MOST_REHEARSALS):
        known = session.divisions
        call.run(fast, tensors)
        if session.divisions == known:
            session.wait()
            if not any(use.has_checks_left() for use in list(session.uses.in_last_call.values())):
                break
    session.wait()


class _Dimension(NamedTuple):
    """The same one in every input that has this size at this position."""

    position: int
    size: int

    def changed_in(self, tensor: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        """1 becomes more, and more becomes 1. Values are repeated or cropped, so masks and indices stay valid."""
        if self not in _dimensions_of(original):
            return tensor
        size = 1 if self.size > 1 else _IN_PLACE_OF_ONE[self.position > 0]
        rows = torch.zeros(size, dtype=torch.long, device=tensor.device)
        return tensor.detach().index_select(self.position, rows).requires_grad_(tensor.requires_grad)


def _dimensions_of(tensor: torch.Tensor) -> list[_Dimension]:
    # No image is one pixel wide. On an accelerator, an index into a row that has been cropped away would be fatal.
    shape = tensor.shape if tensor.ndim <= 3 and tensor.is_cpu else tensor.shape[:1]
    return [_Dimension(position, size) for position, size in enumerate(shape) if size]


def _with_sizes_of_one(fast: Callable[..., Any], call: Rehearsal) -> list[list[torch.Tensor]]:
    """Torch treats a size of 1 specially, so each choice of dimensions that are 1 needs a plan of its own."""

    def changed(dimensions: Sequence[_Dimension]) -> list[torch.Tensor]:
        tensors = call.tensors
        for dimension in dimensions:
            tensors = list(map(dimension.changed_in, tensors, call.tensors))
        return tensors

    def is_accepted(dimensions: Sequence[_Dimension]) -> bool:
        try:
            with watcher.running_plainly():
                call.run(fast, changed(dimensions))
        except Exception:
            return False
        return True

    candidates = sorted({dimension for tensor in call.tensors for dimension in _dimensions_of(tensor)})
    free = list(itertools.islice((one for one in candidates if is_accepted([one])), _MOST_DIMENSIONS))
    choices = (choice for count in range(1, len(free) + 1) for choice in itertools.combinations(free, count))
    return [changed(choice) for choice in choices if len(choice) == 1 or is_accepted(choice)]
