"""Carries out `lmstream set`, `lmstream finish` and train.patience, by writing them to the journal."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.checks import live_changes
from lmstream.base.errors import InputError
from lmstream.run.control import ControlRequest, pending_requests
from lmstream.run.describe import describe_cooldown
from lmstream.run.events import Cooldown, Event, SelectionChanged, SettingsChanged, parse_line, to_line
from lmstream.run.records import Record
from lmstream.training.loop import schedule
from lmstream.training.loop.cadence import seconds_per_step
from lmstream.training.loop.hook import Hook, HookContext
from lmstream.training.loop.selector import SELECTION_KEYS

_AIM = 0.9  # of the time until a deadline; the rest allows for a machine that slows down
_TIMING_SHARE, _LONGEST_TIMING = 0.03, 60.0  # steps are timed for this long before a deadline becomes steps
_SAVES_TO_END = 4  # the last checkpoint, and an export that is written, read back and compared
_EXPORT_SECONDS = 2.0


def evaluations_without_gain(losses: Mapping[int, float], after: int) -> int:
    """Counts the evaluations since the lowest loss. Those up to step `after` take no part."""
    steps = sorted(step for step in losses if step > after)
    return len(steps) - 1 - steps.index(min(steps, key=losses.__getitem__)) if steps else 0


class Interventions(Hook):
    """Rank 0 decides on each intervention between two steps, and every process adds it to its journal."""

    def __init__(self, context: HookContext) -> None:
        super().__init__(context)
        self.live = context.live
        self.dist = context.engine.dist
        self._has_looked = False
        self._selection: SelectionChanged | None = None  # follows from the settings that were just changed
        signals = self.live.signals  # `dist` keeps the lambda, so `self` would keep the model alive
        self._has_requests = self.dist.vote("requests", lambda: signals.has_requests)

    def between_steps(self) -> None:
        """Carries out the requests that wait in the run's folder."""
        follower = self.context.follower
        if self._has_requests() or not self._has_looked or self.state.finished:
            self._has_looked = True
            while self._carry_out(self._next_event):
                pass
        if follower.has_lost_text and self.state.cooldown and not self.state.finished:
            follower.has_lost_text = False
            self._carry_out(self._shorter_cooldown)

    def after_evaluation(self, record: Record) -> None:
        """Starts the cool-down if train.patience evaluations have passed without a gain."""
        state = self.state
        may_finish = state.settings.patience and not (
            state.finished or state.journal.cooldown_after(math.inf)
        )
        if may_finish and self._carry_out(self._out_of_patience):
            self.live.reporter.alert("no gain")

    def _carry_out(self, decide: Callable[[], Event | None]) -> bool:
        """Has every process journal what rank 0 decides. Returns False if that is nothing."""
        line = self.dist.run_on_main(lambda: to_line(event) if (event := decide()) else None)
        if not line:
            return False
        state, info, before = self.state, self.live.reporter.info, self.state.config
        if isinstance(event := parse_line(line, []), SelectionChanged):
            self.context.selector.record(event)
            self.context.selector.apply(event)
            self.context.follower.reselect(event.exclude)
            return True
        state.journal.append(event)
        if isinstance(event, Cooldown):
            info(describe_cooldown(event))
        else:
            for change in dotted.describe_changes(before, state.config):
                info(f"after step {state.step:,}, {change}")
        return True

    def _next_event(self) -> Event | None:
        run, journal = self.live.directory, self.state.journal
        if selection := self._selection:
            self._selection = None
            return selection
        for request in pending_requests(run):
            if not journal.answer_to(request.id):
                try:
                    event = self._change(request.settings) if request.settings else self._finish(request)
                except InputError as error:
                    self.live.reporter.warn(f"a request was not carried out: {error}", topic="request")
                    request.refuse(run, str(error))
                else:
                    if event:
                        return replace(event, request=request.id)
                    if not self.state.finished:
                        continue  # it needs more steps first
            request.remove(run)
        return None

    def _change(self, asked: dotted.Settings) -> SettingsChanged:
        journal = self.state.journal
        settings = live_changes(journal.config, asked)
        if not SELECTION_KEYS.isdisjoint(settings):
            wanted = dotted.with_changes(journal.config, settings)
            self._selection = self.context.selector.decide(wanted, settings, is_start=False)
        automatic = [key for key in journal.automatic if key not in settings]
        changed = None if automatic == journal.automatic else automatic
        return SettingsChanged(step=self.state.step, settings=settings, automatic=changed)

    def _finish(self, request: ControlRequest) -> Cooldown | None:
        """Returns None if it is too early to decide, or if the run has ended anyway."""
        state = self.state
        if not state.step or (state.finished and not request.steps):
            return None
        if request.steps:
            return self._cooldown(request.steps, "lmstream finish")
        if not request.deadline:
            return self._cooldown(self._usual_steps(), "lmstream finish")
        steps = self._steps_before(request.deadline)
        return self._cooldown(self._within_length(steps), "lmstream finish") if steps else None

    def _out_of_patience(self) -> Cooldown | None:
        state = self.state
        # A run that was made longer after a cool-down starts afresh, as its loss rises with the rate.
        ends = [cooldown.step + cooldown.steps for cooldown in state.journal.cooldowns]
        ends += [each.step for each in state.journal.selections]  # as does one with other text
        after = max([state.settings.warmup_steps - 1, *(end for end in ends if end < state.step)])
        number = evaluations_without_gain(self.context.metrics.metrics_log.losses, after)
        if number < (state.settings.patience or math.inf):
            return None
        return self._cooldown(self._usual_steps(), f"{phrases.count(number, 'evaluation')} without a gain")

    def _shorter_cooldown(self) -> Cooldown | None:
        """Files were lost in a cool-down. A run that is behind its journal follows that instead."""
        state, cooldown = self.state, self.state.cooldown
        if not cooldown or state.journal.last_step > state.step:
            return None
        left = cooldown.step + cooldown.steps - state.step
        shorter = self._cooldown(left, "files are lost")
        # The steps of text are an estimate, whose small errors must not make a restart change the run.
        return shorter if 2 * shorter.steps < left else None

    def _cooldown(self, steps: int, reason: str) -> Cooldown:
        if (most := self.context.follower.steps_of_text()) is not None and most < steps:
            reason += f"; not {steps:,}, which would repeat the text that is left too often"
            steps = most
        state, peak = self.state, self.state.settings.lr
        # The schedule has no rate past the end of the run, so there the last step's rate stands in.
        rate = state.last.lr if state.finished and state.last else state.learning_rate
        length = {"train.steps": state.step + steps, "train.tokens": None}
        lr_share = rate / peak if peak else 1.0
        return Cooldown(step=state.step, settings=length, steps=steps, lr_share=lr_share, reason=reason)

    def _usual_steps(self) -> int:
        return self._within_length(schedule.cooldown_steps(self.state.step, self.state.settings.cooldown))

    def _within_length(self, steps: int) -> int:
        """Shortens a cool-down that would pass the run's planned end. An earlier cool-down is no such end."""
        state, done = self.state, self.state.fraction_done
        if not done or state.cooldown:
            return steps
        return max(1, min(steps, round(state.step / done) - state.step))

    def _steps_before(self, deadline: float) -> int | None:
        """The steps that leave time to evaluate, save and export. None until the speed is known."""
        status, seconds_left = self.live.reporter.status, deadline - time.time()
        timing = 0.0 if status.state == "waiting" else min(_LONGEST_TIMING, _TIMING_SHARE * seconds_left)
        if not (step_seconds := self.context.metrics.step_seconds(timed_for=timing)):
            return None
        evaluation = status.evaluation["seconds"] if status.evaluation else 0.0
        sample = self.live.time_limit.sample_seconds
        ending = evaluation + sample + _SAVES_TO_END * status.save_seconds + _EXPORT_SECONDS
        each = seconds_per_step(self.state.config, step_seconds, evaluation, sample, status.save_seconds)
        if (steps := int((_AIM * seconds_left - ending) / each)) < 1:
            needed = phrases.duration(ending + each)
            self.live.reporter.warn(f"the run may miss its deadline, as ending takes about {needed}")
        return max(1, steps)
