"""Tells whether a module belongs to a package. A prefix would not do, since `sympytorch` is no part of `sympy`."""


class Packages:
    """`name in packages` holds for each of these packages or modules, and for whatever lies inside them."""

    def __init__(self, *names: str) -> None:
        self._prefixes = tuple(f"{name}." for name in names)

    def __contains__(self, module_name: object) -> bool:
        return f"{module_name}.".startswith(self._prefixes)
