"""The weight's gradient in a convolution that has a window of one pixel, strides and few channels.

For channels-last images, oneDNN's kernel for it writes beyond its workspace (uxlfoundation/oneDNN#6035). A back end may
choose that layout where eager has another, so no graph holds such an operator.
"""

from typing import Any, NamedTuple

import torch

aten = torch.ops.aten
_CHANNELS_IN_A_BLOCK = 16


class ConvolutionBackward(NamedTuple):
    """The operator's arguments."""

    tangent: torch.Tensor
    image: torch.Tensor
    weight: torch.Tensor
    bias_sizes: Any
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int
    wanted: list[bool]  # the gradients of the image, the weight and the bias

    def overruns(self) -> bool:
        _, channels, *window = self.weight.shape
        skips_pixels = all(side == 1 for side in window) and any(step != 1 for step in self.stride)
        has_parameters = self.wanted[1] or self.wanted[2]
        return self.image.is_cpu and has_parameters and skips_pixels and channels < _CHANNELS_IN_A_BLOCK

    def without_strides(self) -> tuple[Any, ...]:
        """Only the pixels that the window meets count for the weight, so those are taken out first."""
        count = self.weight.ndim - 2
        of_image = aten.convolution_backward.default(*self._replace(wanted=[True, False, False]))[0]
        larger = self.tangent if self.transposed else self.image
        smaller = self.image if self.transposed else self.tangent
        stride, padding = (one * count if len(one) == 1 else one for one in (self.stride, self.padding))
        if any(padding):
            larger = aten.constant_pad_nd(larger, [amount for amount in reversed(padding) for _ in range(2)])
        for dim, step in enumerate(stride, 2):
            larger = aten.slice(larger, dim, 0, (smaller.shape[dim] - 1) * step + 1, step)
        dense = self._replace(stride=[1] * count, padding=[0] * count, output_padding=[0] * count)
        dense = dense._replace(tangent=larger) if self.transposed else dense._replace(image=larger)
        of_weight = aten.convolution_backward.default(*dense._replace(wanted=[False, True, False]))[1]
        of_bias = self.tangent.sum([0, *range(2, self.tangent.ndim)])
        return tuple(
            one if flag else None for one, flag in zip((of_image, of_weight, of_bias), self.wanted, strict=True)
        )
