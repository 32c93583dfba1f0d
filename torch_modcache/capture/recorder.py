"""Records operators into an fx graph while a forward runs on tensors without data.

Everything here is local to the thread, and the model is not touched: its real weights are swapped for fakes as they
reach an operator.
"""

import operator
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy
import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from torch_modcache import internals
from torch_modcache.capture import dropout
from torch_modcache.capture.constructors import CONSTRUCTOR_VERSIONS
from torch_modcache.capture.fast_paths import FastPaths
from torch_modcache.capture.flow import GradientFlow
from torch_modcache.capture.pure_forms import can_stand_for, pure_form, replace_value
from torch_modcache.capture.strided_gradients import ConvolutionBackward
from torch_modcache.capture.watcher import TraceWatcher
from torch_modcache.capture.whole import WHOLE_VERSIONS
from torch_modcache.errors import CaptureError, NeedsInterpreter
from torch_modcache.guards.call import require_ordinary
from torch_modcache.guards.code import is_library
from torch_modcache.guards.stream import CONSTRUCTORS, INDEXING
from torch_modcache.plan.expressions import SYMBOLIC, SymbolicArgument
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.process.interrupts import deliver_interrupt
from torch_modcache.symbolic.symbols import SymbolicWorld
from torch_modcache.symbolic.traced import REGION, SCOPE, VALUE

aten = torch.ops.aten
_READS_VALUES = "forward branches on a tensor's values, or reads them into Python"


class Recorder(internals.TorchDispatchMode):
    def __init__(self, world: SymbolicWorld, watcher: TraceWatcher, flow: GradientFlow | None = None) -> None:
        super().__init__()
        self._flow = flow
        self.world, self.watcher = world, watcher
        self.graph = fx.Graph()
        self.weights: list[tuple[fx.Node, torch.Tensor]] = []
        self.constants: list[tuple[fx.Node, torch.Tensor]] = []
        self.mutates = False
        self.first_items: dict[fx.Node, Any] = {}  # of the inputs whose first item is known as a size
        self._borrowed: set[Any] = set()  # the memory of tensors made from NumPy arrays
        self._nodes: dict[int, fx.Node] = {}
        self._alive: list[torch.Tensor] = []  # so that no id is used twice

    def placeholder(self, spec: TensorSpec) -> fx.Node:
        node = self.graph.placeholder(f"input{len(self._alive)}")
        self.bind(node, self.world.tensor(spec))
        return node

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            if isinstance(tensor, internals.FakeTensor):
                raise CaptureError("forward makes a tensor in a way that no operator shows")
            require_ordinary(tensor, "a weight")
            with (
                torch.inference_mode(False)
                if torch.is_inference_mode_enabled() and not tensor.is_inference()
                else nullcontext()
            ):
                node = self._nodes[id(tensor)] = self.placeholder(TensorSpec.of(tensor))
            self.weights.append((node, tensor))
        return self._nodes[id(tensor)]

    def known_node(self, tensor: torch.Tensor) -> fx.Node | None:
        return self._nodes.get(id(tensor))

    def copy_of(self, node: fx.Node, counterpart: Callable[[fx.Node], fx.Node]) -> fx.Node:
        """The same operator once more, on the counterparts of its inputs."""
        return self._in_scope(node.target, *fx.node.map_arg((node.args, node.kwargs), counterpart))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        hook = sys.getprofile()
        sys.setprofile(None)  # nothing below is the model's code, and watching it is slow
        try:
            if func.namespace != "prim":  # autograd asks for a device where an exception would abort the process
                deliver_interrupt()
            return self._dispatch(func, args, kwargs or {})
        except internals.DataDependentOutput:
            self.watcher.refuse(_READS_VALUES)
        except internals.DynamicOutputShape:
            self.watcher.refuse(f"the shape that {func} returns depends on a tensor's values")
        except internals.UnsupportedOperator:
            self.watcher.refuse(f"{func} has no fake implementation that gives its shapes")
        except CaptureError as error:
            self.watcher.refuse(str(error), type(error))
        finally:
            sys.setprofile(hook)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if func is internals.read_number and (size := self._known_size(args[0])) is not None:
            return size
        if func is aten.lift_fresh.default and not isinstance(args[0], internals.FakeTensor):
            return self._constant(args[0])
        if func is aten.native_dropout.default and dropout.can_draw_ahead(self.node_of(args[0]), *args[1:]):
            with self:
                return dropout.with_mask_drawn_ahead(args[0], args[1])
        if (
            func in _NORMS
            and args[0].is_cpu
            and args[0].element_size() == 2
            and any(getattr(arg, "dtype", None) is torch.float32 for arg in args)
        ):
            with self:  # the real kernel keeps its statistics in float32, where the fake one follows the input
                result, *statistics = func(args[0].float(), *args[1:], **kwargs)
                return result.to(args[0].dtype), *statistics
        if func is aten.native_group_norm.default and self._may_be_misread(args[0]):
            with self:
                args = (args[0].clone(memory_format=internals.suggest_memory_format(args[0])), *args[1:])
        if func is aten.convolution_backward.default and (backward := ConvolutionBackward(*args)).overruns():
            with self:
                return backward.without_strides()
        if func is internals.zeros_without_memory:  # the gradient of `sgn`, which no code can read
            with self:
                return aten.zeros.default(*args, **kwargs)
        if func is aten.cudnn_batch_norm.default:  # it hides its changes to the statistics, and runs only on CUDA
            with self:
                return (*aten.native_batch_norm(*args), args[0].new_zeros(0, dtype=torch.uint8))
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd) or func is _BATCH_NORM:
            # Autograd has taken these apart already, except in inference mode.
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result

        node_args, node_kwargs = _map_instances((args, kwargs), torch.Tensor, self.node_of)
        if self._flow:
            self.watcher.region = self._flow.region()
            # A custom operator's own autograd switches gradients off around it, and stands in for them.
            has_own_gradient = self.watcher.in_custom_operator and not torch.is_grad_enabled()
            if has_own_gradient and func.namespace == "aten":
                raise CaptureError("a custom operator has a backward of its own, but no kernel of its own")
            if not has_own_gradient and (blocked := self._flow.blocked(func, args, kwargs)):
                cut = {self.node_of(tensor): self._detached(tensor) for tensor in blocked}
                node_args, node_kwargs = fx.node.map_arg((node_args, node_kwargs), lambda node: cut.get(node, node))
        fake_args, fake_kwargs = fx.node.map_arg((node_args, node_kwargs), lambda node: node.meta[VALUE])
        self._refuse_hidden_effects(func, node_args, node_kwargs)
        if node_args and not self._flow and (pure := pure_form(func, node_args[0])):
            result = pure(*fake_args, **fake_kwargs)
            if can_stand_for(result, fake_args[0]):
                # Forward goes on with the same tensor, and may yet change its shape. So the new node takes it over.
                replace_value(node_args[0], result)
                self.bind(self._add(pure, node_args, node_kwargs), args[0])
                return args[0]
        # In inference mode, a view of an ordinary weight is ordinary too.
        is_ordinary_view = func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference()
        if is_ordinary_view:
            with torch.inference_mode(False), internals.BelowAutogradViews():
                result = func(*fake_args, **fake_kwargs)
        else:
            result = func(*fake_args, **fake_kwargs)
        if func is aten.detach.default and _is_fresh(node_args[0]):
            # Torch detaches what a factory returns if anyone else holds it, as this recorder does.
            self.bind(node_args[0], result)
            return result
        if func is aten.detach.default and self._flow and not args[0].requires_grad:
            # It stops no gradient now, and must not stop those of values that are written into it later.
            func = aten.alias.default
        if func is aten.empty_like.default:
            # Needs only the layout. Without the dependency, dropout's masks can be drawn ahead of the data.
            layout = {"dtype": result.dtype, "device": result.device}
            func, node_args, node_kwargs = (
                aten.empty_strided.default,
                (list(result.shape), list(result.stride())),
                layout,
            )
        if result is None or _has_tensors(result):
            self.mutates |= internals.schema(func).is_mutable
            self.bind(self._add(func, node_args, node_kwargs), result)
        if func in _DECOMPOSED_BATCH_NORMS and args[0].is_cpu and args[0].ndim < 4:
            with self:  # the real kernel returns a contiguous tensor, where the fake one keeps the input's strides
                return result[0].contiguous(), *result[1:]
        return result

    def _may_be_misread(self, image: torch.Tensor) -> bool:
        """Some kernels tell channels-last from the stride of a batch of one, where fake and real tensors can differ."""
        is_single = image.ndim >= 4 and isinstance(image.shape[0], int) and image.shape[0] == 1
        return is_single and not image.is_contiguous() and self.node_of(image).target is not aten.clone.default

    def _known_size(self, number: torch.Tensor) -> Any:
        node: Any = self._nodes.get(id(number))
        if not (
            node and node.target is aten.select.int and node.args[1:] == (0, 0) and node.args[0] in self.first_items
        ):
            return None
        return self.first_items[node.args[0]]

    def _detached(self, tensor: torch.Tensor) -> fx.Node:
        source = self.node_of(tensor)
        node = self._add(aten.detach.default, (source,), {})
        self.bind(node, aten.detach.default(source.meta[VALUE]))
        return node

    def _refuse_hidden_effects(self, func: Any, args: Any, kwargs: Any) -> None:
        on_source = bool(args) and isinstance(args[0], fx.Node) and args[0].op == "placeholder"
        if on_source and (torch.Tag.inplace_view in func.tags or (func is aten.as_strided.default and len(args) > 3)):
            raise CaptureError(f"forward changes or depends on where an input or weight lies in memory ({func})")
        changes_first = internals.schema(func).is_mutable and self._borrowed and isinstance(args[0], fx.Node)
        if changes_first and internals.StorageWeakRef(args[0].meta[VALUE].untyped_storage()) in self._borrowed:
            raise CaptureError("forward changes a NumPy array through a tensor")
        if self.first_items and internals.schema(func).is_mutable:
            for source in [arg for arg in (*args[:1], *kwargs.values()) if isinstance(arg, fx.Node)]:
                if any(internals.share_memory(source.meta[VALUE], one.meta[VALUE]) for one in self.first_items):
                    raise CaptureError("forward changes the batch sizes of a packed sequence")
        if kwargs.get("generator") is not None:
            raise CaptureError("forward draws from a generator of its own")
        if func.namespace in internals.COLLECTIVE_NAMESPACES:
            raise CaptureError("forward communicates with other processes")

    def _constant(self, real: torch.Tensor) -> torch.Tensor:
        """A tensor built from Python values. A single number is a literal; anything larger is an input."""
        with internals.no_modes():
            kept = real.clone()
            number = None if real.ndim else real.item()
            is_borrowed = not real.untyped_storage().resizable()
        fake = aten.lift_fresh.default(real)
        if is_borrowed:
            self._borrowed.add(internals.StorageWeakRef(fake.untyped_storage()))
        if real.ndim:
            source = self.placeholder(TensorSpec.of(kept))
            self.constants.append((source, kept))
            self.bind(self._add(aten.clone.default, (source,), {}), fake)
        else:
            self.bind(self._add(aten.full.default, ([], number), {"dtype": real.dtype, "device": real.device}), fake)
        return fake

    def _add(self, func: Any, args: Any, kwargs: Any) -> fx.Node:
        return self._in_scope(func, *_map_instances((tuple(args), kwargs), SYMBOLIC, SymbolicArgument))

    def _in_scope(self, func: Any, args: Any, kwargs: Any) -> fx.Node:
        node = self.graph.call_function(func, args, kwargs)
        node.meta[SCOPE], node.meta[REGION] = self.watcher.scope, self.watcher.region
        return node

    def bind(self, node: fx.Node, result: Any) -> None:
        node.meta[VALUE] = result
        if isinstance(result, torch.Tensor):
            known = self._nodes.get(id(result))
            # An in-place operator returns its argument, which must still be known as an input.
            if known is None or known.op != "placeholder":
                self._nodes[id(result)] = node
            self._alive.append(result)
        elif isinstance(result, list | tuple):
            for position, item in enumerate(result):
                if _has_tensors(item):
                    self.bind(self._add(operator.getitem, (node, position), {}), item)


_DECOMPOSED_BATCH_NORMS = (
    internals.batch_norm_in_place,
    internals.batch_norm_without_statistics,
    internals.batch_norm_in_eval,
)
_BATCH_NORM = aten.native_batch_norm.default
_NORMS = (aten.native_layer_norm.default, aten.native_group_norm.default, *_DECOMPOSED_BATCH_NORMS[:2])


class MethodMonitor(TorchFunctionMode):
    """Sees what no operator shows, such as a forward that reaches into a real weight's memory."""

    _METHODS = frozenset(
        {"tolist", "numpy", "data_ptr", "storage", "untyped_storage", "storage_offset", "backward", "register_hook"}
        | {"apply_", "map_", "__array__", "__dlpack__", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__"}
    )
    _UNGUARDED_FACTS = frozenset(
        {"is_leaf", "grad_fn", "retains_grad", "output_nr", "is_inference", "is_shared", "is_pinned", "is_set_to"}
        | {internals.BASE, internals.IS_VIEW}
    )

    def __init__(self, watcher: TraceWatcher, replay: Callable[..., Any]) -> None:
        """`replay` is given each call first, behind the function that makes it."""
        super().__init__()
        self._replay = replay
        self._watcher, self._has_gradients = watcher, torch.is_grad_enabled()
        self._fast_paths = FastPaths(watcher)
        # Each stands in for a function of torch's, or declines with NotImplemented.
        self._versions = CONSTRUCTOR_VERSIONS | WHOLE_VERSIONS | self._fast_paths.versions

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._fast_paths.require_no_nested(func, args)
        return self._replay(self._monitored, func, args, kwargs or {})

    def _monitored(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in self._METHODS:
            self._watcher.refuse(f"forward reads a tensor's memory from Python ({name})")
        if name in ("grad", "retain_grad") and self._has_gradients:
            self._watcher.refuse(f"forward asks for gradients of its own ({name})")
        if _reads_weight_as_number(name, args, kwargs):
            self._watcher.refuse(_READS_VALUES)
        if name in ("__get__", "__set__", "requires_grad_"):
            attribute = getattr(getattr(func, "__self__", None), "__name__", "requires_grad")
            on_weight = not isinstance(args[0], internals.FakeTensor)
            is_hidden_write = name != "__get__" and (on_weight or attribute == "data")
            if is_hidden_write or attribute in ("grad", internals.VERSION):
                self._watcher.refuse(f"forward uses a tensor's .{attribute} in a way that no operator shows")
        fact = getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else name
        if fact in self._UNGUARDED_FACTS and not _is_asked_by_a_library():
            self._watcher.refuse(f"forward reads a tensor's .{fact}, which no guard watches", NeedsInterpreter)
        if func in self._versions and (result := self._versions[func](*args, **kwargs)) is not NotImplemented:
            return result
        is_custom = isinstance(func, internals.OpOverload | internals.OpOverloadPacket) and not str(func).startswith(
            "aten."
        )
        self._watcher.in_custom_operator = is_custom and torch.is_grad_enabled()
        result = func(*args, **kwargs)
        self._watcher.in_custom_operator = False
        if name == "one_hot":
            # It checks its classes only on real tensors. This unused lookup refuses the same values.
            classes = args[0] if args else kwargs["tensor"]
            classes.new_zeros(result.shape[-1]).index_select(0, classes.flatten())
        elif name == "lstm" and result[1].ndim == 4:  # torch 2.11's decomposition leaves a dimension in the states
            result = result[0], result[1].squeeze(1), result[2].squeeze(1)
        return result


def _is_asked_by_a_library() -> bool:
    """For the function that the monitor has been handed. Those that torch has written in Python add frames."""
    frame: Any = sys._getframe(4)  # beyond the monitor's two frames, and the replay's between them
    while frame.f_globals.get("__name__") in ("torch.overrides", internals.TENSOR_MODULE):
        frame = frame.f_back
    return is_library(frame.f_globals.get("__name__"))


def _reads_weight_as_number(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Torch's C++ reads the tensors in a list such as `torch.tensor([a, b])` with every mode switched off."""
    if name in ("__float__", "__int__", "__index__", "__complex__"):
        return _is_real(args[0])
    indices = args[1] if name in INDEXING and type(args[1]) is tuple else args[1:2] if name in INDEXING else ()
    lists = (*args, *kwargs.values()) if name in CONSTRUCTORS or name == "new" else indices
    return any(_is_real(item) for item in lists if _is_sequence(item))


def _is_sequence(value: Any) -> bool:
    """As torch's C++ sees it, which takes a deque or a ParameterList too."""
    holds_no_tensors = isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic | str | bytes | range | dict)
    return not holds_no_tensors and hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")


def _is_real(value: Any) -> bool:
    if _is_sequence(value):
        return any(map(_is_real, value))
    return isinstance(value, torch.Tensor) and not isinstance(value, internals.FakeTensor)


def _is_fresh(node: fx.Node) -> bool:
    return node.op == "call_function" and not node.all_input_nodes and not node.users and node.next.op == "root"


def _has_tensors(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, list | tuple) and any(map(_has_tensors, value)))


def _map_instances(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(value, lambda item: function(item) if isinstance(item, kind) else item)
