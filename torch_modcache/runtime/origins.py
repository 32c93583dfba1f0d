"""Works out from a plan where the inputs of one of its steps come from."""

from torch_modcache.checking.samples import Forward, Origins
from torch_modcache.plan.plan import Plan, Step
from torch_modcache.plan.retarget import retarget


def origins_of(plan: Plan, step: Step, device: str) -> Origins:
    backward_steps = plan.training.backward.items() if plan.training else ()
    forward = next((plan.steps[int(at)] for at, backward in backward_steps if plan.steps[backward.step] == step), None)
    if forward is None:
        return Origins(_weights(plan, step))
    names = {name: f"s{number}" for number, name in enumerate(step.symbols)}
    sizes: dict[str, str | int] = {
        f"s{number}": names.get(name, plan.examples[name]) for number, name in enumerate(forward.symbols)
    }
    positions = {value: position for position, value in enumerate([*forward.reads, *forward.writes])}
    graph = retarget(plan.graphs[forward.graph], forward.home, device)
    feeds = [positions.get(value) for value in step.reads]
    return Origins(_weights(plan, step), Forward(graph, sizes, _weights(plan, forward), feeds))


def _weights(plan: Plan, step: Step) -> list[int]:
    return [position for position, value in enumerate(step.reads) if len(plan.inputs) <= value < plan.source_count]
