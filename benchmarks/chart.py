"""Draws the headline rows as an SVG: one panel of bars for each store, each on a scale of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape

from benchmarks.harness import Summary, figure

#: For each panel, the label of each bar and the name of its row. Those with a peer are Backline's.
Panels = Mapping[str, Mapping[str, str]]

WIDTH, LABELS, BARS, LINE = 760, 205, 400, 24
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #24292f } .title { font-weight: 600 }
.page { fill: #fff } .peer { fill: #afb8c1 } .ours { fill: #0969da } line { stroke: #24292f }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .peer { fill: #484f58 } .ours { fill: #4493f8 }
  line { stroke: #e6edf3 }
}
"""


def bar(label: str, row: Summary, y: int, scale: float) -> Iterator[str]:
    low, middle, high = (round(LABELS + value * scale, 1) for value in (row.min, row.median, row.max))
    kind, ratio = ("peer", "") if row.ratio is None else ("ours", f" ({row.ratio:.1f}x)")
    yield f'<text x="{LABELS - 10}" y="{y}" text-anchor="end">{escape(label)}</text>'
    yield f'<rect class="{kind}" x="{LABELS}" y="{y - 13}" width="{middle - LABELS:.1f}" height="17" rx="2"/>'
    yield f'<line x1="{low}" x2="{high}" y1="{y - 4}" y2="{y - 4}"/>'
    yield f'<text x="{high + 8}" y="{y}">{figure(row.median)}{ratio}</text>'


def draw(panels: Panels, summaries: Sequence[Summary]) -> str:
    by_name, parts, y = {row.name: row for row in summaries}, [], 0
    for title, labels in panels.items():
        if not (rows := {label: by_name[name] for label, name in labels.items() if name in by_name}):
            continue
        y += LINE + 10
        parts.append(f'<text class="title" x="16" y="{y}">{escape(title)}, jobs a second</text>')
        scale = BARS / max(row.max for row in rows.values())
        for label, row in rows.items():
            y += LINE
            parts += bar(label, row, y, scale)
    size = f'width="{WIDTH}" height="{y + LINE}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{STYLE}</style><rect class="page" {size}/>'
    return "\n".join([head, *parts, "</svg>\n"])
