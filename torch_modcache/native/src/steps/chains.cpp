// Layers of which only the next reads each result. They go through the images band by band, so that those results stay
// in the processor's cache.
#include <unistd.h>

#include <algorithm>

#include "steps/layers.h"
#include "threads.h"

namespace modcache::native {
namespace {

constexpr std::size_t kLongestChain = 3;

// For each thread. The rest of its cache is for the weights, and for the chain's input and result.
Index bytes_for_a_band() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (cache > 0) return cache / 4;
#endif
  return 1 << 18;
}

struct Band {
  Index image, images, row, rows;  // only a single image has fewer than all its rows
};

Tensor band_of(Tensor image, const Band& band) {
  image.data += (band.image * image.strides[0] + band.row * image.strides[1]) * bytes_of(image.dtype);
  image.sizes[0] = band.images, image.sizes[1] = band.rows;
  return image;
}

struct Link {
  LayerOperands operands;
  LayerSettings settings;
  Tensor bias;
  Dims input, output;  // shapes of the whole images
};

class Chain {
 public:
  Chain(const Frame& frame, const std::vector<LayerWords>& layers, const Tensor& x) : frame_(frame), x_(x) {
    Dims shape = x.shape();
    for (const LayerWords& layer : layers) {
      const LayerOperands given = layer.operands(frame, x);
      const Dims output = shape_after(shape, layer.settings.window, layer.settings.features);
      require_valid_shape(output.numbers, output.rank);
      links_.push_back({given, layer.settings, for_whole_panels(frame, given.bias, output[3]), shape, output});
      shape = output;
    }
  }

  Tensor run(Slot result) const {
    const Link& last = links_.back();
    const Tensor y = frame_.new_contiguous(result, last.settings.dtype, last.output);
    const Tensor residual = last.operands.residual ? as_image(frame_, *last.operands.residual) : Tensor();
    require(!residual.memory || have_same_shape(residual, y), "the residual has another shape than the result");
    const Index batch = y.sizes[0], height = y.sizes[1], wanted = count_bands();
    const Index across = std::min(wanted, batch),
                down = batch ? std::min(pieces(wanted, batch), pieces(height, kFewestRows)) : 0;
    for (Index n = 0; n < across * down; ++n) {
      const Index image = n / down * batch / across, row = n % down * height / down;
      const Band band{image, (n / down + 1) * batch / across - image, row, (n % down + 1) * height / down - row};
      const Tensor added = residual.memory ? band_of(residual, band) : Tensor();
      compute(links_.size() - 1, band, added.memory ? &added : nullptr, band_of(y, band));
    }
    return y;
  }

 private:
  // The rows at the edges of a band are computed twice.
  static constexpr Index kFewestRows = 6;

  Index count_bands() const {
    Index largest = 0, weights = 0;
    for (const Link& link : links_) {
      const Index bytes =
          link.output[0] * link.output[1] * link.output[2] * link.output[3] * bytes_of(link.settings.dtype);
      if (&link != &links_.back()) largest = std::max(largest, bytes);
      weights += link.operands.weights->count() * 4;
    }
    const Index room = threads_for(largest) * bytes_for_a_band();
    return std::max<Index>(pieces(largest, std::max(room, 2 * weights)), 1);
  }

  // One band of a link's result, and first what it needs of the links before it.
  void compute(std::size_t position, const Band& band, const Tensor* residual, const Tensor& y) const {
    const Link& link = links_[position];
    LayerSettings settings = link.settings;
    settings.is_in_cache = true;
    Window& window = settings.window;
    const Index start = band.row * window.down - window.top,
                stop = start + (band.rows - 1) * window.down + window.rows_spanned();
    Band needed{band.image, band.images, 0, link.input[1]};
    if (band.rows < link.output[1]) {
      needed.row = std::max<Index>(start, 0), needed.rows = std::min(stop, link.input[1]) - needed.row;
      window.top = needed.row - start, window.bottom = stop - needed.row - needed.rows;
    }
    const Dims shape{needed.images, needed.rows, link.input[2], link.input[3]};
    const Tensor x =
        position ? frame_.new_contiguous(kNoSlot, links_[position - 1].settings.dtype, shape) : band_of(x_, needed);
    if (position) compute(position - 1, needed, nullptr, x);
    compute_layer(frame_, {&x, link.operands.weights, link.operands.extra, &link.bias, residual}, settings, y);
  }

  const Frame& frame_;
  const Tensor& x_;
  std::vector<Link> links_;
};

}  // namespace

Action read_chain(Line& line) {
  const Slot result = line.result(), given = line.value();
  std::vector<LayerWords> layers;
  do {
    require(layers.size() < kLongestChain && (layers.empty() || layers.back().residual == kNoSlot),
            "the layers are no chain");
    const LayerSettings& added = layers.emplace_back(LayerWords::read(line, read_layer_kind(line))).settings;
    // So that each band has a row of the image under it.
    require(std::max(added.window.top, added.window.bottom) < added.window.rows_spanned() &&
                added.dtype == dtype_for_kernels(added.dtype) && added.kind != LayerKind::kGrouped,
            "a layer does not suit a chain");
  } while (line.skip(";"));
  return [=](Frame& frame) {
    const Tensor x = as_image(frame, frame[given]);
    require(frame[given].rank == 4 && (x.count() || !x.sizes[0]), "a chain takes images");
    frame.values[result] = from_image(frame, Chain(frame, layers, x).run(result), 4);
  };
}

}  // namespace modcache::native
