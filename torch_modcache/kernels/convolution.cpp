// The kernel of packed layers. One of the macros below chooses the format of its weights.
#include "narrow_weights.h"

extern "C" AOTITorchError KERNEL(LAYER_PARAMETERS) {
  return run_layer(LAYER_OF_PARAMETERS, gives_bf16, result, [](const Layer& layer) {
#if defined(FLOAT32)
    return Convolution<Panels<Float32>>(layer).run();
#elif defined(INT8)
    return Convolution<Panels<Int8>>(layer).run();
#elif defined(HAS_BF16) && NARROW_BITS == 16
    return Convolution<Panels<Bfloat16>>(layer).run();
#else
    return convolve_narrow<NARROW_BITS>(layer);
#endif
  });
}
