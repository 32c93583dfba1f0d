"""One rank of a distributed job, which trains a wrapped and a plain model alike. Started by torchrun."""

import json
import os
import sys
from pathlib import Path

import torch
from helpers import forget_process_state, stack, wrap
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_modcache as modcache


def sharded(model):
    for module in (*list(model.children())[1:-1], model):
        fully_shard(module, mesh=mesh)
    return model


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(3, 8)).square().mean().backward()
        optimizer.step()
    whole = [getattr(one, "full_tensor", one.clone)() for weight in model.parameters() for one in (weight, weight.grad)]
    return [tensor.detach() for tensor in whole]


def compare(spread, outside=False, **options):
    torch.manual_seed(0)
    expected = train(spread(stack(3).train()))
    torch.manual_seed(0)
    fast = wrap(spread(stack(3).train()) if outside else stack(3).train(), strict=True, **options)
    torch.testing.assert_close(train(fast if outside else spread(fast)), expected)
    return modcache.report(fast).to_dict()


distributed.init_process_group("gloo")
rank, folder, mesh = int(os.environ["RANK"]), Path(sys.argv[1]), init_device_mesh("cpu", (2,))
reports = {"one cache": compare(DistributedDataParallel, cache=folder / "cache 0")}
forget_process_state()
reports["warm and cold"] = compare(DistributedDataParallel, cache=folder / f"cache {rank}")
reports["around DDP"] = compare(DistributedDataParallel, outside=True)
reports["FSDP2"] = compare(sharded)
reports["around FSDP2"] = compare(sharded, outside=True)
(folder / f"{rank}.json").write_text(json.dumps(reports))
distributed.destroy_process_group()
