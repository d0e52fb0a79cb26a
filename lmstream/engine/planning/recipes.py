"""The ways to train a model, from the most exact to the smallest, and which of them fit a target."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lmstream.base.config import dotted
from lmstream.base.config.checks import check_combinations, refuse_settings_of_other_tasks
from lmstream.base.config.dotted import Settings
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.engine.model.activation_offload import offloads_activations
from lmstream.engine.model.layers import CannotCheckpointError
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.planning.fake_attention import delta_rule_kernels
from lmstream.engine.planning.forecast import Forecast, Forecaster
from lmstream.engine.planning.length import tokens_by_corpus, tokens_by_settings
from lmstream.engine.planning.skeleton import Skeletons
from lmstream.engine.planning.target import Target

_DEFAULT_RANK = 16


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
    """If only that makes one block fit, it checkpoints or offloads the activations, as training would."""
    offloading = offloads_activations(config.train.offload, forecaster.target.kind)
    can_checkpoint = forecaster.skeletons.model_for(config).supports_gradient_checkpointing
    if (config.train.activation_checkpointing or offloading) and not can_checkpoint:
        raise CannotCheckpointError(config.model.name, offloading)
    plain = forecaster.forecast(config)
    if plain.fits or plain.micro_batch > 1 or plain.state_bytes > forecaster.target.usable_bytes:
        return plain
    leaner = (forecaster.forecast(dotted.with_changes(config, each)) for each in _levers(forecaster, config))
    return next((each for each in leaner if each.fits), plain)


def _levers(forecaster: Forecaster, config: Config) -> Iterator[Settings]:
    """What training turns on by itself, one after the other, when a single block does not fit."""
    if not forecaster.skeletons.model_for(config).supports_gradient_checkpointing:
        return
    yield {"train.activation_checkpointing": True}
    if forecaster.target.kind == "cuda" and "activations" not in config.train.offload:
        yield {"train.offload": [*config.train.offload, "activations"]}


def _choices(config: Config, target: Target) -> Iterator[tuple[str, Settings]]:
    """Each recipe's name, and the settings that define it."""
    yield "full", {"train.optimizer": "adamw", "train.weights": "fp32"}
    yield "8-bit", {"train.optimizer": "adamw8bit", "train.weights": "fp32"}
    yield "bf16", {"train.optimizer": "adamw8bit", "train.weights": "bf16"}
    if target.count > 1:
        yield "bf16 sharded", {"train.optimizer": "adamw", "train.weights": "bf16", "train.parallel": "fsdp"}
    if target.count == 1 and target.kind == "cuda":
        offloaded = {"train.optimizer": "adamw", "train.offload": [*_without_optimizer(config), "optimizer"]}
        yield "full offloaded", offloaded | {"train.weights": "fp32"}
        yield "bf16 offloaded", offloaded | {"train.weights": "bf16"}
    rank = config.lora.rank or _DEFAULT_RANK
    yield "LoRA", {"lora.rank": rank, "lora.base": "auto"}
    yield "4-bit", {"lora.rank": rank, "lora.base": "nf4"}


def _without_optimizer(config: Config) -> list[str]:
    return [each for each in config.train.offload if each != "optimizer"]


def _fit(forecaster: Forecaster, config: Config, name: str, chosen: Settings) -> Recipe | None:
    """The fastest form of a recipe that fits, or else its smallest. None if this run cannot use it."""
    others = ("unfreeze.", "train.weights", "train.optimizer") if "lora.rank" in chosen else ("lora.",)
    defaults = {key: dotted.FIELDS[key].default for key in dotted.KEYS if key.startswith(others)}
    defaults |= {"train.parallel": "auto", "train.offload": _without_optimizer(config)}
    start = dotted.with_changes(config, defaults | chosen)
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
    steps += [steps[-1] | lever for lever in _levers(forecaster, config)]
    for strategy in strategies:
        yield from (dotted.with_changes(config, step | {"train.parallel": strategy}) for step in steps)
