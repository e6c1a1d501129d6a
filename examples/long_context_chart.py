#!/usr/bin/env python3
"""Draws docs/long-context.svg from the table of policies in docs/long-context.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from quantization_chart import dot, grid_line
from speed_chart import DOCS, text

TABLE_HEADING = "| Policy | KL at"
COLOURS = ("#e8850c", "#8250df", "#1f6feb", "#1a7f37", "#bf3989", "#24292f", "#8c959f")
TOP, PLOT_WIDTH, PLOT_HEIGHT, MAX_PERCENT = 80, 330, 280, 50


@dataclass
class Panel:
    title: str
    left: int
    columns: slice  # of a row's figures
    ticks: tuple[float, ...]
    scale: Callable[[float], float]

    def x(self, percent: float) -> float:
        return self.left + PLOT_WIDTH * percent / MAX_PERCENT

    def y(self, value: float) -> float:
        low, high = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        return TOP + PLOT_HEIGHT * (high - self.scale(value)) / (high - low)

    def draw_axes(self) -> list[str]:
        parts = [
            text(self.left, TOP - 12, self.title),
            text(self.left + PLOT_WIDTH / 2, TOP + PLOT_HEIGHT + 38, "Share of the cache kept", "middle"),
        ]
        for percent in range(0, MAX_PERCENT + 1, 10):
            parts.append(grid_line(f"M{self.x(percent):.0f} {TOP}v{PLOT_HEIGHT}"))
            parts.append(text(self.x(percent), TOP + PLOT_HEIGHT + 17, f"{percent}%", "middle"))
        for tick in self.ticks:
            parts.append(grid_line(f"M{self.left} {self.y(tick):.0f}h{PLOT_WIDTH}"))
            parts.append(text(self.left - 8, self.y(tick) + 4, f"{tick:g}", "end"))
        return parts

    def draw_line(self, percents: list[float], values: list[float], colour: str) -> list[str]:
        places = [(self.x(percent), self.y(value)) for percent, value in zip(percents, values, strict=True)]
        corners = " ".join(f"{x:.0f},{y:.0f}" for x, y in places)
        line = f'<polyline points="{corners}" fill="none" stroke="{colour}"/>'
        return [line, *(dot(x, y, colour) for x, y in places)]


PANELS = (
    Panel("KL divergence (lower is better)", 60, slice(0, 3), (0.001, 0.01, 0.1, 1), math.log10),
    Panel("Needle recall (higher is better)", 460, slice(3, 6), (0, 0.25, 0.5, 0.75, 1), float),
)


def draw(page: str) -> str:
    heading, _, *rows = page[page.index(TABLE_HEADING) :].split("\n\n")[0].splitlines()
    percents = [float(title.split()[-1].rstrip("%")) for title in heading.split("|")[2:8]]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{PANELS[-1].left + PLOT_WIDTH + 30}"'
        f' height="{TOP + PLOT_HEIGHT + 50}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        *(part for panel in PANELS for part in panel.draw_axes()),
    ]
    for i, (row, colour) in enumerate(zip(rows, COLOURS, strict=True)):
        name, *figures = (cell.strip(" `") for cell in row.split("|")[1:8])
        parts += [dot(64 + 105 * i, 26, colour), text(74 + 105 * i, 30, name)]
        for panel in PANELS:
            parts += panel.draw_line(percents[panel.columns], [*map(float, figures[panel.columns])], colour)
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    page = (DOCS / "long-context.md").read_text(encoding="utf-8")
    (DOCS / "long-context.svg").write_text(draw(page), encoding="utf-8")
