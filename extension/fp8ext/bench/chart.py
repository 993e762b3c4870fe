"""The ratios as one SVG picture, which needs no plotting library on a compute node."""

from __future__ import annotations

import math
from collections.abc import Mapping
from xml.etree import ElementTree

_LABELS, _PLOT, _MARGIN, _TOP, _ROW = 380, 420, 50, 66, 18
_FASTER, _SLOWER = "#0072b2", "#d55e00"


def chart(title: str, ratios: Mapping[str, float]) -> str:
    """Return an SVG with a bar for each ratio, from 1 on a logarithmic axis."""
    powers = [math.log2(max(ratio, 1e-3)) for ratio in ratios.values()]
    first, last = math.floor(min([-1.0, *powers])), math.ceil(max([1.0, *powers]))
    width, height = _LABELS + _PLOT + _MARGIN, _TOP + _ROW * len(ratios) + 10
    svg = ElementTree.Element(
        "svg",
        {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "12"},
        width=str(width),
        height=str(height),
    )

    def add(tag: str, text: str | None = None, **attributes: float | str) -> None:
        given = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}"
            for name, value in attributes.items()
        }
        ElementTree.SubElement(svg, tag, given).text = text

    def x_of(power: float) -> float:
        return _LABELS + _PLOT * (power - first) / (last - first)

    add("rect", width=width, height=height, fill="white")
    add("text", "How many times as fast fp8ext is", x=10, y=18, font_weight="bold")
    add("text", title, x=10, y=35)
    for tick in range(first, last + 1):
        x, stroke = x_of(tick), "#ddd" if tick else "black"
        add("line", x1=x, x2=x, y1=_TOP - 4, y2=height - 8, stroke=stroke)
        add("text", f"{2.0**tick:g}", x=x, y=_TOP - 9, text_anchor="middle")
    for row, ((name, ratio), power) in enumerate(zip(ratios.items(), powers)):
        y, (left, right) = _TOP + row * _ROW, sorted([x_of(0), x_of(power)])
        add("text", name, x=_LABELS - 10, y=y + 11, text_anchor="end")
        fill = _SLOWER if power < 0 else _FASTER
        add("rect", x=left, y=y, width=right - left, height=13, fill=fill)
        add("text", f"{ratio:.2f}", x=right + 4, y=y + 11)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"
