"""Every setting, with its default. docs/settings.md says what each one means."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict
from pydantic import BeforeValidator as Parsed

from lmstream.config import sources, values
from lmstream.config.sources import Sources
from lmstream.formats import DATA_VERSION

Auto = Literal["auto"]
Cadence = int | str
Precision = Literal["fp32", "bf16", "fp16"]

_POSITIVE = Parsed(values.number(lambda number: number > 0, "a number above 0"))
_NOT_NEGATIVE = Parsed(values.number(lambda number: number >= 0, "a number from 0 up"))
_RATE = Parsed(values.number(lambda number: 0 <= number < 1, "a rate from 0 to below 1", None))
_CADENCE = Parsed(values.cadence("off"))


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelSettings(Section):
    name: Annotated[str, Parsed(values.model_name)]
    tokenizer: Annotated[str | None, Parsed(values.optional(values.tokenizer_name))] = None
    embeddings: Literal["transfer", "reuse", "random"] = "transfer"
    from_scratch: bool = False
    dropout: Annotated[float | None, _RATE] = None


class LoraSettings(Section):
    rank: Annotated[int | None, Parsed(values.whole(1, None))] = None
    alpha: Annotated[float, _POSITIVE] = 16.0
    dropout: Annotated[float, Parsed(values.number(lambda number: 0 <= number < 1, "from 0 to below 1"))] = (
        0.0
    )
    targets: Annotated[list[str], Parsed(values.texts)] = []


class UnfreezeSettings(Section):
    at: Annotated[int | list[int] | Literal["plateau"] | None, Parsed(values.unfreezing)] = None
    layers: Annotated[list[int], Parsed(values.rising)] = []
    min_gain: Annotated[float, Parsed(values.number(lambda number: 0 <= number < 1, "from 0 to below 1"))] = (
        0.01
    )
    level: Annotated[int | None, Parsed(values.whole(0, None))] = None


class DataSettings(Section):
    train: Annotated[Sources, Parsed(sources.parse)]
    eval: Annotated[Sources | None, Parsed(values.optional(sources.parse))] = None
    text_field: Annotated[str, Parsed(values.field)] = "text"
    pair_field: Annotated[str | None, Parsed(values.optional(values.field))] = None
    label_field: Annotated[str, Parsed(values.field)] = "label"
    labels: Annotated[list[str] | Literal["auto", "regression"], Parsed(values.labels)] = "auto"
    overlap: Annotated[int | None, Parsed(values.whole(0, None))] = None
    unanswerable: bool | Auto = "auto"
    chat_template: Annotated[str | None, Parsed(values.optional(values.template))] = None
    isolate_texts: bool = False
    split: Literal["file", "paragraph", "line"] = "file"
    encoding: Annotated[str | None, Parsed(values.optional(values.encoding))] = None
    max_bad_fraction: Annotated[
        float, Parsed(values.number(lambda number: 0 <= number <= 1, "from 0 to 1"))
    ] = 0.05
    block_size: Annotated[int | None, Parsed(values.whole(2, None))] = None
    short_texts: Literal["reject", "pack"] = "reject"
    mask_rate: Annotated[float, Parsed(values.number(lambda number: 0 < number <= 1, "above 0, up to 1"))] = (
        0.15
    )
    cache: Annotated[str | None, Parsed(values.optional(values.path))] = None
    cache_size: Annotated[str, Parsed(values.size)] = "50GB"
    version: Annotated[int, Parsed(values.version(DATA_VERSION))] = DATA_VERSION


class TrainSettings(Section):
    epochs: Annotated[float, _POSITIVE] = 1.0
    steps: Annotated[int | None, Parsed(values.whole(1, None))] = None
    tokens: Annotated[int | None, Parsed(values.whole(1, None))] = None
    batch_size: Annotated[int, Parsed(values.whole(1))] = 8
    micro_batch: Annotated[int | Auto, Parsed(values.whole(1, "auto"))] = "auto"
    lr: Annotated[float, _NOT_NEGATIVE] = 5.0e-5
    optimizer: Literal["adamw", "adafactor", "apex"] = "adamw"
    epsilon: Annotated[float, _POSITIVE] = 1e-8
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: Annotated[int | Auto, Parsed(values.whole(0, "auto"))] = "auto"
    weight_decay: Annotated[float, _NOT_NEGATIVE] = 0.01
    clip_norm: Annotated[
        float | None, Parsed(values.number(lambda number: number >= 0, "a number from 0 up", None))
    ] = 1.0
    device: Annotated[
        str, Parsed(values.matching(r"auto|cpu|mps|cuda(:\d{1,2})?", "auto, cpu, mps, cuda or cuda:N"))
    ] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    activation_checkpointing: bool = False
    deterministic: bool = False
    fast_path: bool = True
    compile: bool | Auto = "auto"
    tf32: bool = True
    rollback: bool = True
    max_time: Annotated[str | None, Parsed(values.optional(values.duration))] = None
    stop_exit_code: Annotated[int, Parsed(values.exit_code)] = 0
    stall_after: Annotated[str, Parsed(values.duration)] = "5m"
    processes: Annotated[int | Auto, Parsed(values.whole(1, "auto"))] = "auto"
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    process_timeout: Annotated[str, Parsed(values.duration)] = "10m"


class CheckpointSettings(Section):
    every: Annotated[Cadence, _CADENCE] = "15m"
    keep: Annotated[int, Parsed(values.whole(1))] = 3
    milestones: Annotated[int | list[int] | None, Parsed(values.milestones)] = None
    background: bool = True
    remote: Annotated[str | None, Parsed(values.optional(values.url))] = None


class EvalSettings(Section):
    every: Annotated[Cadence, Parsed(values.cadence("auto", "off"))] = "auto"
    blocks: Annotated[int | Auto, Parsed(values.whole(0, "auto"))] = "auto"
    micro_batch: Annotated[int | None, Parsed(values.whole(1, None))] = None


class SampleSettings(Section):
    every: Annotated[Cadence, _CADENCE] = "15m"
    prompts: Annotated[list[str], Parsed(values.texts)] = []
    tokens: Annotated[int, Parsed(values.whole(1))] = 64


class LogSettings(Section):
    every: Annotated[Cadence, Parsed(values.cadence())] = 10


class NotifySettings(Section):
    command: Annotated[str | None, Parsed(values.optional(values.name))] = None


class Config(Section):
    run: Annotated[str, Parsed(values.path)]
    task: Literal["causal", "masked", "classify", "qa", "chat"] = "causal"
    seed: Annotated[int, Parsed(values.whole(0))] = 0
    model: ModelSettings
    data: DataSettings
    lora: LoraSettings = LoraSettings()
    unfreeze: UnfreezeSettings = UnfreezeSettings()
    train: TrainSettings = TrainSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    sample: SampleSettings = SampleSettings()
    log: LogSettings = LogSettings()
    notify: NotifySettings = NotifySettings()


def resolved_int(value: int | Auto | None) -> int:
    """The number that an `auto` or null setting has become."""
    assert isinstance(value, int), "used before it was settled"
    return value
