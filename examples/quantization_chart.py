#!/usr/bin/env python3
"""Draws docs/quantization.svg from the table of sizes in docs/quantization.md."""

import math
from dataclasses import dataclass

from speed_chart import DOCS, text

TABLE_HEADING = "| File | MB"
SERIES = (
    ("llama-quantize with an imatrix", "#6e7781"),
    ("quantize --calib", "#1f6feb"),
    ("quantize auto --calib", "#e8850c"),
)
LEFT, TOP, PLOT_WIDTH, PLOT_HEIGHT = 70, 60, 600, 320


@dataclass(order=True)
class Point:
    megabytes: float
    divergence: float
    label: str


def read_series(page: str) -> list[list[Point]]:
    _, _, *rows = page[page.index(TABLE_HEADING) :].split("\n\n")[0].splitlines()
    theirs: list[Point] = []
    presets: list[Point] = []
    automatic: list[Point] = []
    for row in rows:
        name, size, divergence, their_size, their_divergence = (c.strip(" `") for c in row.split("|")[1:6])
        if name.startswith("auto"):
            automatic.append(Point(float(size), float(divergence), ""))
        else:
            presets.append(Point(float(size), float(divergence), name))
            theirs.append(Point(float(their_size), float(their_divergence), name))
    return [sorted(theirs), sorted(presets), sorted(automatic)]


class Axes:
    """Sizes in tens of MB, and divergences on a log scale in powers of ten."""

    def __init__(self, points: list[Point]) -> None:
        sizes, powers = [p.megabytes / 10 for p in points], [math.log10(p.divergence) for p in points]
        self.tens = range(math.floor(min(sizes)), math.ceil(max(sizes)) + 1)
        self.powers = range(math.floor(min(powers)), math.ceil(max(powers)) + 1)

    def x(self, megabytes: float) -> float:
        return LEFT + PLOT_WIDTH * (megabytes / 10 - self.tens[0]) / (len(self.tens) - 1)

    def y(self, divergence: float) -> float:
        return TOP + PLOT_HEIGHT * (self.powers[-1] - math.log10(divergence)) / (len(self.powers) - 1)

    def draw(self) -> list[str]:
        parts = [text(LEFT + PLOT_WIDTH / 2, TOP + PLOT_HEIGHT + 38, "File size in MB", "middle")]
        for size in (10 * ten for ten in self.tens):
            parts.append(grid_line(f"M{self.x(size):.0f} {TOP}v{PLOT_HEIGHT}"))
            parts.append(text(self.x(size), TOP + PLOT_HEIGHT + 17, str(size), "middle"))
        for divergence in (10.0**power for power in self.powers):
            parts.append(grid_line(f"M{LEFT} {self.y(divergence):.0f}h{PLOT_WIDTH}"))
            parts.append(text(LEFT - 8, self.y(divergence) + 4, f"{divergence:g}", "end"))
        return parts


def grid_line(path: str) -> str:
    return f'<path d="{path}" stroke="black" opacity="0.15"/>'


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>'


def draw(series: list[list[Point]]) -> str:
    axes = Axes([point for points in series for point in points])
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + PLOT_WIDTH + 50}"'
        f' height="{TOP + PLOT_HEIGHT + 50}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 20, "GPT-2: KL divergence from the F16 model (lower is better)"),
        *axes.draw(),
    ]
    for i, (points, (name, colour)) in enumerate(zip(series, SERIES, strict=True)):
        legend_x = LEFT + (0, 235, 380)[i]
        parts += [dot(legend_x + 4, 37, colour), text(legend_x + 14, 41, name)]
        places = [(axes.x(point.megabytes), axes.y(point.divergence)) for point in points]
        corners = " ".join(f"{x:.0f},{y:.0f}" for x, y in places)
        parts.append(f'<polyline points="{corners}" fill="none" stroke="{colour}"/>')
        parts += [dot(x, y, colour) for x, y in places]
        parts += [text(x + 5, y - 7, point.label) for (x, y), point in zip(places, points) if point.label]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    series = read_series((DOCS / "quantization.md").read_text(encoding="utf-8"))
    (DOCS / "quantization.svg").write_text(draw(series), encoding="utf-8")
