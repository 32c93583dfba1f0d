// Matrix products and convolutions in float32. operators.py declares them.
//
// A general matrix library copies the weights into its own layout on every call, which for a few dozen rows takes as
// long as the product. These kernels read each weight once, where it lies, and fetch the next while they compute.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <type_traits>

namespace {

using Index = std::int64_t;

// A tile of kRows x kWidth sums fills the vector registers, but for those that hold its operands.
constexpr int kWidth = PANEL_WIDTH, kLanes = kWidth == 64 ? 16 : 8, kVectors = kWidth / kLanes, kRows = 6;
constexpr Index kCacheLine = 16;
constexpr Index kWorkForThreads = 1 << 16;

typedef float Vector __attribute__((vector_size(kLanes * sizeof(float)), aligned(sizeof(float)), may_alias));

#define UNROLLED _Pragma("GCC unroll 16")

Index pieces(Index total, Index size) { return (total + size - 1) / size; }
const Vector& vector_at(const float* address) { return *reinterpret_cast<const Vector*>(address); }
Vector& vector_at(float* address) { return *reinterpret_cast<Vector*>(address); }

// Calls the function with `count` as a constant, so that its loops unroll and its sums stay in registers.
template <int Most, class Function>
void with_constant(Index count, const Function& function) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, function);
  }
  function(std::integral_constant<int, Most>());
}

// Rows of single numbers, times a panel whose lines are vectors. A row is `runs` stretches of `depth` numbers.
struct Tile {
  const float* rows[kRows];
  const float* panel;
  Index depth, runs, run_stride;
  const float* ahead;  // what a later tile will read
  Index ahead_stride;
};

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply(const Tile& tile, float* out) {
  Vector sums[Rows][Vectors] = {};
  const float *line = tile.panel, *ahead = tile.ahead;
  for (Index run = 0; run < tile.runs; ++run) {
    const Index first = run * tile.run_stride, last = first + tile.depth;
    _Pragma("GCC unroll 4") for (Index k = first; k < last; ++k, line += kWidth, ahead += tile.ahead_stride) {
      __builtin_prefetch(ahead, 0, 2);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] += tile.rows[r][k] * vector_at(line + v * kLanes);
      }
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < Vectors; ++v) vector_at(out + r * kWidth + v * kLanes) = sums[r][v];
  }
}

struct Linear {
  const float *x, *weight, *bias;
  float* y;
  Index rows, depth, features;

  void store(Index row, Index feature, float sum) const {
    y[row * features + feature] = bias ? sum + bias[feature] : sum;
  }
  bool is_large() const { return rows * depth * features >= kWorkForThreads; }
};

// For the few rows of decoding, where memory sets the pace.
constexpr int kMostDotRows = 4, kDotFeatures = 3;

template <int Rows>
void by_dot_products(const Linear& op) {
  const Index depth = op.depth, whole = depth / kLanes * kLanes;
#pragma omp parallel for if (op.is_large())
  for (Index first = 0; first < op.features; first += kDotFeatures) {
    const float* weights[kDotFeatures];
    for (int f = 0; f < kDotFeatures; ++f) weights[f] = op.weight + std::min(first + f, op.features - 1) * depth;
    Vector sums[kDotFeatures][Rows] = {};
    for (Index k = 0; k < whole; k += kLanes) {
      UNROLLED for (int f = 0; f < kDotFeatures; ++f) {
        __builtin_prefetch(weights[f] + kDotFeatures * depth + k, 0, 2);
        UNROLLED for (int r = 0; r < Rows; ++r) sums[f][r] +=
            vector_at(weights[f] + k) * vector_at(op.x + r * depth + k);
      }
    }
    UNROLLED for (int f = 0; f < kDotFeatures; ++f) {
      UNROLLED for (int r = 0; r < Rows; ++r) {
        float sum = 0;
        UNROLLED for (int lane = 0; lane < kLanes; ++lane) sum += sums[f][r][lane];
        for (Index k = whole; k < depth; ++k) sum += weights[f][k] * op.x[r * depth + k];
        if (first + f < op.features) op.store(r, first + f, sum);
      }
    }
  }
}

// The input becomes the panels, since it is the smaller operand, and the weights are the rows.
bool by_panels_of_input(const Linear& op) {
  constexpr Index kPanelsInBlock = 64 / kWidth;  // which stay in the second-level cache
  const Index depth = op.depth, panels = pieces(op.rows, kWidth);
  const std::unique_ptr<void, void (*)(void*)> memory(
      std::aligned_alloc(64, (panels * depth + 1) * kWidth * sizeof(float)), std::free);
  float* const transposed = static_cast<float*>(memory.get());
  if (!transposed) return false;
#pragma omp parallel if (op.is_large())
  {
#pragma omp for collapse(2)
    for (Index panel = 0; panel < panels; ++panel) {
      for (Index start = 0; start < depth; start += kCacheLine) {
        for (Index column = 0; column < kWidth; ++column) {
          const float* row = op.x + std::min(panel * kWidth + column, op.rows - 1) * depth;
          const Index stop = std::min(start + kCacheLine, depth);
          for (Index k = start; k < stop; ++k) transposed[(panel * depth + k) * kWidth + column] = row[k];
        }
      }
    }
#pragma omp for collapse(2) nowait
    for (Index block = 0; block < panels; block += kPanelsInBlock) {
      for (Index first = 0; first < op.features; first += kRows) {
        const Index count = std::min(kPanelsInBlock, panels - block),
                    features = std::min<Index>(kRows, op.features - first);
        Tile tile{{}, nullptr, depth, 1, 0, nullptr, pieces(kRows, count)};
        for (Index r = 0; r < kRows; ++r) tile.rows[r] = op.weight + (first + std::min(r, features - 1)) * depth;
        for (Index panel = block; panel < block + count; ++panel) {
          const Index columns = std::min<Index>(kWidth, op.rows - panel * kWidth);
          tile.panel = transposed + panel * depth * kWidth;
          tile.ahead = tile.rows[0] + (kRows + (panel - block) * tile.ahead_stride) * depth;
          alignas(64) float sums[kRows * kWidth];
          with_constant<kVectors>(pieces(columns, kLanes), [&](auto vectors) { multiply<kRows, vectors>(tile, sums); });
          for (Index column = 0; column < columns; ++column) {
            for (Index r = 0; r < features; ++r)
              op.store(panel * kWidth + column, first + r, sums[r * kWidth + column]);
          }
        }
      }
    }
  }
  return true;
}

// Channels last, with no padding. The weights are the panels, and the pixels of the output are the rows.
struct Convolution {
  const float *x, *panels, *bias, *residual;
  float* y;
  Index pixels, height, width, channels, out_height, out_width, features, kernel_height, kernel_width, down, across;
  bool relu;

  void store(Index pixel, Index first, float* sums) const {
    const Index count = std::min<Index>(kWidth, features - first), at = pixel * features + first;
    Index f = 0;
    for (; f + kLanes <= count; f += kLanes) {
      Vector value = vector_at(sums + f) + vector_at(bias + first + f);
      if (residual) value += vector_at(residual + at + f);
      vector_at(y + at + f) = relu ? (value < 0 ? Vector{} : value) : value;  // NaN stays NaN
    }
    for (; f < count; ++f) {
      const float value = sums[f] + bias[first + f] + (residual ? residual[at + f] : 0);
      y[at + f] = relu && value < 0 ? 0 : value;
    }
  }
};

void convolve(const Convolution& op) {
  constexpr Index kMostInBlock = 16 * kRows;
  const Index run = op.kernel_width * op.channels, depth = op.kernel_height * run;
  const Index blocks = pieces(op.pixels, kMostInBlock), panels = pieces(op.features, kWidth);
#pragma omp parallel if (op.pixels * depth * op.features >= kWorkForThreads)
  {
    const float* corners[kMostInBlock];
    Index known_block = -1;
#pragma omp for collapse(2) nowait
    for (Index block = 0; block < blocks; ++block) {
      for (Index panel = 0; panel < panels; ++panel) {
        const Index start = op.pixels * block / blocks, count = op.pixels * (block + 1) / blocks - start;
        for (Index n = 0; block != known_block && n < count; ++n) {
          const Index line = (start + n) / op.out_width,
                      top = line / op.out_height * op.height + line % op.out_height * op.down;
          corners[n] = op.x + (top * op.width + (start + n) % op.out_width * op.across) * op.channels;
        }
        known_block = block;
        const Index tiles = pieces(count, kRows), shorter = count / tiles, longer_tiles = count % tiles;
        Tile tile{{},
                  op.panels + panel * depth * kWidth,
                  run,
                  op.kernel_height,
                  op.width * op.channels,
                  nullptr,
                  pieces(kWidth, tiles)};
        for (Index n = 0, first = 0; n < tiles; ++n) {
          const Index rows = shorter + (n < longer_tiles);
          std::copy_n(corners + first, rows, tile.rows);
          tile.ahead = tile.panel + (tiles == 1 ? 32 * kWidth : depth * (kWidth + n * tile.ahead_stride));
          for (Index r = 0; r < rows; ++r) {
            const Index at = (start + first + r) * op.features + panel * kWidth;
            __builtin_prefetch(op.y + at, 1);
            if (op.residual) __builtin_prefetch(op.residual + at);
          }
          alignas(64) float sums[kRows * kWidth];
          with_constant<kRows>(rows, [&](auto constant) { multiply<constant, kVectors>(tile, sums); });
          for (Index r = 0; r < rows; ++r) op.store(start + first + r, panel * kWidth, sums + r * kWidth);
          first += rows;
        }
      }
    }
  }
}

struct Operand {
  float* data = nullptr;
  Index* sizes = nullptr;
  bool is_contiguous = true;

  explicit Operand(const AtenTensorHandle* tensor) {
    if (!tensor) return;
    aoti_torch_get_data_ptr(*tensor, reinterpret_cast<void**>(&data));
    aoti_torch_get_sizes(*tensor, &sizes);
    aoti_torch_is_contiguous(*tensor, &is_contiguous);
  }
};

bool allocate(std::initializer_list<Index> sizes, AtenTensorHandle* result) {
  Index strides[4], stride = 1;
  for (Index dim = sizes.size(); dim-- > 0; stride *= std::max<Index>(sizes.begin()[dim], 1)) strides[dim] = stride;
  return !aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides, aoti_torch_dtype_float32(),
                                   aoti_torch_device_type_cpu(), 0, result);
}

}  // namespace

// Zero means success.

extern "C" AOTITorchError aoti_torch_cpu_modcache_linear(AtenTensorHandle input, AtenTensorHandle weights,
                                                         AtenTensorHandle* biases, AtenTensorHandle* result) {
  const Operand x(&input), weight(&weights), bias(biases);
  if (!(x.is_contiguous && weight.is_contiguous && bias.is_contiguous &&
        allocate({x.sizes[0], weight.sizes[0]}, result)))
    return 1;
  const Linear op{x.data, weight.data, bias.data, Operand(result).data, x.sizes[0], x.sizes[1], weight.sizes[0]};
  if (op.rows > kMostDotRows) return !by_panels_of_input(op);
  if (op.rows) with_constant<kMostDotRows>(op.rows, [&](auto rows) { by_dot_products<rows>(op); });
  return 0;
}

extern "C" AOTITorchError aoti_torch_cpu_modcache_convolution(AtenTensorHandle input, AtenTensorHandle weights,
                                                              AtenTensorHandle biases, AtenTensorHandle* added,
                                                              Index down, Index across, std::int32_t relu,
                                                              AtenTensorHandle* result) {
  const Operand x(&input), panels(&weights), bias(&biases), residual(added);
  const Index height = (x.sizes[1] - panels.sizes[1]) / down + 1, width = (x.sizes[2] - panels.sizes[2]) / across + 1;
  const bool fits = x.is_contiguous && panels.is_contiguous && bias.is_contiguous && residual.is_contiguous &&
                    panels.sizes[4] == kWidth;
  if (!fits || !allocate({x.sizes[0], height, width, bias.sizes[0]}, result)) return 1;
  convolve({x.data, panels.data, bias.data, residual.data, Operand(result).data, x.sizes[0] * height * width,
            x.sizes[1], x.sizes[2], x.sizes[3], height, width, bias.sizes[0], panels.sizes[1], panels.sizes[2], down,
            across, relu != 0});
  return 0;
}
