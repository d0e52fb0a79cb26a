"""TensorBoard's first screen: what it shows, and when each part is written.

TensorBoard sorts the groups of tags by name and opens the first two, so "dashboard" comes before the others.
"""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter
from textwrap import TextWrapper

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as custom_scalar
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.util.tensor_util import make_tensor_proto

from lmstream.base import phrases
from lmstream.base.run_directory import RunDirectory
from lmstream.run.interventions import Interventions, in_series
from lmstream.run.overview import Overview, as_png, shown_loss
from lmstream.run.records import Record, RecordFile

OVERVIEW = "dashboard/1 overview"
COUNT = "dashboard/8 interventions so far"
LIST = "interventions"
_LOSSES = {"train": "dashboard/2 training loss", "eval": "dashboard/3 evaluation loss"}
_FIGURES = {  # a field of a training record, and its factor
    "dashboard/4 percent done": ("progress", 100),
    "dashboard/5 hours left": ("eta_seconds", 1 / 3600),
    "dashboard/6 tokens per second": ("tokens_per_second", 1),
    "dashboard/7 memory in GB": ("memory_bytes", 1e-9),
}
_MOST_LISTED = 500
_LIST_WRAPPER = TextWrapper(90, subsequent_indent=" " * 8)
# Every picture stays in the event file, so the pause between two grows with the time that the run has had.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_SHARE = 10.0, 900.0, 0.05
_STEP = attrgetter("step")


class Dashboard:
    """Makes the events of the first screen from a run's records and its journal."""

    def __init__(self, run: RunDirectory, from_step: int) -> None:
        """Takes in the history before `from_step`. The records from there on are still to be added."""
        metrics = RecordFile(run.metrics)
        last = metrics.last_logged(from_step - 1)
        self._past = [
            each for each in metrics.spread(last["step"] - 1 if last else -1) if each["kind"] == "train"
        ]
        self._past += [last] if last else []
        self._past += [each for each in metrics.of_kind("eval") if each["step"] < from_step]
        self._overview = Overview()
        for record in self._past:
            self._overview.add(record)
        self._interventions = Interventions(run.journal)
        self._interventions.update()
        # An intervention is marked once a record has reached its step.
        unmarked = min(from_step, metrics.last_step(from_step) + 1)
        self._marked = bisect_left(self._interventions.all, unmarked, key=_STEP)
        self._step = from_step
        self._opened = self._drawn = time.monotonic()
        self._has_news = bool(self._past)  # the last picture lacks something
        self._has_unlisted = False

    def opening(self, with_past: bool) -> list[Event]:
        """The first events of a new file. `with_past` is for a run whose earlier files have no dashboard."""
        events = [_event(0, _layout())]
        if with_past:
            events += map(_scalars, self._past)
            self._marked = 0
        self._past = []
        return events

    def add(self, record: Record) -> Iterator[Event]:
        if record["kind"] in _LOSSES:
            self._overview.add(record)
            self._step = max(self._step, record["step"])
            self._has_news = True
            yield _scalars(record)
            pause = min(max((self._drawn - self._opened) * _PAUSE_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            yield from self.catch_up(draw=time.monotonic() - self._drawn > pause)

    def catch_up(self, draw: bool) -> Iterator[Event]:
        """Marks the interventions that the run has reached. A resumed run has some ahead of it."""
        self._interventions.update()
        reached = self._interventions.all[: bisect_right(self._interventions.all, self._step, key=_STEP)]
        for number, each in enumerate(reached[self._marked :], self._marked + 1):
            yield _event(each.step, Summary.Value(tag=COUNT, simple_value=number))
            self._has_news = self._has_unlisted = True
            draw = draw or number == 1 or each.what != reached[number - 2].what  # a repeat can wait
        self._marked = len(reached)
        if not (draw and self._has_news):
            return
        series = in_series(reached)
        if self._has_unlisted:  # TensorBoard keeps only ten texts of a tag, so each has the whole list
            rows = [_LIST_WRAPPER.fill(f"{each.number:>4}  {each}") for each in series[-_MOST_LISTED:]]
            yield _event(reached[-1].step, text_value(LIST, "\n".join(rows)))
        picture = self._overview.draw(self._step, series)
        image = Summary.Image(
            width=picture.width, height=picture.height, encoded_image_string=as_png(picture)
        )
        yield _event(self._step, Summary.Value(tag=OVERVIEW, image=image))
        self._has_news = self._has_unlisted = False
        self._drawn = time.monotonic()


def text_value(tag: str, text: str) -> Summary.Value:
    # TensorBoard renders Markdown, images and links included; indented text stays literal.
    literal = "\n".join(f"    {line}" for line in phrases.printable(text).split("\n"))
    metadata = create_summary_metadata("", "")
    return Summary.Value(tag=tag, metadata=metadata, tensor=make_tensor_proto([literal]))


def _event(step: int, value: Summary.Value) -> Event:
    return Event(wall_time=time.time(), step=step, summary=Summary(value=[value]))


def _scalars(record: Record) -> Event:
    figures = {
        tag: record[name] * factor for tag, (name, factor) in _FIGURES.items() if record.get(name) is not None
    }
    if (loss := shown_loss(record)) is not None:
        figures[_LOSSES[record["kind"]]] = loss
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
    return Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values))


def _layout() -> Summary.Value:
    """The Custom Scalars tab, whose charts can have an interval or several curves, and can be zoomed."""
    layout = layout_pb2.Layout()
    interval = layout.category.add(title="evaluation").chart.add(title="loss, with its 95% interval").margin
    interval.series.add(value="eval/loss", lower="eval/loss_low", upper="eval/loss_high")
    charts = layout.category.add(title="sources").chart
    charts.add(title="training loss").multiline.tag.append("source_losses/.*")
    charts.add(title="evaluation loss").multiline.tag.append("eval-.*/loss$")
    return Summary.Value(
        tag=custom_scalar.CONFIG_SUMMARY_TAG,
        metadata=custom_scalar.create_summary_metadata(),
        tensor=make_tensor_proto(layout.SerializeToString()),
    )
