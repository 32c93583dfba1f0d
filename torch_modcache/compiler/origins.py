"""Works out from a plan where the inputs of one of its subgraphs come from."""

from torch_modcache.checking.samples import Forward, Origins
from torch_modcache.passes.retarget import retarget
from torch_modcache.plan.plan import Plan, Subgraph


def origins_of(plan: Plan, subgraph: Subgraph, device: str) -> Origins:
    backward_subgraphs = plan.training.backward.items() if plan.training else ()
    forward = next(
        (
            plan.subgraphs[int(at)]
            for at, backward in backward_subgraphs
            if plan.subgraphs[backward.subgraph] == subgraph
        ),
        None,
    )
    if forward is None:
        return Origins(_weights(plan, subgraph))
    names = {name: f"s{number}" for number, name in enumerate(subgraph.symbols)}
    sizes: dict[str, str | int] = {
        f"s{number}": names.get(name, plan.examples[name]) for number, name in enumerate(forward.symbols)
    }
    positions = {value: position for position, value in enumerate([*forward.reads, *forward.writes])}
    graph = retarget(plan.graphs[forward.graph], forward.home, device)
    feeds = [positions.get(value) for value in subgraph.reads]
    return Origins(_weights(plan, subgraph), Forward(graph, sizes, _weights(plan, forward), feeds))


def _weights(plan: Plan, subgraph: Subgraph) -> list[int]:
    return [position for position, value in enumerate(subgraph.reads) if len(plan.inputs) <= value < plan.source_count]
