"""Fits a packed plan to the devices of the machine that loads it. Its cuts are fixed, so whole subgraphs are placed."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import cache

import torch

from torch_modcache.backends.fx_module import traced_module
from torch_modcache.compiler.targets import backends_for, device_order, memory_budgets
from torch_modcache.devices import Device, find_device
from torch_modcache.options import Options
from torch_modcache.passes.operators import is_view
from torch_modcache.passes.retarget import portable
from torch_modcache.plan.plan import Plan, Subgraph
from torch_modcache.planning.placement import supports
from torch_modcache.symbolic.symbols import SymbolicWorld


def usable_home(name: str) -> str:
    """The device itself, or the CPU on a machine that lacks it."""
    with contextlib.suppress(ValueError):
        if not find_device(name).health.absence:
            return name
    return "cpu"


def fit_to_host(plan: Plan, state: Sequence[torch.Tensor], options: Options) -> Plan:
    graphs, subgraphs = dict(plan.graphs), []
    held: Counter[str] = Counter()

    @cache
    def can_run(digest: str, device: Device, examples: tuple[tuple[str, int], ...]) -> bool:
        module, _ = traced_module(graphs[digest], SymbolicWorld(dict(examples)))
        module.graph.eliminate_dead_code()
        nodes = [node for node in module.graph.nodes if hasattr(node.target, "overloadpacket") and not _is_size(node)]
        return all(supports(device, backends_for(options, device)[0], node) for node in nodes if not is_view(node))

    def choices(subgraph: Subgraph, home: str) -> list[str]:
        if options.devices is None or subgraph.eager_reason:
            return [name for name in subgraph.devices if _is_known(name)]
        first = len(plan.inputs)
        size = sum(state[value - first].nbytes for value in subgraph.reads if first <= value < plan.source_count)
        examples = tuple(subgraph.own_sizes(plan.examples).items())
        able = [
            device.name
            for device in device_order(options)
            if held[device.name] + size <= (memory_budgets(options).get(device.name, device.budget()) or float("inf"))
            and (device.name == home or device.health.absence or can_run(subgraph.graph, device, examples))
        ]
        held.update(dict.fromkeys(able[:1], size))
        return able

    for subgraph in plan.subgraphs:
        home = usable_home(subgraph.home)
        # Under its old digest, by which the code for each device is found.
        if subgraph.home != "cpu":
            graphs[subgraph.graph] = portable(plan.graphs[subgraph.graph], subgraph.home, home)
        devices = choices(subgraph, home)
        if options.devices is None and all(find_device(name).health.absence for name in devices):
            devices.append(home)
        subgraphs.append(subgraph._replace(home=home, devices=devices or [home]))
    inputs = [spec._replace(device=usable_home(spec.device)) for spec in plan.inputs]
    return dataclasses.replace(plan, inputs=inputs, graphs=graphs, subgraphs=subgraphs)


def _is_known(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(find_device(name))
    return False


def _is_size(node: torch.fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
