"""Pickled wrappers name this module."""

from torch_modcache.wrapper.module import restore_forward, restore_wrapper

__all__ = ["restore_forward", "restore_wrapper"]
