"""The report as HTML: a strip of subgraphs coloured by device, and a timeline of moves. It has no script."""

import time
from collections.abc import Sequence
from html import escape

from torch_modcache.reporting.journal import Move
from torch_modcache.reporting.subgraph import SubgraphReport

# White text is legible on each, and each stands out from a light and a dark page.
_COLOURS = ("#2f6fc4", "#b85c00", "#1f7f54", "#9149b8", "#c23b52", "#66707a")
_MOST_MOVES_SHOWN = 20
_STYLE = """<style>
.modcache { font: 14px/1.4 system-ui, sans-serif; }
.modcache h4 { margin: 1.2em 0 .4em; }
.modcache .strip { display: flex; gap: 2px; overflow-x: auto; }
.modcache .strip div { min-width: 4px; flex-basis: 0; border-radius: 3px; color: #fff; font-size: 12px;
  height: 3.4em; overflow: hidden; container-type: inline-size; }
.modcache .strip p { margin: .3em; white-space: nowrap; overflow: hidden; text-overflow: ellipsis; line-height: 1.1; }
@container (max-width: 44px) { .modcache .strip p { display: none; } }
.modcache .eager { opacity: .65; }
.modcache .chip { color: #fff; border-radius: 3px; padding: 1px 6px; }
.modcache .lane { position: relative; width: 14em; height: 1em; border-bottom: 1px solid #8886; }
.modcache .lane i { position: absolute; bottom: -.4em; width: .8em; height: .8em; border-radius: 50%; }
.modcache table { border-collapse: collapse; margin-top: 1em; color: inherit; font-size: 13px; }
.modcache td, .modcache th { padding: 3px 10px; text-align: left; border-bottom: 1px solid #8883; }
</style>"""


def fragment(summary: str, subgraphs: Sequence[SubgraphReport], moves: Sequence[Move], tables: list[str]) -> str:
    names = [name for move in moves for name in (move.source, move.destination)]
    names += [name for part in subgraphs for name in (part.preferred_device, part.device)]
    colours = {
        name: _COLOURS[n % len(_COLOURS)]
        for n, name in enumerate(sorted(set(names), key=lambda name: (name != "cpu", name)))
    }
    parts = [f"<p>{summary}</p>", _strip(subgraphs, colours), _timeline(moves, colours)]
    return "\n".join(
        [_STYLE, '<div class="modcache">', *parts, *tables, _programs(subgraphs), "</div>"]
    )  # tabulate escapes


def document(body: str) -> str:
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>torch-modcache report</title>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def _chip(device: str, colours: dict[str, str]) -> str:
    return f'<span class="chip" style="background: {colours[device]}">{escape(device)}</span>'


def _strip(subgraphs: Sequence[SubgraphReport], colours: dict[str, str]) -> str:
    if not subgraphs:
        return ""
    is_timed = any(part.seconds for part in subgraphs)
    sizes = [(part.seconds or 0) if is_timed else max(part.operators, 1) for part in subgraphs]
    boxes = []
    for part, size in zip(subgraphs, sizes, strict=True):
        cost = f"{size * 1e3:.2f} ms" if is_timed else f"{part.operators} operators"
        style = f"flex-grow: {100 * size / sum(sizes):.2f}; background: {colours[part.device]}"
        in_torch = f", {part.seconds_in_torch * 1e3:.2f} ms in torch's kernels" if part.seconds_in_torch else ""
        title = escape(f"{part.name}: {cost}, {part.backend} on {part.device}{in_torch}")
        kind = ' class="eager"' if part.origin in ("eager", "pending") else ""
        boxes.append(f'<div{kind} style="{style}" title="{title}"><p>{escape(part.name)}</p><p>{cost}</p></div>')
    legend = " ".join(_chip(device, colours) for device in dict.fromkeys(part.device for part in subgraphs))
    heading = f"Subgraphs, by {'time in the latest call' if is_timed else 'size'}"
    return f'<h4>{heading}</h4><div class="strip">{"".join(boxes)}</div><p>{legend} Pale: on eager kernels.</p>'


def _programs(subgraphs: Sequence[SubgraphReport]) -> str:
    """Equal subgraphs share one, which is shown under the name of the first."""
    names: dict[str, str] = {}
    for part in subgraphs:
        if part.program:
            names.setdefault(part.program, part.name)
    folded = (
        f"<details><summary>{escape(name)}</summary><pre>{escape(text)}</pre></details>" for text, name in names.items()
    )
    return f"<h4>Programs</h4>{''.join(folded)}" if names else ""


def _timeline(moves: Sequence[Move], colours: dict[str, str]) -> str:
    moves, rows = moves[-_MOST_MOVES_SHOWN:], []
    for move in moves:
        share = (move.time - moves[0].time) / (moves[-1].time - moves[0].time or 1)
        dot = (
            f'<div class="lane"><i style="left: {95 * share:.0f}%; background: {colours[move.destination]}"></i></div>'
        )
        way = f"{_chip(move.source, colours)} → {_chip(move.destination, colours)}"
        who = move.subgraphs[0] if len(move.subgraphs) == 1 else f"{len(move.subgraphs)} subgraphs"
        cells = (time.strftime("%H:%M:%S", time.localtime(move.time)), dot, way, escape(who), escape(move.cause))
        rows.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
    return f"<h4>Moves</h4><table>{''.join(rows)}</table>" if rows else ""
