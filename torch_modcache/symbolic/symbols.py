"""Tensors without data whose sizes may be symbols, and the conditions that tracing puts on those symbols."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.plan.expressions import Expression, evaluate, from_sympy
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.process.concurrency import new_lock
from torch_modcache.process.patches import undone_afterwards
from torch_modcache.symbolic.arithmetic import Arithmetic

# Torch treats sizes 0 and 1 specially (broadcasting, contiguity), so a symbol never stands for them.
SMALLEST_DYNAMIC_SIZE = 2

# Torch's fake tensors share caches that are not safe across threads, and a trace patches names of the whole process.
tracing_lock = new_lock()


class SymbolicWorld:
    def __init__(self, examples: Mapping[str, int]) -> None:
        from torch_modcache.symbolic.known_layouts import KnownLayoutsMode  # a warm start needs no fake tensors

        self._shapes = internals.ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.mode = KnownLayoutsMode(self._shapes, has_symbols=bool(examples))
        self.arithmetic = Arithmetic(self._shapes)
        self.examples = dict(examples)
        self.sizes: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        self._patterns: dict[Hashable, Any] = {}
        for name, value in examples.items():
            source = internals.ConstantSource(name)
            symbol = self._shapes.create_symbol(value, source, dynamic_dim=internals.DimDynamic.DYNAMIC)
            self.sizes[name] = self._shapes.create_symintnode(symbol, hint=value, source=source)
            self._names[symbol.name] = name

    def name_of(self, sympy_name: str) -> str:
        return self._names[sympy_name]

    def tensor(self, spec: TensorSpec) -> torch.Tensor:
        key = repr(spec), torch.is_inference_mode_enabled()
        if pattern := self._patterns.get(key):  # as for the weights and the cache of each layer
            return self.mode.made([pattern], None)[0]
        shape = [evaluate(size, self.sizes) for size in spec.shape]
        strides = [evaluate(stride, self.sizes) for stride in spec.strides]
        with self.mode:
            tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, spec.dtype), device=spec.device)
        self._patterns[key] = self.mode.pattern_of(tensor)
        return tensor

    @contextmanager
    def any_convolution_kernel(self) -> Iterator[None]:
        """Torch picks a convolution kernel by size, batches of 16 and up for one. The choice is made afresh at run
        time, so it must not become a condition of the plan."""
        select = internals.select_conv_backend

        def select_without_conditions(*args: Any, **kwargs: Any) -> Any:
            ours = getattr(args[0] if args else kwargs["input"], "fake_mode", None) is self.mode
            with self.mode.assuming_nothing() if ours else nullcontext():
                return select(*args, **kwargs)

        with undone_afterwards(lambda: internals.replace("select_conv_backend", select)):
            internals.replace("select_conv_backend", select_without_conditions)
            yield

    def conditions(self) -> list[Expression]:
        """Everything that has been assumed of the symbols so far."""
        found = [from_sympy(guard.expr, self.name_of) for guard in self._shapes.guards]
        for symbol, value in self._shapes.replacements.items():
            found.append(["==", self.name_of(symbol.name), from_sympy(value, self.name_of)])
        for symbol, bounds in self._shapes.var_to_range.items():
            if symbol.name in self._names:
                found.append([">=", self.name_of(symbol.name), int(bounds.lower)])
                if bounds.upper.is_Integer:
                    found.append(["<=", self.name_of(symbol.name), int(bounds.upper)])
        return list({repr(condition): condition for condition in found}.values())
