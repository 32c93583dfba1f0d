"""Torch's operators that do the same job, by their exact names. An operator of another library is in no family."""

from typing import Any


def aten_name(operator: Any) -> str:
    """Such as "add", for `aten.add.Tensor` or its name in a graph. It is "" for anything that is not in `aten`."""
    namespace, _, rest = str(operator).partition(".")
    return rest.partition(".")[0] if namespace == "aten" else ""


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The kernels among which `scaled_dot_product_attention` chooses, by device.
ATTENTION_KERNELS = _family(
    """
    _scaled_dot_product_attention_math _scaled_dot_product_attention_math_for_mps _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_fused_attention_overrideable
    """
)
ATTENTION_BACKWARDS = _family(
    """
    _scaled_dot_product_cudnn_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_fused_attention_overrideable_backward
    """
)
ATTENTIONS = ATTENTION_KERNELS | {"scaled_dot_product_attention"}
SOFTMAXES = _family("softmax _softmax _safe_softmax _masked_softmax log_softmax _log_softmax")
BATCH_NORMS = _family(
    """
    batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index _batch_norm_no_update
    _batch_norm_with_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training batch_norm_update_stats
    batch_norm_gather_stats batch_norm_gather_stats_with_counts
    """
)
# These two have their backward kernels in them too.
CONVOLUTIONS = _family(
    """
    convolution _convolution convolution_backward convolution_overrideable convolution_backward_overrideable
    cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu mkldnn_convolution
    miopen_convolution miopen_convolution_transpose miopen_convolution_relu miopen_convolution_add_relu
    miopen_depthwise_convolution
    """
)
RECURRENCES = _family(
    """
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _cudnn_rnn _cudnn_rnn_backward miopen_rnn
    miopen_rnn_backward mkldnn_rnn_layer mkldnn_rnn_layer_backward _thnn_fused_lstm_cell _thnn_fused_gru_cell
    _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward
    """
)
UNINITIALIZED = _family("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
# Their results depend on how their input lies in memory, or have strides that the graph states.
TAKE_STRIDES = _family("as_strided as_strided_ as_strided_copy as_strided_scatter empty_strided new_empty_strided")
# They can add several values into one place.
SCATTERED_SUMS = _family(
    """
    scatter_add scatter_reduce index_add index_reduce put index_put _index_put_impl _unsafe_index_put
    _unsafe_masked_index_put_accumulate
    """
)
ON_SIZES = _family(
    """
    sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous sym_constrain_range sym_constrain_range_for_size
    """
)

# Names of arguments in torch's schemas.
RUNNING_STATISTICS = _family("running_mean running_var running_min running_max")
POSITIONS = _family(
    """
    index indices maximum_indices offsets offs offset2bag target targets lengths input_lengths target_lengths pivots
    LU_pivots repeats sorter
    """
)
