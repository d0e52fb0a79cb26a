"""Draws a run on one picture: both losses, the interventions, progress, speed and memory.

TensorBoard's first screen has room for a few charts only, and they can show no interval and no mark.
"""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from lmstream.base import phrases
from lmstream.run.interventions import Series
from lmstream.run.records import Record

# TensorBoard scales a picture without smoothing it, so the picture has just the height that a card gives it.
# It is drawn at twice that size, which smooths its lines.
_WIDTH, _HEIGHT = 732, 430
_LEFT, _TOP, _RIGHT, _BOTTOM = 62, 116, 724, 318  # of the chart
_SMALL, _LARGE, _LINE = 22, 32, 26
_INK, _FAINT, _GRID = "#202124", "#5f6368", "#e4e6e9"
_TRAINING, _EVALUATION, _INTERVAL, _MARK = "#e8710a", "#1557b0", "#c2d8f7", "#9334e6"
_MOST_POINTS = 256
_EARLY_SHARE, _FEW_POINTS = 0.03, 20
_LISTED = 3
_COLOURS = 64  # a palette makes the file a third of the size

Point = tuple[float, float]


class _Evaluation(NamedTuple):
    step: int
    loss: float
    low: float
    high: float


@dataclass
class _Curve:
    """The mean loss in equal stretches of steps, which double in length so that there are never many."""

    stretch: int = 1
    sums: dict[int, tuple[int, float, int]] = field(default_factory=dict)  # of steps, losses and ones

    def add(self, step: int, loss: float) -> None:
        self._add(step // self.stretch, (step, loss, 1))
        while len(self.sums) > _MOST_POINTS:
            shorter = self.sums
            self.sums = {}
            self.stretch *= 2
            for index, sums in shorter.items():
                self._add(index // 2, sums)

    def points(self) -> list[Point]:
        return sorted((steps / number, losses / number) for steps, losses, number in self.sums.values())

    def _add(self, index: int, sums: tuple[int, float, int]) -> None:
        steps, losses, number = self.sums.get(index, (0, 0.0, 0))
        self.sums[index] = (steps + sums[0], losses + sums[1], number + sums[2])


class Overview:
    """Takes in a run's records, in order within each kind, and draws them."""

    def __init__(self) -> None:
        self._latest: Record = {}  # of training
        self._training = _Curve()
        self._evaluations: list[_Evaluation] = []

    def add(self, record: Record) -> None:
        loss = shown_loss(record)
        if record["kind"] == "train":
            self._latest = record
            if loss is not None:
                self._training.add(record["step"], loss)
        elif loss is not None:
            low, high = (
                loss if record.get(end) is None else record[end] for end in ("loss_low", "loss_high")
            )
            self._evaluations.append(_Evaluation(record["step"], loss, low, high))

    def headline(self) -> list[tuple[str, str]]:
        """Progress, time left, speed and memory, each with its caption."""
        progress, eta, speed, memory = map(
            self._latest.get, ("progress", "eta_seconds", "tokens_per_second", "memory_bytes")
        )
        return [
            ("-" if progress is None else f"{progress:.1%}", "done"),
            ("-" if eta is None else phrases.duration(eta), "left"),
            (phrases.decimal(speed, 0), "tokens/s"),
            ("-" if memory is None else phrases.size(memory), "memory"),
        ]

    def legend(self) -> tuple[str, str]:
        """The latest training loss, and the latest evaluation loss with its interval."""
        training = f"training loss {phrases.decimal(shown_loss(self._latest), 3)}"
        if not self._evaluations:
            return training, "no evaluation"
        loss, low, high = (phrases.decimal(each, 3) for each in self._evaluations[-1][1:])
        return training, f"evaluation {loss}" + ("" if low == high else f" (95%: {low} to {high})")

    def draw(self, step: int, interventions: Sequence[Series]) -> Image.Image:
        picture = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
        pen = ImageDraw.Draw(picture)
        training = self._training.points()
        band = [(each.step, each.high) for each in self._evaluations]
        band += [(each.step, each.low) for each in reversed(self._evaluations)]
        axes = _Axes.around(step, training + band)
        _draw_grid(pen, axes)
        if band:
            pen.polygon([axes.place(*each) for each in band], _INTERVAL)
            latest = self._evaluations[-1]
            pen.line([axes.place(latest.step, end) for end in (latest.low, latest.high)], _EVALUATION, 3)
        _draw_curve(pen, [axes.place(*each) for each in training], _TRAINING)
        _draw_curve(pen, [axes.place(each.step, each.loss) for each in self._evaluations], _EVALUATION)
        pen.rectangle((_LEFT - 6, 0, _WIDTH, _TOP - 4), "white")  # over what has left the chart
        _draw_interventions(pen, axes, interventions)
        self._draw_figures(pen)
        return picture.reduce(2)

    def _draw_figures(self, pen: ImageDraw.ImageDraw) -> None:
        for number, (figure, caption) in enumerate(self.headline()):
            middle = _WIDTH * (2 * number + 1) // 8
            pen.text((middle, -2), figure, _INK, _font(_LARGE), "ma")
            pen.text((middle, 32), caption, _FAINT, _font(_SMALL), "ma")
        training, evaluation = self.legend()
        pen.text((_LEFT, 62), training, _TRAINING, _font(_SMALL))
        pen.text((_RIGHT, 62), evaluation, _EVALUATION, _font(_SMALL), "ra")


def shown_loss(record: Record) -> float | None:
    """The mean since the last record, which is steadier than one step's loss. None if it is not finite."""
    loss = record.get("loss_mean", record.get("loss"))
    return float(loss) if loss is not None and math.isfinite(loss) else None


def as_png(picture: Image.Image) -> bytes:
    stream = io.BytesIO()
    picture.quantize(_COLOURS, Image.Quantize.FASTOCTREE).save(stream, "PNG")
    return stream.getvalue()


class _Axes(NamedTuple):
    last_step: int
    low: float
    high: float

    @classmethod
    def around(cls, last_step: int, points: Sequence[Point]) -> "_Axes":
        """A high loss at the very start may leave the chart, as it would flatten all the rest."""
        losses = [loss for _, loss in points] or [0.0]
        later = [loss for step, loss in points if step > last_step * _EARLY_SHARE]
        low, high = min(losses), max(losses)
        if len(later) > _FEW_POINTS:
            high = min(high, low + 3 * (max(later) - low))
        margin = max((high - low) / 25, abs(high) / 1000, 0.001)
        return cls(max(last_step, 1), low - margin, high + margin)

    def x(self, step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * step / self.last_step

    def place(self, step: float, loss: float) -> Point:
        height = min((loss - self.low) / (self.high - self.low), 1000)  # Pillow's coordinates have limits
        return self.x(step), _BOTTOM - (_BOTTOM - _TOP) * height


def _round_values(low: float, high: float) -> list[float]:
    """Two to five values between the ends, at multiples of 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(each * power for each in (1, 2, 5, 10, 20) if (high - low) / (each * power) < 5)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _draw_grid(pen: ImageDraw.ImageDraw, axes: _Axes) -> None:
    for loss in _round_values(axes.low, axes.high):
        _, y = axes.place(0, loss)
        pen.line([(_LEFT, y), (_RIGHT, y)], _GRID, 2)
        pen.text((_LEFT - 8, y), f"{loss:.4g}", _FAINT, _font(_SMALL), "rm")
    pen.line([(_LEFT, _BOTTOM), (_RIGHT, _BOTTOM)], _FAINT, 2)
    end = f"step {axes.last_step:,}"
    pen.text((_RIGHT, _BOTTOM + 2), end, _INK, _font(_SMALL), "ra")
    for step in filter(float.is_integer, _round_values(0, axes.last_step)):
        if axes.x(step) + _font(_SMALL).getlength(f"{step:,.0f}  ") / 2 < _RIGHT - _font(_SMALL).getlength(
            end
        ):
            pen.text((axes.x(step), _BOTTOM + 2), f"{step:,.0f}", _FAINT, _font(_SMALL), "ma")


def _draw_curve(pen: ImageDraw.ImageDraw, points: Sequence[Point], colour: str) -> None:
    if points:
        pen.line(points, colour, 3)
        pen.circle(points[-1], 5, colour)


def _draw_interventions(pen: ImageDraw.ImageDraw, axes: _Axes, interventions: Sequence[Series]) -> None:
    """A line for the first of a series, and a tick for the others. The latest are named below the chart."""
    for tick in {round(axes.x(step)) for series in interventions for step in series.steps}:
        pen.line([(tick, _BOTTOM - 12), (tick, _BOTTOM)], _MARK, 2)
    taken = math.inf  # where the number to the right begins
    for series in reversed(interventions):
        x = axes.x(series.steps[0])
        pen.line([(x, _TOP), (x, _BOTTOM)], _MARK, 2)
        half = _font(_SMALL).getlength(f"{series.number} ") / 2
        if x + half <= taken:
            pen.text((x, _TOP), f"{series.number}", _MARK, _font(_SMALL), "md")
            taken = x - half
    for row, series in enumerate(interventions[-_LISTED:]):
        y = _BOTTOM + 31 + row * _LINE
        pen.text((_LEFT - 8, y), f"{series.number}", _MARK, _font(_SMALL), "ra")
        pen.text((_LEFT + 4, y), _fitted(str(series), _RIGHT - _LEFT), _INK, _font(_SMALL))


def _fitted(text: str, width: int) -> str:
    """Cuts a text to a width. The font has only ASCII for certain."""
    whole = phrases.printable(text).encode("ascii", "replace").decode()
    shown = whole[: width // 6]
    while (length := _font(_SMALL).getlength(f"{shown}...")) > width:
        shown = shown[: min(len(shown) - 1, int(len(shown) * width / length))]
    return shown if shown == whole else f"{shown}..."


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
