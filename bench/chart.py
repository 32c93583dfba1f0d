"""Draws the README's chart from a run's figures."""

from pathlib import Path

import matplotlib
import numpy
from matplotlib.figure import Figure

PATH = Path(__file__).parent.parent / "docs" / "speed.svg"
COLOURS = {
    "eager": "#9aa3ad",
    "torch.compile": "#e0a030",
    "AOTInductor": "#b85c00",
    "ONNX Runtime": "#1f7f54",
    "modcache": "#2f6fc4",
}


def draw_decoding(axes, decoding):
    for number, (peer, colour) in enumerate({"llama.cpp": "#8a4fb0", "modcache": COLOURS["modcache"]}.items()):
        places = numpy.arange(len(decoding)) + (number - 0.5) * 0.35
        label = None if peer in COLOURS else peer
        axes.bar(places, [row[peer] for row in decoding.values()], 0.33, color=colour, label=label)
    axes.set(title="SmolLM2: tokens a second")


def draw(starts, steady, decoding):
    figure = Figure((13, 3.4), layout="constrained")
    left, right, last = figure.subplots(1, 3, width_ratios=(2, 2, 1))
    models = list(steady)
    for number, (peer, colour) in enumerate(COLOURS.items()):
        places = numpy.arange(len(models)) + (number - 2) * 0.17
        start = "modcache, frozen" if peer == "modcache" else peer
        left.bar(places, [starts[name][f"{start} (ms)"] / 1e3 for name in models], 0.16, color=colour, label=peer)
        right.bar(
            places, [steady[name]["eager (ms)"] / steady[name][f"{peer} (ms)"] for name in models], 0.16, color=colour
        )
    left.set(title="Warm start: seconds to the first result (lower is better)", yscale="log", ylim=(0.01, None))
    left.yaxis.set_major_formatter("{x:g}")
    right.set(title="Steady speed, frozen: times eager's (higher is better)")
    draw_decoding(last, decoding)
    for axes, labels in ((left, models), (right, models), (last, list(decoding))):
        axes.set_xticks(range(len(labels)), labels)
        axes.spines[["top", "right"]].set_visible(False)
        axes.title.set_size(11)
    figure.legend(loc="outside lower center", ncols=len(COLOURS) + 1, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(PATH, metadata={"Date": None})
