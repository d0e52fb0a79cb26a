"""The ways to train a model, from the most exact to the smallest, and which of them fit a target."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lmstream.base.config import dotted
from lmstream.base.config.checks import check_combinations, refuse_settings_of_other_tasks
from lmstream.base.config.dotted import Settings
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.planning.fake_attention import delta_rule_kernels
from lmstream.engine.planning.forecast import Forecast, Forecaster
from lmstream.engine.planning.length import tokens_by_corpus, tokens_by_settings
from lmstream.engine.planning.skeleton import Skeletons
from lmstream.engine.planning.target import Target

_DEFAULT_RANK = 16
_CHECKPOINTING = {"train.activation_checkpointing": True}


@dataclass(frozen=True)
class Recipe:
    """A way to train, with the settings that select it when they follow the user's own."""

    name: str
    settings: Settings
    forecast: Forecast
    obstacle: str | None = None  # why it cannot be used, whatever the memory


@dataclass(frozen=True)
class Plan:
    """The forecasts for a run as it was given, and for each recipe."""

    config: Config
    target: Target
    parameters: int
    block_size: int
    tokens: int | None  # the run's length
    given: Forecast
    recipes: list[Recipe]
    assumes_linear_attention_kernels: bool

    @property
    def best(self) -> Recipe | None:
        return next((each for each in self.recipes if each.forecast.fits), None)


def make_plan(config: Config, target: Target, list_corpus: bool = False) -> Plan:
    """With `list_corpus`, the size of data.train gives the run's length if no setting does."""
    check_combinations(config)
    refuse_settings_of_other_tasks(config)
    silence_libraries(download_bars=False)
    skeletons = Skeletons.of(config)
    tokens = tokens_by_settings(config, skeletons.block_size, target.count)
    forecaster = Forecaster(skeletons, target, tokens or (tokens_by_corpus(config) if list_corpus else None))
    given = forecast_as_given(forecaster, config)
    recipes = [
        recipe
        for name, chosen in _choices(config, target)
        if (recipe := _fit(forecaster, config, name, chosen))
    ]
    model = skeletons.model_for(config)
    parameters = sum(each.numel() for name, each in model.named_parameters() if ".lora_" not in name)
    kernels = target.kind == "cuda" and bool(delta_rule_kernels(model))
    return Plan(config, target, parameters, skeletons.block_size, forecaster.tokens, given, recipes, kernels)


def forecast_as_given(forecaster: Forecaster, config: Config) -> Forecast:
    """If only that makes one block fit, it turns activation checkpointing on, as training would."""
    can_checkpoint = forecaster.skeletons.model_for(config).supports_gradient_checkpointing
    if config.train.activation_checkpointing and not can_checkpoint:
        raise InputError(
            f"{config.model.name} cannot checkpoint its activations",
            "set train.activation_checkpointing=false",
        )
    plain = forecaster.forecast(config)
    if plain.fits or plain.micro_batch > 1 or not can_checkpoint:
        return plain
    leaner = forecaster.forecast(dotted.with_changes(config, _CHECKPOINTING))
    return leaner if leaner.fits else plain


def _choices(config: Config, target: Target) -> Iterator[tuple[str, Settings]]:
    """Each recipe's name, and the settings that define it."""
    yield "full", {"train.optimizer": "adamw", "train.weights": "fp32"}
    yield "8-bit", {"train.optimizer": "adamw8bit", "train.weights": "fp32"}
    yield "bf16", {"train.optimizer": "adamw8bit", "train.weights": "bf16"}
    if target.count > 1:
        yield "bf16 sharded", {"train.optimizer": "adamw", "train.weights": "bf16", "train.parallel": "fsdp"}
    rank = config.lora.rank or _DEFAULT_RANK
    yield "LoRA", {"lora.rank": rank, "lora.base": "auto"}
    yield "4-bit", {"lora.rank": rank, "lora.base": "nf4"}


def _fit(forecaster: Forecaster, config: Config, name: str, chosen: Settings) -> Recipe | None:
    """The fastest form of a recipe that fits, or else its smallest. None if this run cannot use it."""
    others = ("unfreeze.", "train.weights", "train.optimizer") if "lora.rank" in chosen else ("lora.",)
    defaults = {key: dotted.FIELDS[key].default for key in dotted.KEYS if key.startswith(others)}
    start = dotted.with_changes(config, defaults | {"train.parallel": "auto"} | chosen)
    try:
        check_combinations(start)
        forms = list(_forms(forecaster, start))
    except InputError:  # such as LoRA on a model that starts from scratch
        return None
    usable = forecaster.target.usable_bytes
    possible = (each for each in forms if forecaster.state(each).minimum_bytes <= usable)  # saves traces
    form = next((each for each in possible if forecaster.forecast(each).fits), forms[-1])
    recipe = Recipe(name, chosen | dotted.differences(config, form), forecaster.forecast(form))
    if form.train.weights == "bf16" and not forecaster.target.card.has_bf16:
        return replace(recipe, forecast=replace(recipe.forecast, fits=False), obstacle="this GPU has no bf16")
    return recipe


def _forms(forecaster: Forecaster, config: Config) -> Iterator[Config]:
    """The same training in ever less memory. No step changes what is learned."""
    strategies = [config.train.parallel]
    if forecaster.target.count > 1 and strategies == ["auto"]:
        strategies = ["ddp", "fsdp"] if forecaster.state(config).can_shard else ["ddp"]
    steps: list[Settings] = [{}]
    if config.train.micro_batch not in ("auto", 1):
        steps.append({"train.micro_batch": 1})
    if forecaster.skeletons.model_for(config).supports_gradient_checkpointing:
        steps.append(steps[-1] | _CHECKPOINTING)
    for strategy in strategies:
        yield from (dotted.with_changes(config, step | {"train.parallel": strategy}) for step in steps)
