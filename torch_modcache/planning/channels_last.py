"""Makes the plain model round as a plan with gradients does, whose convolutions take their images channels-last.

Kernels add up in another order for that layout. In a deep network the last digit then flips some ReLU, which changes
every gradient before it, and noise needs many runs to account for that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_modcache.passes.channels import prefers_channels_last
from torch_modcache.plan.plan import Plan


def trains_channels_last(plan: Plan) -> bool:
    derived = plan.training.backward.values() if plan.training else ()
    return any(
        prefers_channels_last(plan.graphs[one.graph]) for one in derived if plan.subgraphs[one.subgraph].home == "cpu"
    )


class ChannelsLastConvolutions(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv2d, torch.conv_transpose2d) and args and args[0].ndim == 4 and args[0].is_cpu:
            args = (args[0].contiguous(memory_format=torch.channels_last), *args[1:])
        return func(*args, **(kwargs or {}))
