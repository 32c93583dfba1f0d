"""One row of a report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SubgraphReport:
    name: str
    device: str
    preferred_device: str
    backend: str
    key: str
    origin: str  # "compiled", "memory", "disk", "remote", "packed", "pending" or "eager"
    operators: int
    copies_weights: bool  # whether it runs on a copy of its weights
    seconds: float | None  # of its latest run; on an accelerator, of queueing it
    seconds_in_torch: float | None = None  # the part of that which a native program spent in torch's own kernels
    torch_operators: list[str] = field(default_factory=list)  # those that the program leaves to them
    program: str | None = field(default=None, repr=False)  # its text, unless it is from a packed model
    arithmetic: int = 0  # an estimate of its operations, at the sizes of the latest call
    is_emulated: bool = False  # whether the CPU stands in for its device
