"""Draws the README's chart from a run's figures: each workload beside its best peer."""

from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

PATH = Path(__file__).parent.parent / "docs" / "speed.svg"
AHEAD, BEHIND = "#2f6fc4", "#c4542f"


class Panel(NamedTuple):
    title: str
    tables: dict[str, str]  # each with what the names of its rows get in front
    ratio: str


COLUMNS = [
    [Panel("float32 vs the fastest runtime", {"Speed in float32": ""}, "vs the faster")],
    [
        Panel(
            "Lower precisions vs the same",
            {"Speed in bf16": "bf16: ", "Speed in int8": "int8: "},
            "vs the faster",
        )
    ],
    [
        Panel(
            "Decoding vs llama.cpp",
            {"Decoding, SmolLM2-135M, 1 x 256, tokens a second": ""},
            "vs llama.cpp",
        ),
        Panel("Training vs eager or compile", {"Training step": ""}, "vs the faster"),
    ],
]


def can_draw(figures):
    return all(table in figures for column in COLUMNS for panel in column for table in panel.tables)


def draw_panel(axes, panel, figures):
    ratios = {
        prefix + name.partition(",")[0]: row[panel.ratio]
        for table, prefix in panel.tables.items()
        for name, row in figures[table].items()
    }
    colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios.values()]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), 0.6, color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title(panel.title, size=10)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def draw(figures):
    figure = Figure((13, 3.8), layout="constrained")
    for column, part in zip(COLUMNS, figure.subfigures(1, len(COLUMNS)), strict=True):
        for panel, (axes,) in zip(column, part.subplots(len(column), squeeze=False), strict=True):
            draw_panel(axes, panel, figures)
    figure.supxlabel("Our speed as a multiple of the faster peer's", size=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(PATH, metadata={"Date": None})
