"""The operators that each plug-in has, of those that our translations use, and the range of its numbers."""

from torch_modcache.to_onnx.model import Dialect

_SHARED = """
    Abs Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose Div Elu Exp Expand Gelu Gemm Greater
    Identity LayerNormalization LeakyRelu Log MatMul MaxPool Mul Neg Pad Reciprocal ReduceMax ReduceMean
    ReduceSum Relu Reshape Resize Sigmoid Slice Softmax Sqrt Sub Tanh Tile Transpose Where
""".split()  # noqa: SIM905

# A score and a mask together stay within fp16, and a masked score stays under the lowest maximum of a row.
HEXAGON = Dialect(frozenset(_SHARED), 5, is_half=True, largest=3e4, masked=-3.2e4, largest_score=512, smallest=2**-14)
# Squares and their sums stay finite.
WEBGPU = Dialect(
    frozenset([*_SHARED, "Erf"]), 8, is_half=False, largest=1e15, masked=-1e36, largest_score=1e30, smallest=0
)
