"""Console output: live progress bars in a terminal or a notebook, and plain timestamped lines elsewhere."""

import html
import sys
import time
from contextlib import suppress
from importlib import import_module
from typing import Any, Self, TextIO, cast

import rich.console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lmstream.base import phrases
from lmstream.run.describe import describe_checkpoint, describe_pace, describe_progress
from lmstream.run.status import Status

_PROGRESS_LINE_SECONDS = 20.0
_NOTEBOOK_SECONDS = 0.5
_BAR_WIDTH = 30


def open_console(stream: TextIO | None = None) -> "Console":
    stream = stream or sys.stdout
    if type(stream).__module__.startswith("ipykernel"):
        return NotebookConsole(stream)
    terminal = rich.console.Console(file=cast(TextIO, _ErrorIgnoringStream(stream)))
    if stream and stream.isatty() and not terminal.is_dumb_terminal:
        return TerminalConsole(terminal)
    return Console(stream)


def timestamped(text: str) -> str:
    stamp = time.strftime("%Y-%m-%d %H:%M:%S")
    return "".join(f"{stamp} {line}\n" for line in phrases.printable(text).split("\n"))


class _ErrorIgnoringStream:
    """Ignores failed writes, so a closed terminal or pipe (`tee` after a Ctrl-C) cannot harm the run."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        if self._stream:
            with suppress(OSError, ValueError):
                phrases.write(self._stream, text)

    def flush(self) -> None:
        pass


class Console:
    """Prints messages as timestamped lines, for output that goes to a file or a pipe."""

    is_terminal = False

    def __init__(self, stream: TextIO) -> None:
        self.status: Status | None = None  # the status of the run being shown
        self._stream = stream
        self._last_write = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def info(self, text: str) -> None:
        self._write(self._stream, text)

    def routine(self, text: str) -> None:
        """Prints a routine progress line. A terminal omits these, because its bars show the same."""
        self.info(text)

    def warn(self, text: str) -> None:
        self._write(sys.stderr, f"warning: {text}")

    def progress(self, activity: str, fraction: float | None) -> None:
        if fraction is not None and time.monotonic() - self._last_write > _PROGRESS_LINE_SECONDS:
            self.info(f"{activity}: {fraction:.0%}")

    def _write(self, stream: TextIO, text: str) -> None:
        self._last_write = time.monotonic()
        _ErrorIgnoringStream(stream).write(timestamped(text))


class NullConsole(Console):
    """Prints nothing. Ranks other than 0 use it."""

    def __init__(self) -> None:
        super().__init__(sys.stdout)

    def _write(self, stream: TextIO, text: str) -> None:
        pass


class NotebookConsole(Console):
    """Prints messages, and keeps one progress display up to date in a Jupyter cell."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._display: Any = None
        self._shown_at = 0.0

    def __exit__(self, *_: object) -> None:
        if self._display:
            self._show("", None)

    def routine(self, text: str) -> None:
        pass

    def progress(self, activity: str, fraction: float | None) -> None:
        if time.monotonic() - self._shown_at > _NOTEBOOK_SECONDS:
            self._show(activity, fraction)

    def _show(self, activity: str, fraction: float | None) -> None:
        status, rows = self.status, [(fraction, activity)] if activity else []
        if status and status.state != "starting":
            rows.insert(0, (status.progress, f"{describe_progress(status)}  {describe_pace(status)}"))
        rows = [(share, phrases.printable(text)) for share, text in rows]
        bars = (
            f"<progress {'' if share is None else f'value={share:.4f}'}></progress> {html.escape(text)}"
            for share, text in rows
        )
        content = {"text/html": "<br>".join(bars), "text/plain": "\n".join(text for _, text in rows)}
        if self._display:
            self._display.update(content, raw=True)
        else:
            self._display = import_module("IPython.display").display(content, raw=True, display_id=True)
        self._shown_at = time.monotonic()


class TerminalConsole(Console):
    """Prints messages above live progress bars."""

    is_terminal = True

    def __init__(self, terminal: rich.console.Console) -> None:
        self.status = None
        self._activity: tuple[str, float | None] | None = None
        self._live = Live(console=terminal, get_renderable=self._bars, transient=True, redirect_stdout=False)

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def info(self, text: str) -> None:
        self._live.console.print(Text(phrases.printable(text)), soft_wrap=True)

    def routine(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        self._live.console.print(Text(phrases.printable(f"warning: {text}"), "yellow"), soft_wrap=True)

    def progress(self, activity: str, fraction: float | None) -> None:
        self._activity = (activity, fraction)
        # The bars start only with the first measurable work, so that a download can show its own until then.
        if fraction is not None and not self._live.is_started:
            self._live.start()
            self._live.console.show_cursor()  # a kill would leave it hidden

    def _bars(self) -> rich.console.RenderableType:
        bars = Table.grid(padding=(0, 1))
        bars.add_column(min_width=14, no_wrap=True)
        status = self.status if self.status and self.status.state != "starting" else None
        if status:
            if status.progress is not None:
                bars.add_row("run", ProgressBar(1, status.progress, _BAR_WIDTH), describe_progress(status))
            else:  # the run has no end to measure against, but its epoch has
                share = status.epoch % 1 or float(status.state == "waiting")
                bars.add_row("this epoch", ProgressBar(1, share, _BAR_WIDTH), f"{share:.1%}")
        if self._activity:
            activity, fraction = self._activity
            bar = ProgressBar(None if fraction is None else 1, fraction or 0, _BAR_WIDTH)
            percentage = "" if fraction is None else f"{fraction:.0%}"
            bars.add_row(Text(phrases.printable(activity)), bar, percentage)
        figures = [Text(f"{describe_pace(status)}  {describe_checkpoint(status)}")] if status else []
        return rich.console.Group(bars, *figures)
