"""Arithmetic on symbolic sizes, of which each layer of a model repeats what the first has done."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch_modcache import internals
from torch_modcache.process.patches import attribute_replaced

# These assume nothing of the symbols. Only a question about their result does.
_BINARY = ("add", "sub", "mul", "mod", "int_floordiv", "sym_max", "sym_min", "and_", "or_")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Arithmetic:
    """That of one trace. Equal results are one node, so that operands can be told by identity, without sympy."""

    def __init__(self, shapes: Any) -> None:
        self._shapes = shapes
        self._results: dict[Hashable, Any] = {}
        self._nodes: dict[Hashable, Any] = {}
        self._operands: list[Any] = []  # so that no id is used twice

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The caller must hold the tracing lock."""
        with ExitStack() as stack:
            for name in (*_BINARY, *_COMPARISONS, "wrap_int"):
                method = getattr(internals.SymNode, name)
                method = self._in_pythons_order(method) if name in ("add", "sub", "mul") else method
                stack.enter_context(attribute_replaced(internals.SymNode, name, self._remembered(name, method)))
            yield

    def _remembered(self, name: str, method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        shapes, results, takes_a_number = self._shapes, self._results, name == "wrap_int"

        def compute(left: Any, right: Any) -> Any:
            if left.shape_env is not shapes:
                return method(left, right)
            key = (name, right) if takes_a_number else (name, id(left), id(right))
            if key not in results:
                node = method(left, right)
                is_whole = node.pytype is not float and node.shape_env is shapes
                results[key] = self._nodes.setdefault((node.expr, node.constant), node) if is_whole else node
                self._operands += left, right
            return results[key]

        return compute

    def _in_pythons_order(self, method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Sympy makes `n * 0.8` of `n * 0.7 + n * 0.1`, which rounds differently. It cannot see into `x / 1.0`."""

        def closed(node: Any) -> Any:
            is_open = node.is_float() and (node.expr.is_Add or node.expr.is_Mul or node.expr.is_Pow)
            return node.float_truediv(node.wrap_float(1.0)) if is_open and node.shape_env is self._shapes else node

        return lambda left, right: method(closed(left), closed(right))
