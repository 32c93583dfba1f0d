"""Native code from AOTInductor: `torch.compile`'s compiler, with a result that loads without it."""

from torch_modcache.backends.inductor.backend import AVX2_FLAGS, InductorAvx2Backend, InductorBackend

__all__ = ["AVX2_FLAGS", "InductorAvx2Backend", "InductorBackend"]
