"""A chart of points or lines, as SVG inside a report's page, whose style sheet gives it its colours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _HEIGHT = 640, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 620, 12, 256
_MAX_POINTS = 2000  # of one series. Beyond that, an even selection is drawn.


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    joined: bool = False
    is_bad: bool = False


def draw(title: str, x_title: str, series: Sequence[Series], limit: float | None) -> str:
    """Return a figure whose axes start at 0, with a dashed line at the height `limit`."""
    points = [point for each in series for point in each.points]
    xs = _ticks(max((x for x, _ in points), default=0))
    ys = _ticks(max([limit or 0, *(y for _, y in points)]))

    def across(x: float) -> str:
        return f"{_LEFT + x / xs[-1] * (_RIGHT - _LEFT):.1f}"

    def down(y: float) -> str:
        return f"{_BOTTOM - y / ys[-1] * (_BOTTOM - _TOP):.1f}"

    parts = [f'<path class="grid" d="M{_LEFT} {down(y)}H{_RIGHT}"/>' for y in ys]
    parts += [f'<text x="{_LEFT - 8}" y="{down(y)}" dy="4" text-anchor="end">{y:g}</text>' for y in ys]
    parts += [f'<text x="{across(x)}" y="{_BOTTOM + 18}">{x:g}</text>' for x in xs]
    parts.append(f'<text x="{across(xs[-1] / 2)}" y="{_HEIGHT - 6}">{escape(x_title)}</text>')
    legend = []
    for place, each in enumerate(series):
        tone = "bad" if each.is_bad else f"series-{place}"
        shown = [(across(x), down(y)) for x, y in each.points[:: 1 + len(each.points) // _MAX_POINTS]]
        line = f'<polyline points="{" ".join(map(",".join, shown))}"/>' if each.joined else ""
        dots = "".join(f'<circle cx="{x}" cy="{y}" r="{3.5 if each.joined else 2.2}"/>' for x, y in shown)
        parts.append(f'<g class="{tone}">{line}{dots}</g>')
        legend.append(f'<span class="{tone}">● {escape(each.name)}</span>')
    if limit:
        parts.append(f'<path class="limit" d="M{_LEFT} {down(limit)}H{_RIGHT}"/>')
        legend.append('<span class="dim">╌ Limit</span>')
    return (
        f"<figure><figcaption>{escape(title)}</figcaption><p>{' '.join(legend)}</p>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" text-anchor="middle" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>\n"
    )


def _ticks(highest: float) -> list[float]:
    """Return round numbers from 0 to `highest` or just past it, in at most six steps."""
    highest = highest or 1
    power = 10.0 ** math.floor(math.log10(highest / 6))
    step = next(power * each for each in (1, 2, 5, 10, 20) if 6 * power * each >= highest)
    return [step * place for place in range(math.ceil(highest / step) + 1)]
