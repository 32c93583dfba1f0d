"""Devices and back ends that other packages offer through entry points."""

from typing import Any


def plugin_names(group: str) -> list[str]:
    return [point.name for point in _entry_points(group=group)]


def load_plugin(group: str, name: str) -> Any:
    """An instance of the class that is offered under the name, or None."""
    return next((point.load()() for point in _entry_points(group=group, name=name)), None)


def _entry_points(**selection: str) -> Any:
    from importlib.metadata import entry_points  # slow, and built-in names do not need it

    return entry_points(**selection)
