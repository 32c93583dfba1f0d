"""The entry point of `torch.compile(backend="modcache")` names this module."""

from torch_modcache.wrapper.torch_compile import backend

__all__ = ["backend"]
