"""Draws the training and the evaluation loss as a PNG, for a model card."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lmstream.run.records import Record

_SIZE, _LEFT, _TOP, _RIGHT, _BOTTOM = (1200, 600), 110, 70, 1140, 530
_MOST_POINTS, _GRID_LINES = 300, 5
_COLOURS = {"training loss": "#3366cc", "evaluation loss": "#cc6600"}


def draw_losses(steps: Sequence[Record], evaluations: Sequence[Record], path: Path) -> bool:
    """Returns False, and writes nothing, if there is no loss to draw."""
    curves = {
        name: points
        for name, each in zip(_COLOURS, (steps, evaluations), strict=True)
        if (points := _points(each))
    }
    if not curves:
        return False
    losses = [loss for points in curves.values() for _, loss in points]
    low, spread = min(losses), max(losses) - min(losses) or 1.0
    last = max(1, *(each["step"] for each in [*steps, *evaluations]))
    picture = Image.new("RGB", _SIZE, "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(22)

    def at(step: float, loss: float) -> tuple[float, float]:
        return _LEFT + (_RIGHT - _LEFT) * step / last, _BOTTOM - (_BOTTOM - _TOP) * (loss - low) / spread

    for share in np.linspace(0, 1, _GRID_LINES):
        x, y = at(step := round(share * last), loss := low + share * spread)
        pen.line([(_LEFT, y), (_RIGHT, y)], "#cccccc")
        pen.text((_LEFT - 12, y), f"{loss:.4g}", "black", font, anchor="rm")
        pen.text((x, _BOTTOM + 16), f"{step:,}" if share else "step 0", "black", font, anchor="mt")
    for number, (name, points) in enumerate(curves.items()):
        places = [at(*point) for point in points]
        pen.line(places, _COLOURS[name], width=3, joint="curve")
        for place in places if len(places) < 50 else ():
            pen.circle(place, 5, _COLOURS[name])
        pen.text((_LEFT + 220 * number, 22), name, _COLOURS[name], font)
    picture.convert("P", dither=Image.Dither.NONE).save(path)  # a palette is four times as quick to compress
    return True


def _points(records: Sequence[Record]) -> list[tuple[float, float]]:
    """Steps and losses, averaged over neighbours if there are many."""
    pairs = np.array([(each["step"], each["loss"]) for each in records if each["loss"] is not None])
    parts = np.array_split(pairs, min(len(pairs), _MOST_POINTS)) if len(pairs) else []
    return [(part[:, 0].mean(), part[:, 1].mean()) for part in parts]
