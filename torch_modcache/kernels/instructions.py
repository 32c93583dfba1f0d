"""The sets of instructions that our kernels are built for."""

from collections.abc import Collection
from typing import NamedTuple


class Instructions(NamedTuple):
    name: str
    needs: tuple[str, ...]  # as Linux names a processor's features
    flags: tuple[str, ...]  # of the compiler
    lanes: int  # float32 values in a vector

    @property
    def panel_width(self) -> int:
        return 64 if self.lanes == 16 else 16

    @property
    def has_bf16(self) -> bool:
        return "-DHAS_BF16" in self.flags

    @property
    def largest_byte(self) -> int:
        """Of an int8 layer's input. Without VNNI, a sum of two larger products would saturate."""
        return 255 if "-DHAS_VNNI" in self.flags else 127


def _extended(base: Instructions, name: str, need: str, flag: str) -> Instructions:
    return base._replace(name=name, needs=(*base.needs, need), flags=(*base.flags, flag))


def _with_features(name: str, features: tuple[str, ...], lanes: int) -> Instructions:
    return Instructions(name, features, tuple(f"-m{feature}" for feature in features), lanes)


AVX2 = _with_features("AVX2", ("avx2", "fma", "f16c"), 8)
_AVX512 = _with_features("AVX-512", (*AVX2.needs, "avx512f", "avx512bw", "avx512dq", "avx512vl"), 16)
_AVX512_VNNI = _extended(_AVX512, "AVX-512 with VNNI", "avx512_vnni", "-DHAS_VNNI")
# The best last.
ALL = (
    AVX2,
    _extended(AVX2, "AVX2 with VNNI", "avx_vnni", "-DHAS_VNNI"),
    _AVX512,
    _AVX512_VNNI,
    _extended(_AVX512_VNNI, "AVX-512 with VNNI and bf16", "avx512_bf16", "-DHAS_BF16"),
)


def runnable_with(features: Collection[str]) -> list[Instructions]:
    return [one for one in ALL if set(one.needs) <= set(features)]
