"""The search, on made-up losses whose best settings are known."""

import math
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream import load_config
from lmstream.base.errors import InputError
from lmstream.training.tuning.budget import StepBudget, TimeBudget
from lmstream.training.tuning.question import Question
from lmstream.training.tuning.report import describe_ceilings, describe_doubts, trial_records
from lmstream.training.tuning.search import OutOfTimeError, Search
from lmstream.training.tuning.trial import RATE, RealRun, Result, SourceScore, Trial, miniature, stretch

REAL = RealRun(10_000, 8, 128, 1e-4, step_seconds=1.0, start_seconds=5.0, inputs="", retained_bits=None)
GIVEN = ["model.name=some/model", "data.train=corpus"]
MIX = ["data.train=[{path: a, weight: 1}, {path: b, weight: 1}]", "train.steps=100"]


def scored(losses, sizes, **more):
    return Result([SourceScore(1.0, losses, sizes)], **more)


def searched(axes, outcome, budget, most_rise=None, step_unit=1):
    def run(trials):
        return [outcome(trial) for trial in trials]

    search = Search(axes, REAL.rate, 0.0, REAL.steps, step_unit, most_rise, budget, run)
    search.search()
    return search


def bowl(best_rate, diverges_from=math.inf):
    def outcome(trial):
        if trial.candidate[RATE] >= diverges_from:
            return Result(failure="diverged", seconds=1)
        loss = 2 + math.log(trial.candidate[RATE] / best_rate) ** 2
        return scored([loss, loss], [1, 1], seconds=9 + 2 * trial.steps, training_seconds=2 * trial.steps)

    return outcome


def best_of(search):
    return search.rounds[-1][0].trial.candidate


@given(st.floats(-6.3, -1.7), st.integers(200, 3000))
def test_the_rate_is_found_from_200_times_too_high_or_low(exponent, steps):
    search = searched({RATE: []}, bowl(10**exponent, diverges_from=5 * 10**exponent), StepBudget(steps))
    assert 1 / 1.42 < best_of(search)[RATE] / 10**exponent < 1.42 or search.untried_neighbours()
    assert 1 / 2.01 < best_of(search)[RATE] / 10**exponent < 2.01


@pytest.mark.parametrize(
    ("rates", "diverges_from", "chosen"), [([], 1, 1.7e-4), ([], 3e-4, 2e-4), ([1e-4, 2e-4, 4e-4], 1, 2e-4)]
)
def test_a_searched_rate_may_lie_between_those_of_the_trials(rates, diverges_from, chosen):
    assert searched({RATE: rates}, bowl(1.7e-4, diverges_from), StepBudget(1500)).choice == {RATE: chosen}


@given(st.floats(-8, -1), st.integers(0, 30_000), st.integers(1, 12), st.sampled_from([[], [1e-5, 3e-5]]))
def test_no_search_exceeds_its_steps_or_repeats_a_trial(exponent, steps, ranks, rates):
    axes = {RATE: rates, "lora.rank": list(range(1, ranks + 1))}
    trials = searched(axes, bowl(10**exponent), StepBudget(steps)).trials
    assert sum(trial.steps for trial in trials) <= steps
    assert len({trial.name for trial in trials}) == len(trials)
    assert bool(trials) == (steps > ranks * (len(rates) or 3))


@given(st.floats(-6, -2), st.integers(600, 20_000), st.integers(1, 8))
def test_a_duration_holds_though_trials_are_twice_as_slow_as_the_dry_run(exponent, seconds, devices):
    budget = TimeBudget(seconds, devices, REAL)
    assert searched({RATE: []}, bowl(10**exponent), budget).rounds
    assert 0 <= budget.left < seconds * 0.7


def test_weak_candidates_get_only_the_short_trials():
    def outcome(trial):
        return scored([abs(trial.candidate["lora.rank"] - 6.2)], [1])

    search = searched({"lora.rank": list(range(1, 10))}, outcome, StepBudget(3000))
    ranks = [[trial.candidate["lora.rank"] for trial, _ in entries] for entries in search.rounds]
    assert ranks == [[6, 7, 5, 8, 4, 9, 3, 2, 1], [6, 7, 5], [6, 7]]
    assert [entries[0].trial.steps for entries in search.rounds] == [100, 350, 525]


def test_a_budget_above_the_length_of_the_run_still_refines_the_rate():
    assert best_of(searched({RATE: []}, bowl(2e-4), StepBudget(50 * REAL.steps)))[RATE] == 2e-4


@pytest.mark.parametrize(("budget", "steps"), [(10, []), (150, [64, 64])])
def test_a_large_batch_gets_no_more_tokens_than_a_small_one(budget, steps):
    axes = {"train.batch_size": [8, 512]}
    search = searched(axes, lambda _: scored([1], [1]), StepBudget(budget), step_unit=64)
    assert [trial.steps for trial in search.trials] == steps


def test_listed_rates_grow_past_their_edge_and_not_between_them():
    assert best_of(searched({RATE: [1e-6, 1e-5]}, bowl(1.6e-4), StepBudget(1000)))[RATE] == 1.6e-4
    trials = searched({RATE: [1e-6, 1e-4, 1e-2]}, bowl(3e-4), StepBudget(1000)).trials
    assert {trial.candidate[RATE] for trial in trials} == {1e-6, 1e-4, 1e-2}


def forgetting(highest, power):
    """`highest` has the rate at which the real run forgets 2%, by the share of replay."""

    def outcome(trial):
        rate, replay = trial.candidate[RATE], trial.candidate["data.replay"]
        if trial.for_forgetting:
            rise = 0.02 * (rate / highest[replay] * (trial.steps / REAL.steps) ** power) ** 2
            return Result(rise=rise) if rise < 1 else Result(failure="diverged")
        return scored([replay + math.log(rate / 1e-4) ** 2], [1])

    return outcome


LIMITED = {RATE: [], "data.replay": [0, 0.25]}


@given(st.floats(-7, -5.3), st.floats(0.8, 1), st.integers(1500, 5000))
def test_a_limit_on_forgetting_picks_what_learns_most_within_it(exponent, power, steps):
    highest = {0: 10**exponent / 3, 0.25: 10**exponent}
    search = searched(LIMITED, forgetting(highest, power), StepBudget(steps), most_rise=0.02)
    assert best_of(search)["data.replay"] == 0.25
    # Where the short trials miss the limit, the most cautious power is taken.
    assert 0.44 < best_of(search)[RATE] / highest[0.25] < 1.1
    assert sum(trial.steps for trial in search.trials) <= steps


def test_a_limit_that_is_not_reached_leaves_the_best_rate_and_one_below_the_lowest_rate_leaves_none():
    search = searched(LIMITED, forgetting({0: 1e-3, 0.25: 1e-3}, 1), StepBudget(30_000), most_rise=0.02)
    assert best_of(search) == {RATE: 1e-4, "data.replay": 0}
    search = replace(search, lowest_rate=1e-2, rounds=[], ceilings=[])
    search.search()
    assert (search.first_candidates, search.rounds) == ([], [])


def test_a_ceiling_that_no_trial_reached_or_survived_is_not_passed_off_as_measured():
    def outcome(trial):
        if trial.candidate["data.replay"]:
            return Result(failure="does not fit")
        return Result(rise=-0.01) if trial.for_forgetting else scored([-trial.candidate[RATE]], [1])

    search = searched(LIMITED, outcome, StepBudget(1500), most_rise=0.02)
    assert search.ceilings[0].rate > 10 * REAL.rate
    assert describe_ceilings(search)[1] == "with data.replay=0.25, every trial has failed: does not fit"
    search.ceilings[0] = search.ceilings[0]._replace(rate=search.choice[RATE])
    assert "no trial came near the limit" in describe_doubts(search, trial_records(search))[-1]


def test_replay_lengthens_an_epoch_and_so_lowers_the_ceiling():
    def ceilings(*settings):
        outcome, config = forgetting({0: 1e-6, 0.25: 1e-6}, 1), load_config(None, [*GIVEN, *settings])
        search = replace(searched(LIMITED, outcome, StepBudget(0), 0.02), budget=StepBudget(1500))
        search.stretch = partial(stretch, config, REAL)
        search.search()
        return search.ceilings[1].rate / search.ceilings[0].rate

    assert (ceilings("train.steps=10000"), ceilings()) == (1, pytest.approx(0.75, abs=0.05))


@pytest.mark.parametrize(("pace", "start"), [(1, 5), (2, 5), (1, 100)])
def test_a_duration_with_a_limit_on_forgetting_ends_in_a_choice_though_trials_are_slow(pace, start):
    def outcome(trial):
        training = pace * trial.steps
        result = forgetting({0: 1e-6, 0.25: 3e-6}, 1)(trial)
        return replace(result, seconds=start + training, training_seconds=training)

    budget = TimeBudget(7200, 1, REAL)
    assert searched(LIMITED, outcome, budget, most_rise=0.02).rounds
    assert budget.left >= 0


def test_a_trial_for_forgetting_keeps_the_shape_of_the_schedule():
    config = load_config(None, [*GIVEN, "train.min_lr=1e-6"])
    trials = (Trial({RATE: rate}, 100, for_forgetting=True) for rate in (1e-3, 1e-5, 1e-7))
    assert [miniature(config, each, REAL).train.min_lr for each in trials] == pytest.approx(
        [1e-4, 1e-5, 1e-7]
    )


@given(st.integers(0, 300), st.sampled_from([1, 4]))
def test_a_limit_on_forgetting_keeps_to_any_budget(steps, unit):
    outcome = forgetting({0: 1e-7, 0.25: 1e-6}, 1)
    trials = searched(LIMITED, outcome, StepBudget(steps), 0.02, unit).trials
    assert sum(trial.steps for trial in trials) <= steps
    assert all(trial.steps % unit == 0 < trial.steps for trial in trials)


def test_a_round_that_the_clock_cuts_short_does_not_count():
    def outcome(trial):
        if trial.steps > 200:
            raise OutOfTimeError
        return bowl(2e-5)(trial)

    search = searched({RATE: []}, outcome, StepBudget(1500))
    assert (len(search.rounds), best_of(search)[RATE]) == (1, 2.5e-5)


def test_only_a_paired_difference_outside_its_interval_is_called_worse():
    losses = {1: [10, 50, 90], 2: [10.1, 50.1, 90.11], 3: [14, 46.1, 90]}
    search = searched(
        {"lora.rank": [1, 2, 3]},
        lambda x: scored(losses[x.candidate["lora.rank"]], [10] * 3),
        StepBudget(300),
    )
    records = trial_records(search)
    assert [each["verdict"] for each in records[:3]] == ["best", "no clear difference", "worse"]
    assert records[1]["difference_high"] == pytest.approx(0.00333 + 4.3027 * 0.39501 / 3**0.5, rel=1e-3)
    assert describe_doubts(search, records) == ["the best cannot be told apart from lora.rank=3"]


def test_a_trial_is_the_run_in_miniature_and_tells_nobody():
    loud = ["notify.command=mail", "checkpoint.remote=mirror", "log.to=wandb", "train.tokens=1e9"]
    config = load_config(None, [*GIVEN, *loud, "train.warmup_steps=500", "unfreeze.at=[1000, 5000]"])
    trial = miniature(config, Trial({RATE: 1e-4, "train.batch_size": 32}, 100), REAL)
    assert (trial.train.steps, trial.train.tokens, trial.train.batch_size) == (25, None, 32)
    assert (trial.train.warmup_steps, trial.unfreeze.at) == (5, [10, 51])
    assert (trial.notify.command, trial.checkpoint.remote, trial.log.to) == (None, None, ["tensorboard"])


@pytest.mark.parametrize(
    ("steps", "real_steps", "for_forgetting", "rate"),
    [(10, 320, False, 5e-5), (1000, 10_000, False, 2.09e-4), (1000, 10_000, True, 1e-4)],
)
def test_a_trial_has_the_rate_that_suits_its_length(steps, real_steps, for_forgetting, rate):
    trial, real = Trial({RATE: 1e-4}, steps, for_forgetting), replace(REAL, steps=real_steps)
    assert miniature(load_config(None, GIVEN), trial, real).train.lr == rate


def test_muons_rate_does_not_rise_with_the_length():
    trial = Trial({RATE: 1e-4, "train.optimizer": "muon"}, 10)
    assert miniature(load_config(None, GIVEN), trial, replace(REAL, steps=320)).train.lr == 1e-4


def question(*tries, settings=(), budget="15%", forget=None):
    return Question.parse(load_config(None, [*GIVEN, *settings]), tries, budget, forget)


def test_values_are_read_as_the_settings_read_them():
    tries = ["train.lr=1e-4, 0.0001,3e-4", "lora.targets=[q],[q,v]", "data.train.b.weight=1,3"]
    assert question(*tries, settings=[*MIX, "lora.rank=4"]).axes == {
        RATE: [1e-4, 3e-4],
        "lora.targets": [["q"], ["q", "v"]],
        "data.train.b.weight": [1, 3],
    }
    assert question("lora.rank=null,8", "train.lr").axes == {"lora.rank": [None, 8], RATE: []}
    limited = question(settings=["eval.retain=old.txt"], budget="1h30m", forget="0.5 %")
    assert (limited.seconds, limited.most_rise, list(limited.axes)) == (5400, 0.005, [RATE, "data.replay"])


@pytest.mark.parametrize(
    ("tries", "options", "words"),
    [
        ([], {"budget": "15"}, "--budget cannot be 15"),
        ([], {"budget": "1,5%"}, "--budget cannot be"),
        ([], {"forget": "2"}, "such as 2%"),
        ([], {"forget": "0%"}, "above 0"),
        ([], {"forget": "2%"}, "eval.retain"),
        ([], {"settings": ["eval.blocks=0"]}, "eval.blocks"),
        (["train.rl=1,2"], {}, "the nearest is train.lr"),
        (["train.lr=1e-4,auto"], {}, "only rates above 0"),
        (["lora.rank=4,many"], {}, "lora.rank cannot be many"),
        (["lora.rank"], {}, "lists no values"),
        (["lora.rank=4"], {}, "nothing to choose"),
        (["lora.rank=4", "lora.rank=8"], {}, "twice"),
        (["lora.alpha=4,8"], {}, "without lora.rank"),
        (["model.name=a/b,c/d"], {"settings": ["eval.retain=a", "data.eval=b"], "forget": "2%"}, "one base"),
        (["train.steps=4,8"], {}, "the same in all trials"),
        (["data.block_size=64,128"], {}, "data.eval"),
        (["data.train.c.weight=1,2"], {"settings": MIX}, "no source named c"),
        ([f"lora.rank={','.join(map(str, range(1, 300)))}"], {}, "the limit is 256"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(tries, options, words):
    with pytest.raises(InputError, match=words):
        question(*tries, **options)


@given(
    st.sampled_from(["train.lr", "lora.targets", "lora", "data.where.a", ""]), st.text("1e-.,[]{}:'&*!% a")
)
def test_any_text_is_parsed_or_refused(key, text):
    try:
        assert question(f"{key}={text}", settings=["lora.rank=2"], budget=text[:3] + "1%").axes
    except InputError as error:
        assert "\n" in str(error)
