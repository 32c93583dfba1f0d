"""What the user is told about a lowered precision. A model that is not one graph has a choice for each part."""

from torch_modcache.checking.choice import Choice, Shares
from torch_modcache.precision.monitor import PrecisionMonitor
from torch_modcache.reporting.report import PrecisionReport


def report_on(monitors: list[PrecisionMonitor]) -> PrecisionReport | None:
    parts = [PrecisionReport(one.distance.error, one.distance.cosine, one.choice.layers()) for one in monitors]
    return PrecisionReport.of_all(parts)


def warning_about(choices: list[Choice]) -> str | None:
    wanted, widened, unfit = Shares(*map(sum, zip(*(choice.shares() for choice in choices), strict=True)))
    if 2 * (widened + unfit) <= wanted:
        return None
    limit = max((choice.allowed_error for choice in choices if any(choice.asked.values())), default=0.0)
    cause = f"its error would be over {limit:.0%}" if widened >= unfit else "that precision does not fit those layers"
    return (
        f"{(widened + unfit) / wanted:.0%} of the layers' arithmetic is not at the precision that was asked for, "
        f"because {cause}. report(fast).precision.layers has the precision of each layer."
    )
