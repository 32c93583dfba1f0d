"""The way from a graph to a program."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from torch_modcache.native.lowering.attention import lower_attention_gradients
from torch_modcache.native.lowering.byte_images import pass_bytes
from torch_modcache.native.lowering.chains import join_chains
from torch_modcache.native.lowering.columns import lower_columns
from torch_modcache.native.lowering.convolutions import rewrite_convolutions
from torch_modcache.native.lowering.decompositions import decompose
from torch_modcache.native.lowering.layers import lower_layers
from torch_modcache.native.lowering.layouts import depends_on_layouts
from torch_modcache.native.lowering.recurrence import lower_recurrences
from torch_modcache.native.lowering.steps import write_program
from torch_modcache.native.lowering.typed_graph import typed_graph
from torch_modcache.native.program import Program
from torch_modcache.passes.freezing import patterns
from torch_modcache.passes.freezing.constants import constants_first, separated
from torch_modcache.passes.freezing.frozen_layers import with_widening_marked
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.preparation import Preparation
from torch_modcache.symbolic.shapes import shapes_as_in_eager
from torch_modcache.symbolic.symbols import SymbolicWorld, tracing_lock


class Lowering(NamedTuple):
    program: Program
    preparation: Preparation | None


def lower(graph: Graph, examples: Mapping[str, int], frozen: Collection[int] = (), plainly: bool = False) -> Lowering:
    """`frozen` has positions among the graph's arguments. `plainly`: every operator is left to torch, as it stands.

    The program serves any sizes. The examples only show each value's dtype and rank, and which kernel suits it.
    """
    with tracing_lock, torch.inference_mode(False), torch.no_grad(), shapes_as_in_eager():
        world = SymbolicWorld({})
        with world.mode:
            typed = typed_graph(with_widening_marked(graph) if frozen and not plainly else graph, examples, world)
            if not plainly and depends_on_layouts(typed):
                return lower(graph, examples, plainly=True)
            preparation, inputs = None, typed.find_nodes(op="placeholder")
            if not plainly:
                lower_recurrences(typed)
                rewrite_convolutions(typed)
                constant = constants_first(typed, frozen)
                patterns.rewrite(typed, patterns.Freezing(constant, has_own_kernels=True))
                lower_layers(typed)
                join_chains(typed)
                pass_bytes(typed)
                lower_attention_gradients(typed)
                lower_columns(typed, constant)
                decompose(typed)
            if frozen and not plainly:
                preparation, inputs = separated(typed, frozen)
            return Lowering(write_program(typed, inputs[bool(graph.symbols) :], graph, plainly), preparation)
