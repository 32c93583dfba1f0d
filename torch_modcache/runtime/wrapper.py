"""Pickled wrappers name this module."""

from torch_modcache.wrapper.module import restore_wrapper

__all__ = ["restore_wrapper"]
