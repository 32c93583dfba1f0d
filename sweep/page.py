"""The totals of a sweep, and the page of supported models."""

import textwrap
from collections import Counter
from importlib.metadata import version

from calls import GREEDY, TOLERANCE, Mode
from catalogue import FAMILY_OF
from tabulate import tabulate
from trial import GOOD_SHARE, MOST_CALLS, Outcome

LIBRARIES = ("torch", "transformers", "diffusers")
MARK = "†"
WITHOUT_NATIVE_CODE = """, so **no native code was made**. *Captured* arithmetic ran in subgraphs that a compiler would
    be given, which tests capture and the executor but not that compiler"""


def word_for_success(backend):
    """The report counts the `eager` back end's subgraphs as compiled, though it generates no code."""
    return "captured" if backend == "eager" else "compiled"


def totals(results, backend):
    groups = {mode: [result for run, result in results.items() if run.mode is mode] for mode in Mode}
    rows = []
    for name, group in {**groups, "all": list(results.values())}.items():
        counts = Counter(result.outcome for result in group)
        rows.append([name, len(group), *map(counts.__getitem__, Outcome), sum(one.traces_last_size for one in group)])
    outcomes = [word_for_success(backend) if outcome is Outcome.COMPILED else outcome.value for outcome in Outcome]
    headers = ["mode", "runs", *outcomes, "traced at the third size"]
    return tabulate([row for row in rows if row[1]], headers, "github")


def compiled_fraction(results):
    return sum(result.outcome is Outcome.COMPILED for result in results.values()) / len(results)


def headline(results, backend):
    architectures = len({run.name for run in results})
    return (
        f"Of {len(results)} runs over {architectures} architectures, {compiled_fraction(results):.1%} "
        f"had at least {GOOD_SHARE:.0%} of their arithmetic {word_for_success(backend)}."
    )


def cell(result):
    if result.share is None:
        return result.outcome.value
    return f"{int(100 * result.share + 1e-6)}%{MARK * result.traces_last_size}"  # rounded down, so 90% has passed


def page(results, backend):
    versions = ", ".join(f"{library} {version(library)}" for library in LIBRARIES)
    meaning = WITHOUT_NATIVE_CODE if backend == "eager" else ""
    introduction = [
        f"""`make models MODELS="--backend {backend} --page docs/models.md"` wrote this page, with {versions}. It used
        the `{backend}` back end{meaning}. The package has no list of models, so one that is missing here may work
        just as well.""",
        f"""Each architecture is built from a tiny config with random weights. A *run* is one architecture in one mode:
        `forward` in eval mode without gradients, `gradients` in train mode, or `generation` of
        {GREEDY["max_new_tokens"]} greedy tokens. A run calls the wrapper at three sizes, with new values each time,
        and repeats each size until tracing has stopped, at most {MOST_CALLS} times. Every call's results, gradients
        and buffers must match the plain model's to within {TOLERANCE:.1%} of each tensor's largest value.""",
    ]
    legend = f"""A figure is the share of a call's arithmetic that was {word_for_success(backend)}, at the worst of the
        three sizes. {MARK} means that the third size needed a new trace, so further sizes may too. The reasons are the
        report's own."""
    headers = ["architecture", "family", *Mode, "reason"]
    names = [name for name in FAMILY_OF if any(run.name == name for run in results)]
    table = [headers, ["---"] * len(headers), *(_row(name, results) for name in names)]
    parts = [
        *("# Supported models", *map(_paragraph, introduction)),
        *("## Totals", headline(results, backend), totals(results, backend)),
        *("## Architectures", _paragraph(legend), "\n".join(f"| {' | '.join(row)} |" for row in table)),
    ]
    return "\n\n".join(parts) + "\n"


def _row(name, results):
    own = {run.mode: result for run, result in results.items() if run.name == name}
    by_mode = list(map(own.get, Mode))
    reason = next((result.reason for result in by_mode if result and result.reason), "")
    escaped = reason.replace("|", r"\|").replace("<", "&lt;")
    return [name, FAMILY_OF[name], *(cell(result) if result else "" for result in by_mode), escaped]


def _paragraph(text):
    return textwrap.fill(" ".join(text.split()), 120, break_on_hyphens=False)
