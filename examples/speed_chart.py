#!/usr/bin/env python3
"""Draws docs/speed.svg from the table of ratios in docs/performance.md."""

import math
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parent.parent / "docs"
TABLE_HEADING = "| Case | Prefill"
PHASES = (("Prefill", "#1f6feb"), ("Decode", "#e8850c"))
LEFT, TOP, PLOT_WIDTH, ROW_HEIGHT, BAR_HEIGHT = 210, 56, 470, 30, 11


@dataclass
class Case:
    name: str
    ratios: list[float]  # by phase


def read_cases(page: str) -> list[Case]:
    heading, _, *rows = page[page.index(TABLE_HEADING) :].split("\n\n")[0].splitlines()
    columns = [i for i, title in enumerate(heading.split("|")) if title.strip() == "Ratio"]
    cells = [row.split("|") for row in rows]
    return [Case(row[1].strip(), [float(row[i]) for i in columns]) for row in cells]


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR_HEIGHT}" fill="{colour}"/>'


def draw(cases: list[Case]) -> str:
    n_halves = math.ceil(2 * max(max(case.ratios) for case in cases))
    unit = 2 * PLOT_WIDTH / n_halves
    bottom = TOP + ROW_HEIGHT * len(cases)
    width, height = LEFT + PLOT_WIDTH + 30, bottom + 30
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 20, "Speed relative to ik_llama.cpp's faster mode"),
    ]
    for i, (phase, colour) in enumerate(PHASES):
        parts += [bar(LEFT + 90 * i, 31, BAR_HEIGHT, colour), text(LEFT + 90 * i + 16, 41, phase)]
    for row, case in enumerate(cases):
        y = TOP + ROW_HEIGHT * row
        parts.append(text(LEFT - 8, y + BAR_HEIGHT + 5, case.name, "end"))
        for i, (ratio, (_, colour)) in enumerate(zip(case.ratios, PHASES, strict=True)):
            parts.append(bar(LEFT, y + i * (BAR_HEIGHT + 1), ratio * unit, colour))
    for half in range(n_halves + 1):
        x = LEFT + half * unit / 2
        opacity = 1 if half == 2 else 0.15
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{bottom}" stroke="black" opacity="{opacity}"/>')
        parts.append(text(x, bottom + 17, f"{half / 2:g}", "middle"))
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    cases = read_cases((DOCS / "performance.md").read_text(encoding="utf-8"))
    (DOCS / "speed.svg").write_text(draw(cases), encoding="utf-8")
