// The kernel of packed layers. One of the macros below chooses the format of its weights.
#include "grouped_bytes.h"
#include "narrow_weights.h"

extern "C" AOTITorchError KERNEL(LAYER_PARAMETERS) {
  return run_layer(LAYER_OF_PARAMETERS, gives_bf16, result, [](const Layer& layer) {
#if defined(FLOAT32)
    return Convolution<Panels<Float32>>(layer).run();
#elif defined(INT8)
    return Convolution<Panels<Int8>>(layer).run();
#elif defined(HAS_BF16) && NARROW_BITS == 16
    return Convolution<Panels<Bfloat16>>(layer).run();
#elif NARROW_BITS == 4
    return GroupedBytes<4>::suits(layer) && GroupedBytes<4>::run(layer);
#elif NARROW_BITS == 8
    return GroupedBytes<8>::suits(layer) ? GroupedBytes<8>::run(layer) : convolve_narrow<8>(layer);
#else
    return convolve_narrow<NARROW_BITS>(layer);
#endif
  });
}
