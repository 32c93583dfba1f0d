"""Native code from AOTInductor: `torch.compile`'s compiler, with a result that loads without it."""

from torch_modcache.backends.inductor.backend import InductorAvx2Backend, InductorBackend

__all__ = ["InductorAvx2Backend", "InductorBackend"]
