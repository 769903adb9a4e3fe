"""A run's ratios against their targets, as an SVG bar chart.

Latency ratios are turned over, so that every bar is a speed and longer is better.
"""

from html import escape

from cellq_ops.bench.plan import Figures

_WIDTH, _LEFT, _BARS = 720, 150, 500
_TOP, _ROW = 62, 30
_MET, _MISSED, _INK, _FAINT = "#2a7f62", "#c2571a", "#1f2328", "#6e7781"


def _text(x: float, y: float, words: str, anchor: str = "start", fill: str = _INK) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{fill}">{escape(words)}</text>'


def draw_chart(report: Figures) -> str:
    bars = []
    for name in report["ratios"]:
        verdict = report["targets"][name]
        power = -1 if verdict["at_most"] else 1
        label = name.removesuffix("_over_peer")
        bars.append((label, verdict["value"] ** power, verdict["bound"] ** power, verdict["met"]))
    scale = _BARS / max([1, *(max(speed, target) for _, speed, target, _ in bars)])
    bottom, parity = _TOP + _ROW * len(bars), _LEFT + scale
    title = "cellq's speed over PostgreSQL's"
    shapes = [
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<g font-weight="bold" font-size="15">{_text(12, 24, title)}</g>',
        _text(12, 44, "Longer is better. A black mark is the target; an orange bar misses it.", fill=_FAINT),
    ]
    for row, (label, speed, target, met) in enumerate(bars):
        y, colour = _TOP + _ROW * row, _MET if met else _MISSED
        shapes += [
            _text(_LEFT - 10, y + 15, label, "end"),
            f'<rect x="{_LEFT}" y="{y}" width="{speed * scale:.1f}" height="20" fill="{colour}"/>',
            f'<path d="M{_LEFT + target * scale:.1f} {y - 3}v26" stroke="{_INK}" stroke-width="3"/>',
            _text(_WIDTH - 12, y + 15, f"{speed:.2f}\N{MULTIPLICATION SIGN}", "end"),
        ]
    shapes += [
        f'<path d="M{parity:.1f} {_TOP - 6}V{bottom}" stroke="{_FAINT}" stroke-dasharray="4 3"/>',
        _text(parity, bottom + 16, "PostgreSQL", "middle", _FAINT),
    ]
    size = f'width="{_WIDTH}" height="{bottom + 28}" viewBox="0 0 {_WIDTH} {bottom + 28}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])
