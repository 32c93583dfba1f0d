"""Every private name of torch that the package uses, except operators' names as text, which graphs store.

Names are imported on first use, because some of them load Dynamo or Inductor and a warm start must not.
"""

import pkgutil
import re
from operator import attrgetter
from typing import Any

NAMES = {
    # Guards and modes
    "dict_version": "torch:_C._dynamo.guards.dict_version",
    "TensorGuards": "torch:_C._dynamo.guards.TensorGuards",
    "included_dispatch_keys": "torch:_C._dispatch_tls_local_include_set",
    "excluded_dispatch_keys": "torch:_C._dispatch_tls_local_exclude_set",
    "ForceDispatchKeys": "torch:_C._ForceDispatchKeyGuard",
    "any_autocast_enabled": "torch:_C._is_any_autocast_enabled",
    "DisableAutocast": "torch:_C._DisableAutocast",
    "function_mode_count": "torch:_C._len_torch_function_stack",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "dispatch_mode_count": "torch:_C._len_torch_dispatch_stack",
    "current_dispatch_mode": "torch.utils._python_dispatch:_get_current_dispatch_mode",
    "push_dispatch_mode": "torch:_C._push_on_torch_dispatch_stack",
    "pop_dispatch_mode": "torch:_C._pop_torch_dispatch_stack",
    "backward_pass_number": "torch:_C._current_graph_task_id",
    "functorch_active": "torch:_C._are_functorch_transforms_active",
    "jit_tracing": "torch:_C._is_tracing",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "global_forward_hooks": "torch.nn.modules.module:_global_forward_hooks",
    "global_forward_pre_hooks": "torch.nn.modules.module:_global_forward_pre_hooks",
    "global_backward_hooks": "torch.nn.modules.module:_global_backward_hooks",
    "global_backward_pre_hooks": "torch.nn.modules.module:_global_backward_pre_hooks",
    "saved_tensor_hooks": "torch:_C._autograd._top_saved_tensors_default_hooks",
    "share_memory": "torch:_C._is_alias_of",
    "is_legacy_batched": "torch:_C._functorch.is_legacy_batchedtensor",
    "backward_keeps_graph": "torch:_C._autograd._get_current_graph_task_keep_graph",
    "version_kept": "torch.autograd.grad_mode:_unsafe_preserve_version_counter",
    "is_profiling": "torch:_C._autograd._profiler_enabled",
    "flash_attention_enabled": "torch:_C._get_flash_sdp_enabled",
    "efficient_attention_enabled": "torch:_C._get_mem_efficient_sdp_enabled",
    "cudnn_attention_enabled": "torch:_C._get_cudnn_sdp_enabled",
    "math_attention_enabled": "torch:_C._get_math_sdp_enabled",
    "math_attention_keeps_half": "torch:_C._get_math_sdp_allow_fp16_bf16_reduction",
    "mkldnn_enabled": "torch:_C._get_mkldnn_enabled",
    "cudnn_enabled": "torch:_C._get_cudnn_enabled",
    "module_call": "torch.nn:Module._call_impl",
    "native_library": "torch:_C.__file__",
    # Storages
    "parse_graph": "torch:_C.parse_ir",
    "interpret_graph": "torch:_C._jit_interpret_graph",
    "is_copy_on_write": "torch:_C._is_cow_tensor",
    "data_address": "torch:_C._data_address",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "has_storage": "torch:_C._has_storage",
    "storage_address": "torch:_C._storage_address",
    "storage_use_count": "torch:_C._storage_Use_Count",
    "storage_at": "torch:_C._construct_storage_from_data_pointer",
    "storage_of_impl": "torch:UntypedStorage._new_with_weak_ptr",
    "use_count": "torch:Tensor._use_count",
    # Tracing
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "BelowAutogradViews": "torch:_C._AutoDispatchBelowADInplaceOrView",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "no_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "NoPythonDispatcher": "torch:_C._DisablePythonDispatcher",
    "in_meta_kernel": "torch._subclasses.fake_tensor:in_kernel_invocation_manager",
    "take_storage_of": "torch:_functionalize_unsafe_set",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "DataDependentOutput": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "DynamicOutputShape": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "UnsupportedOperator": "torch._subclasses.fake_tensor:UnsupportedOperatorException",
    "StorageWeakRef": "torch.multiprocessing.reductions:StorageWeakRef",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "SymNode": "torch.fx.experimental.sym_node:SymNode",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "select_conv_backend": "torch:_C._select_conv_backend",
    "make_fx": "torch.fx.experimental.proxy_tensor:make_fx",
    "batch_norm_functional": "torch:ops.aten._native_batch_norm_legit_functional.default",
    "batch_norm_in_place": "torch:ops.aten._native_batch_norm_legit.default",
    "batch_norm_without_statistics": "torch:ops.aten._native_batch_norm_legit.no_stats",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    "zeros_without_memory": "torch:ops.aten._efficientzerotensor.default",
    "plain_attention": "torch:ops.aten._scaled_dot_product_attention_math.default",
    "grouped_product": "torch:ops.aten._grouped_mm.default",
    "shape_functions": "torch._subclasses.fake_impls:op_implementations_dict",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "read_number": "torch:ops.aten._local_scalar_dense.default",
    "fused_attention": "torch:_native_multi_head_attention",
    "fused_encoder_layer": "torch:_transformer_encoder_layer_fwd",
    "is_left_aligned": "torch:_nested_tensor_from_mask_left_aligned",
    "nested_from_mask": "torch:_nested_tensor_from_mask",
    # Dynamo
    "dynamo_config": "torch._dynamo:config",
    "dynamo_callbacks": "torch._dynamo.callback:callback_handler",
    # Inductor
    "aot_compile": "torch._inductor:aot_compile",
    "inductor_options": "torch._inductor:list_options",
    "run_compile_command": "torch._inductor.cpp_builder:run_compile_cmd",
    "decompositions": "torch._inductor.decomposition:decompositions",
    "decompositions_in_use": "torch._inductor.decomposition:fast_random_decomps",
    "lowerings": "torch._inductor.lowering:lowerings",
    "export_tracing": "torch.export._trace",
    "CppKernel": "torch._inductor.codegen.cpp:CppKernel",
    "layout_constraints": "torch._inductor.lowering:_maybe_layout_constraints",
    "fallback_handler": "torch._inductor.lowering:fallback_handler",
    "keep_traced_strides": "torch._inductor.lowering:constrain_to_fx_strides",
    "int8_product": "torch:_int_mm",
    "product_with_int8_weights": "torch:_weight_int8pack_mm",
    "cpu_attention": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu.default",
    "cpu_attention_gradients": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default",
    "to_copy": "torch:ops.aten._to_copy.default",
    "batch_norm_in_eval": "torch:ops.aten._native_batch_norm_legit_no_training.default",
    "aoti": "torch:_C._aoti",
}

# Where nn.Module keeps its state, and the slot through which a call to it can be redirected.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
FORWARD_HOOKS = (FORWARD_PRE_HOOKS, "_forward_hooks")
HOOKS = (*FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks")
CALL_OVERRIDE = "_compiled_call_impl"
PRUNED_NAME = "_tensor_name"  # where a pruning hook keeps the name of its weight
# What torch.compile leaves on the module that it is given. The second is there once Lightning has been imported.
COMPILE_MARKS = frozenset({"_is_torch_compile", "_compile_kwargs"})
COMPILING_FLAGS = ("_is_compiling_flag", "_is_exporting_flag")  # in torch.compiler
LIBRARIES_SWITCHED_OFF = "_ignore_backend_decomps"  # in export_tracing
# In torch.nn.modules.transformer: a function, and a method of its layers.
DETECT_CAUSAL_MASK, SELF_ATTENTION_BLOCK = "_detect_is_causal_mask", "_sa_block"
REPLICATE = "_replicate_for_data_parallel"  # a method of nn.Module
MARK_OF_COMPILED = "get_compiler_config"  # on a function from torch.compile, but not from torch.compiler.disable
GLOBAL_OF_COMPILED_GRAPH = "__compiled_fn"  # how the globals start that Dynamo adds for the code that it rewrites
COMPILED_CHILD = "_orig_mod"  # where the result of torch.compile keeps the plain module
VERSION, BASE, IS_VIEW = "_version", "_base", "_is_view"  # of a tensor
SET_DEFAULT_DTYPE = "_set_default_dtype"  # the C function behind the public one
OPERATOR_FUNCTIONS = "_VariableFunctions"  # how the qualified names of `torch.add` and its like start
CHECKPOINT_INPUTS = "_NoopSaveInputs"  # an autograd.Function in torch 2.11
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")

# Modules, by the names that their frames and their loggers have.
DYNAMO, DYNAMO_VARIABLES, TENSOR_MODULE = "torch._dynamo", "torch._dynamo.variables", "torch._tensor"
FAKE_TENSOR_PACKAGES = ("torch.fx.experimental", "torch._subclasses")
OPERATOR_PACKAGES = ("torch._ops", "torch._library")
TRACING_PACKAGES = (DYNAMO, "torch._subclasses", "torch._functorch", "torch.fx")
# Torch gives these handlers of their own, and what lies below them passes its records up.
LOGGERS_WITH_HANDLERS = (
    *("torch", DYNAMO, "torch._subclasses.fake_tensor", "torch._functorch"),
    *("torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.recording", "torch.fx.experimental.sym_node"),
)


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    value = globals()[name] = pkgutil.resolve_name(NAMES[name])
    return value


def replace(name: str, value: Any) -> None:
    """Changes what torch itself finds under the name. This module keeps the original."""
    attribute = re.split("[.:]", NAMES[name])[-1]
    owner = NAMES[name][: -len(attribute) - 1]
    setattr(pkgutil.resolve_name(owner), attribute, value)


class WithoutDynamo:
    """A first base for a dispatch mode. Torch would otherwise import Dynamo, only to hide the mode from it."""

    hidden_from_dynamo = False  # a subclass that is used only once Dynamo is loaded may set this

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return cls.hidden_from_dynamo


def schema(operator: Any) -> Any:
    return operator._schema


def dispatch_cache(operator: Any) -> dict[Any, Any]:
    """Which Python kernel the operator has chosen for each dispatch key."""
    return operator._dispatch_cache


def version(tensor: Any) -> int:
    """Rises with each change in place."""
    return int(tensor._version)


read_version = attrgetter(VERSION)  # the same, for `map`
base = attrgetter(BASE)  # of a view
has_symbolic_sizes = attrgetter("_has_symbolic_sizes_strides")
storage_impl = tensor_impl = attrgetter("_cdata")  # the address of its C++ object
is_autocast_enabled_by = attrgetter("_enabled")  # an instance of torch.autocast


def forward_ad_level() -> int:
    return _forward_ad._current_level


_forward_ad = pkgutil.resolve_name("torch.autograd.forward_ad")
