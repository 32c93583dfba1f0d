// Intel's AMX, which multiplies blocks of 16 rows and 16 words. It reads the same panels as the vector kernels.
#pragma once

#include "isa/vectors.h"

namespace modcache::native {
namespace {

constexpr Index kUnitSide = 16;

// For as long as it lives, this thread may use the unit. Other libraries set it up in their own way.
class TileUnitInUse {
 public:
  TileUnitInUse() {
    struct alignas(64) {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } static constexpr kEightWholeBlocks;
    asm volatile("ldtilecfg %0" ::"m"(kEightWholeBlocks));
  }
  TileUnitInUse(const TileUnitInUse&) = delete;
  ~TileUnitInUse() { asm volatile("tilerelease"); }
};

// Registers 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 lines of a panel.
template <int Register>
INLINE void clear_block() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Register));
}
template <int Register>
INLINE void load_block(const void* start, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(start), "r"(stride), "i"(Register) : "memory");
}
template <int Register>
INLINE void store_block(void* start, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(start), "r"(stride), "i"(Register) : "memory");
}

// Of bfloat16, or of unsigned bytes and signed ones.
template <class Number, int Sums, int Rows, int Lines>
INLINE void add_products() {
  if constexpr (std::is_same_v<Number, Bf16>) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Rows), "i"(Lines));
  } else {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Rows), "i"(Lines));
  }
}

// One or two blocks of rows, times two blocks of a panel's columns. `lines_at` gives the lines from a word on.
template <class Number, bool HasTwoBlocks, class LinesAt>
INLINE void multiply_blocks(const char* rows, Index row_bytes, Index depth, const LinesAt& lines_at, Index line_bytes,
                            float* out, Index out_stride) {
  clear_block<0>(), clear_block<1>();
  if constexpr (HasTwoBlocks) clear_block<2>(), clear_block<3>();
  for (Index word = 0; word < depth; word += kUnitSide, rows += kUnitSide * sizeof(Word)) {
    const Word* const lines = lines_at(word);
    load_block<4>(rows, row_bytes), load_block<6>(lines, line_bytes);
    add_products<Number, 0, 4, 6>();
    load_block<7>(lines + kUnitSide, line_bytes);
    add_products<Number, 1, 4, 7>();
    if constexpr (HasTwoBlocks) {
      load_block<5>(rows + kUnitSide * row_bytes, row_bytes);
      add_products<Number, 2, 5, 6>(), add_products<Number, 3, 5, 7>();
    }
  }
  const Index out_bytes = out_stride * sizeof(float);
  store_block<0>(out, out_bytes), store_block<1>(out + kUnitSide, out_bytes);
  if constexpr (HasTwoBlocks) {
    out += kUnitSide * out_stride;
    store_block<2>(out, out_bytes), store_block<3>(out + kUnitSide, out_bytes);
  }
}

}  // namespace
}  // namespace modcache::native
