// Images as the kernels take them, and the steps on images that are no layers.
#include <algorithm>

#include "steps/layers.h"

namespace modcache::native {

Window read_window(Line& line) {
  Window window;
  for (Index* number : {&window.window_height, &window.window_width, &window.down, &window.across})
    *number = line.integer(1, kLargestWindow);
  for (Index* number : {&window.top, &window.bottom, &window.left, &window.right})
    *number = line.integer(0, kLargestWindow);
  return window;
}

Window read_dilated_window(Line& line) {
  Window window = read_window(line);
  if (line.skip("dilated"))
    window.row_spacing = line.integer(1, kLargestWindow), window.column_spacing = line.integer(1, kLargestWindow);
  return window;
}

Tensor as_image(const Frame& frame, const Tensor& given) {
  require(given.rank >= 2 && given.rank <= 4, "a layer takes a matrix, lines or images");
  const Tensor x = converted(frame, given, dtype_for_kernels(given.dtype));
  if (x.rank == 4) return contiguous(frame, permuted(x, {0, 2, 3, 1}));
  if (x.rank == 2) return reshaped(frame, contiguous(frame, x), {1, 1, x.sizes[0], x.sizes[1]});
  return reshaped(frame, contiguous(frame, permuted(x, {0, 2, 1})), {x.sizes[0], 1, x.sizes[2], x.sizes[1]});
}

Tensor as_float_image(const Frame& frame, const Tensor& given) {
  return as_image(frame, converted(frame, given, Dtype::kFloat32));
}

Tensor from_image(const Frame& frame, const Tensor& image, int rank) {
  if (rank == 4) return permuted(image, {0, 3, 1, 2});
  if (rank == 2) return reshaped(frame, image, {image.sizes[2], image.sizes[3]});
  return permuted(reshaped(frame, image, {image.sizes[0], image.sizes[2], image.sizes[3]}), {0, 2, 1});
}

Dims shape_after(const Dims& image, const Window& window, Index features) {
  const Index height = window.top + image[1] + window.bottom, width = window.left + image[2] + window.right;
  const bool has_no_rows = !width && window.window_width == 1 && window.across == 1;
  require(height >= window.rows_spanned() && (width >= window.columns_spanned() || has_no_rows) && image[3],
          "the window is larger than the image");
  const Index padded[] = {image[0], height, width, image[3], window.window_height, window.window_width};
  require_valid_shape(padded, 6);
  return {image[0], (height - window.rows_spanned()) / window.down + 1,
          (width - window.columns_spanned()) / window.across + 1, features};
}

Action read_max_pool(Line& line) {
  const Slot result = line.result(), given = line.value();
  return [=, window = read_window(line)](Frame& frame) {
    require(frame[given].rank == 4, "pooling takes images");
    const Tensor x = as_image(frame, frame[given]);
    const Tensor y = frame.new_contiguous(result, x.dtype, shape_after(x.shape(), window, x.sizes[3]));
    if (y.count()) frame.kernels->max_pool(x, window, y);
    frame.values[result] = converted(frame, from_image(frame, y, 4), frame[given].dtype, result);
  };
}

// The result has the height and width of `like`. Without that, it is the smallest that fits, and then so much larger.
Action read_fold(Line& line) {
  const Slot result = line.result(), given = line.value(), like = line.optional_value(), bias = line.optional_value();
  const Window window = read_dilated_window(line);
  const Index more_rows = line.integer(0, kLargestWindow), more_columns = line.integer(0, kLargestWindow);
  return [=](Frame& frame) {
    const int rank = frame[given].rank;
    const Tensor x = as_float_image(frame, frame[given]);
    const Index taps = window.window_height * window.window_width;
    require(
        rank > 2 && x.sizes[1] && x.sizes[2] && x.sizes[3] % taps == 0 && (like == kNoSlot || frame[like].rank == rank),
        "the windows do not fit the image");
    const Index spread[] = {x.sizes[1], window.down, x.sizes[2], window.across};
    require_valid_shape(spread, 4);
    Index height = (x.sizes[1] - 1) * window.down + window.rows_spanned() + more_rows - window.top - window.bottom;
    Index width =
        (x.sizes[2] - 1) * window.across + window.columns_spanned() + more_columns - window.left - window.right;
    if (like != kNoSlot) height = rank == 4 ? frame[like].sizes[2] : 1, width = frame[like].sizes[rank - 1];
    require(height > 0 && width > 0, "the padding is larger than the image");
    const Index overlaps[] = {width, window.window_width};
    require_valid_shape(overlaps, 2);
    const Tensor y = frame.new_contiguous(result, Dtype::kFloat32, {x.sizes[0], height, width, x.sizes[3] / taps});
    if (y.count()) frame.kernels->fold(x, window, for_whole_panels(frame, frame.optional(bias), y.sizes[3]), y);
    frame.values[result] = from_image(frame, y, rank);
  };
}

// Of a convolution, from its input and the gradient of its result.
Action read_weight_gradient(Line& line) {
  const Slot result = line.result(), given = line.value(), given_tangent = line.value();
  return [=, window = read_dilated_window(line)](Frame& frame) {
    const Tensor x = as_float_image(frame, frame[given]), tangent = as_float_image(frame, frame[given_tangent]);
    const Dims shape = shape_after(x.shape(), window, tangent.sizes[3]);
    require(std::equal(tangent.sizes, tangent.sizes + 4, shape.numbers), "the gradient does not fit the image");
    const Tensor y = frame.new_contiguous(result, Dtype::kFloat32,
                                          {shape[3], window.window_height, window.window_width, x.sizes[3]});
    tangent.count() ? frame.kernels->weight_gradient(x, tangent, window, y)
                    : void(std::fill_n(y.as<float>(), y.count(), 0.f));
    frame.values[result] = from_image(frame, y, frame[given].rank);
  };
}

}  // namespace modcache::native
