"""Draws a run's losses and stops as an SVG. The README's picture is of the run in docs/start/first-run.md.

Usage: python -m tools.run_picture RUN docs/first-run.svg
"""

import argparse
import math
import re
from dataclasses import dataclass
from pathlib import Path

from lmstream.base.run_directory import RunDirectory
from lmstream.run.records import Record, RecordFile

_WIDTH, _HEIGHT = 720, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 690, 40, 255
_TRAINING, _EVALUATION, _GREY = "#4878b0", "#c85f10", "#555"
_GRID_NATS = 0.5


@dataclass(frozen=True)
class _Axes:
    last_step: int
    lowest: float
    highest: float

    def x(self, step: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * step / self.last_step)

    def y(self, loss: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - self.lowest) / (self.highest - self.lowest))


def draw(run: RunDirectory) -> str:
    records = RecordFile(run.metrics)
    steps, evaluations = records.of_kind("train"), records.of_kind("eval")
    losses = [each["loss"] for each in steps + evaluations]
    levels = range(math.floor(min(losses) / _GRID_NATS), math.ceil(max(losses) / _GRID_NATS) + 1)
    axes = _Axes(steps[-1]["step"], levels[0] * _GRID_NATS, levels[-1] * _GRID_NATS)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for loss in (level * _GRID_NATS for level in levels):
        parts.append(f'<path d="M{_LEFT},{axes.y(loss)}H{_RIGHT}" stroke="#e5e5e5"/>')
        parts.append(_text(_LEFT - 8, axes.y(loss) + 4, f"{loss:.1f}", anchor="end"))
    for step in re.findall(r"stopped at step ([\d,]+)", run.log.read_text()):
        x = axes.x(int(step.replace(",", "")))
        parts.append(f'<path d="M{x},{_TOP}V{_BOTTOM}" stroke="{_GREY}" stroke-dasharray="4"/>')
        parts.append(_text(x + 6, _TOP + 16, "stopped and resumed"))
    parts.append(_curve(axes, steps, _TRAINING, width=1))
    parts.append(_curve(axes, evaluations, _EVALUATION, width=3))
    for each in evaluations:
        parts.append(_text(axes.x(each["step"]), _BOTTOM + 18, f"{each['step']:,}", anchor="middle"))
    parts.append(_text(axes.x(axes.last_step / 2), _BOTTOM + 36, "step", anchor="middle"))
    parts.append(_text(_LEFT, 22, "training loss", _TRAINING))
    first, last = evaluations[0]["loss"], evaluations[-1]["loss"]
    parts.append(_text(_LEFT + 110, 22, f"evaluation loss: {first:.2f} to {last:.2f}", _EVALUATION))

    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _curve(axes: _Axes, records: list[Record], colour: str, width: int) -> str:
    points = "L".join(f"{axes.x(each['step'])},{axes.y(each['loss'])}" for each in records)
    return f'<path d="M{points}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _text(x: int, y: int, words: str, colour: str = _GREY, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" text-anchor="{anchor}">{words}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run that has trained and evaluated")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    options.picture.write_text(draw(RunDirectory.find(options.run)))


if __name__ == "__main__":
    main()
