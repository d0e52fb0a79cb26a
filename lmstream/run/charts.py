"""Draws a loss curve with block characters."""

from collections.abc import Sequence

_BLOCKS = " ▁▂▃▄▅▆▇█"
_EIGHTHS = len(_BLOCKS) - 1
_CHART_ROWS = 6


def sparkline(values: Sequence[float]) -> str:
    return _bars(values, rows=1)[0]


def chart(values: Sequence[float], last_step: int) -> str:
    """Several rows of bars, with the highest and lowest value beside them and the steps below."""
    labels = [f"{max(values):.3f}", *[""] * (_CHART_ROWS - 2), f"{min(values):.3f}"]
    margin, end = max(map(len, labels)), f"step {last_step:,}"
    rows = [
        f"{label:>{margin}} │{bars}" for label, bars in zip(labels, _bars(values, _CHART_ROWS), strict=True)
    ]
    return "\n".join([*map(str.rstrip, rows), f"{'':{margin}} 0 {end:>{len(values) - 1}}"])


def _bars(values: Sequence[float], rows: int) -> list[str]:
    """Returns the rows from the top down. The lowest value is an eighth of a row high."""
    low, spread = min(values), max(values) - min(values) or 1.0
    heights = [1 + round((value - low) / spread * (rows * _EIGHTHS - 1)) for value in values]
    return [
        "".join(_BLOCKS[min(_EIGHTHS, max(0, height - row * _EIGHTHS))] for height in heights)
        for row in reversed(range(rows))
    ]
