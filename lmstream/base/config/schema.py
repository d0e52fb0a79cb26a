"""Every setting, declared once: its type, parser, traits, default and meaning.

The checks on resume, `lmstream train --help`, `lmstream schema` and docs/reference/settings.md all come
from here. After a change, run `python -m tools.settings_page`.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict

from lmstream.base.config import conditions, registry, sources, values
from lmstream.base.config.sources import Sources
from lmstream.base.config.traits import Required, Tasks, Trait
from lmstream.base.config.values import parsed

Auto = Literal["auto"]
Cadence = int | str
if TYPE_CHECKING:
    TaskName = str
    OptimizerName = str
else:
    TaskName, OptimizerName = Literal[*registry.TASKS], Literal[*registry.OPTIMIZERS]

_SMALLEST_AUTO_BATCH = 8

_COUNT = parsed(values.whole(1))
_COUNT_OR_NULL = parsed(values.whole(1, None))
_COUNT_OR_AUTO = parsed(values.whole(1, "auto"))
_POSITIVE = parsed(values.number(lambda number: number > 0, "a number above 0"))
_NOT_NEGATIVE = parsed(values.number(lambda number: number >= 0, "a number from 0 up"))
_NOT_NEGATIVE_OR_NULL = parsed(values.number(lambda number: number >= 0, "a number from 0 up", None))
_NOT_NEGATIVE_OR_AUTO = parsed(values.number(lambda number: number >= 0, "a number from 0 up", "auto"))
_BELOW_ONE = parsed(values.number(lambda number: 0 <= number < 1, "from 0 to below 1"))
_REPLAY = parsed(values.number(lambda number: 0 <= number < 1, "from 0 to below 1", "auto"))
_RATE_OR_NULL = parsed(values.number(lambda number: 0 <= number < 1, "a rate from 0 to below 1", None))
_SHARE = parsed(values.number(lambda number: 0 < number < 1, "above 0 and below 1"))
_FRACTION = parsed(values.number(lambda number: 0 <= number <= 1, "from 0 to 1"))
_MASK_RATE = parsed(values.number(lambda number: 0 < number <= 1, "above 0, up to 1"))
_DEVICE = parsed(values.matching(r"auto|cpu|mps|cuda(:\d{1,2})?", "auto, cpu, mps, cuda or cuda:N"))
_CADENCE = parsed(values.cadence("off"))
_DURATION = parsed(values.duration)
_FIELD = parsed(values.field, str | int)
_TEXTS = parsed(values.texts, list[str | float] | str | None)
_FIELD_OR_NULL = parsed(values.optional(values.field), str | int | None)
_SOURCES = parsed(sources.parse, sources.Given)
_SOURCES_OR_NULL = parsed(values.optional(sources.parse), sources.Given | None)
_LABELS = parsed(values.labels, list[str | float | bool] | Literal["auto", "regression"])
_CPU_KERNELS = parsed(values.or_auto(values.some_of("onednn", "attention")), list[str] | str)
_DESTINATIONS = (*registry.LOGGERS, *registry.TRACKERS)

_MODEL = Trait.FIXED | Trait.EXPERIMENT
_BLOCKS = Trait.FIXED | Trait.EVAL_SET
_STAGES = Trait.MEMORY | Trait.EXPERIMENT
_WEIGHTS = Trait.AT_START | Trait.MEMORY | Trait.EXPERIMENT
_LENGTH = Trait.LENGTH | Trait.LIVE
_RECIPE = Trait.EXPERIMENT | Trait.LIVE
_SELECTION = Trait.SELECTION | _RECIPE
_PER_DEVICE = Trait.AUTO | Trait.HARDWARE | Trait.PROCESS
_CLASSIFY, _QA = Tasks(("classify",)), Tasks(("qa",))
_GENERATING = Tasks(("causal", "chat"))
_RUNNING_TEXT = Tasks(("causal", "masked"), warn_only=True)


class Section(BaseModel):
    """A group of settings. The string below each field is the setting's documentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ModelSettings(Section):
    """The model that training starts from."""

    name: Annotated[
        str,
        parsed(values.model_name),
        _MODEL,
        Required("a hub name or a model folder, as in model.name=openai-community/gpt2"),
    ]
    """A hub name or a folder. Any model that `transformers` loads without remote code will do."""
    tokenizer: Annotated[str | None, parsed(values.optional(values.tokenizer_name)), _MODEL] = None
    """A [tokenizer](../guides/new-language.md#training-a-tokenizer) to use in place of the model's own: a hub
    name, a folder, a `tokenizer.json` or a `.model` file."""
    embeddings: Annotated[Literal["transfer", "reuse", "random"], _MODEL] = "transfer"
    """How the embeddings for `model.tokenizer` are
    [initialized](../guides/new-language.md#vocabulary-transfer)."""
    add_tokens: Annotated[list[str], parsed(values.tokens, list[str] | str | None), _MODEL] = []
    """[New tokens](../guides/chat.md#new-tokens) for the vocabulary, such as `[<think>, </think>]`."""
    context: Annotated[int | None, parsed(values.whole(2, None)), _MODEL] = None
    """Stretches the model's rotary positions to this many tokens, which must be more than its own limit.
    Exports record it."""
    from_scratch: Annotated[bool, _MODEL] = False
    """Takes only the architecture from `model.name`, and starts from random weights."""
    dropout: Annotated[float | None, _RATE_OR_NULL, _MODEL] = None
    """Replaces every dropout rate of the model during training. Exports keep the base model's rates."""
    chats: Annotated[bool | Auto, Trait.FIXED | Trait.AUTO, Tasks(("causal", "chat"), warn_only=True)] = (
        "auto"
    )
    """Whether the base model chats. `auto` tests it, as many a model that cannot has a chat template."""


class LoraSettings(Section):
    """Low-rank adapters, trained in place of the model's weights."""

    rank: Annotated[int | None, _COUNT_OR_NULL, _MODEL] = None
    """Trains [LoRA](../guides/choosing-settings.md#lora) adapters of this rank, and freezes the model's
    weights."""
    expert_rank: Annotated[int | Auto | None, parsed(values.whole(0, "auto", None)), _MODEL] = "auto"
    """The rank for each of a layer's [experts](../guides/large-models.md#mixture-of-experts). `auto` is lower
    than `rank`. `0` adapts no expert, and `null` also keeps them out of 4 bits."""
    alpha: Annotated[float, _POSITIVE, _MODEL] = 16.0
    """An adapter's output is multiplied by `alpha`, divided by its rank."""
    dropout: Annotated[float, _BELOW_ONE, _MODEL] = 0.0
    """The dropout rate on the adapters' input."""
    targets: Annotated[list[str], _TEXTS, _MODEL] = []
    """The modules to adapt, such as `[q_proj, v_proj]`. An empty list means every matrix in the layers."""
    base: Annotated[Literal["auto", "fp32", "bf16", "fp16", "nf4"], _WEIGHTS | Trait.AUTO] = "auto"
    """How the [frozen weights](../guides/large-models.md#saving-memory) are held. `auto` is
    `train.precision`, and `nf4` is 4 bits."""


class UnfreezeSettings(Section):
    """Training only the outer layers at first."""

    at: Annotated[int | list[int] | Literal["plateau"] | None, parsed(values.unfreezing), _STAGES] = None
    """When to [unfreeze](../guides/choosing-settings.md#gradual-unfreezing) more layers: every so many steps,
    at a list of steps, or at each `plateau`."""
    layers: Annotated[list[int], parsed(values.rising), _STAGES] = []
    """How many layers at each end each stage trains. An empty list means 1, 2, 4 and so on, up to all."""
    min_gain: Annotated[float, _BELOW_ONE, _STAGES] = 0.01
    """An evaluation that lowers the loss by less than this fraction counts as a plateau."""
    level: Annotated[int | None, parsed(values.whole(0, None)), _STAGES] = None
    """One stage for the whole run, numbered like ru_transformers' `--unfreeze_level`."""


class DataSettings(Section):
    """The corpus, and how it becomes blocks of tokens."""

    train: Annotated[
        Sources, _SOURCES, Trait.MOVABLE, Required("a file, folder or glob, as in data.train=corpus/")
    ]
    """The [training data](../guides/corpus.md): a file, folder, glob or URL; a list of them; or a list of
    [weighted sources](../guides/corpus.md#mixing-sources), each of documents or of conversations. `lmstream
    set` can change the weights of a live run."""
    eval: Annotated[Sources | None, _SOURCES_OR_NULL, Trait.MOVABLE | Trait.EVAL_SET] = None
    """The evaluation data, in the same forms. Training leaves its text out. With `null`, blocks are held out
    of `data.train`."""
    follow: Annotated[bool, Trait.AT_START] = False
    """Takes in [files that arrive](../guides/corpus.md#a-corpus-that-grows) during the run, and waits for
    more when all text is used."""
    replay: Annotated[float | Auto, _REPLAY, _MODEL | Trait.AUTO, Tasks(("causal", "chat"), off=0)] = "auto"
    """The share of the blocks that [the base model wrote](../guides/choosing-settings.md#forgetting), which
    limits forgetting. `auto` is an eighth when a chat model trains on documents alone, and otherwise 0."""
    replay_tokens: Annotated[int | Auto, _COUNT_OR_AUTO, Trait.FIXED, _GENERATING] = "auto"
    """A fixed size for the pool of `data.replay`. With `auto`, the pool
    [grows](../guides/choosing-settings.md#forgetting) with the run."""
    text_field: Annotated[str, _FIELD, _BLOCKS, Tasks(("causal", "masked", "classify", "chat"))] = "text"
    """The field or column that holds a record's text. `a.b` names a nested field. `classify` also takes a
    column's number, from 0."""
    template: Annotated[
        str | None, parsed(values.optional(conditions.parse_template)), _BLOCKS, Tasks(("causal", "masked"))
    ] = None
    """Makes [one text from several fields](../guides/corpus.md#what-counts-as-a-text), such as
    `{title}\\n\\n{body}`."""
    exclude: Annotated[
        list[str], parsed(conditions.parse_patterns, list[str] | str | None), _SELECTION | Trait.EVAL_SET
    ] = []
    """[Patterns of files](../guides/corpus.md#training-on-a-part) to leave out, such as
    `[drafts, "*.pdf"]`."""
    where: Annotated[
        dict[str, str | list[str]],
        parsed(conditions.parse_where, dict[str, Any] | None),
        _SELECTION | Trait.EVAL_SET,
    ] = {}
    """Keeps only [records whose fields match](../guides/corpus.md#training-on-a-part), such as
    `{lang: ru, score: ">=0.8"}`."""
    language: Annotated[
        list[str] | None, parsed(conditions.parse_languages, list[str] | str | None), _BLOCKS
    ] = None
    """Keeps only texts [in these languages](../guides/corpus.md#training-on-a-part), such as `ru` or
    `[ru, uk]`."""
    drop: Annotated[str | None, parsed(values.optional(values.path)), _SELECTION] = None
    """A list of texts to leave out, from [`lmstream dedup`](../guides/corpus.md#removing-copies)."""
    pair_field: Annotated[str | None, _FIELD_OR_NULL, _BLOCKS, _CLASSIFY] = None
    """The field or column that holds the second text of a pair."""
    label_field: Annotated[str, _FIELD, _BLOCKS, _CLASSIFY] = "label"
    """The field or column that holds the label."""
    labels: Annotated[list[str] | Literal["auto", "regression"], _LABELS, _BLOCKS | Trait.AUTO, _CLASSIFY] = (
        "auto"
    )
    """The [labels](../guides/classification-and-questions.md#labels) in the order of the head's outputs, or
    `regression`."""
    overlap: Annotated[int | None, parsed(values.whole(0, None)), _BLOCKS, _QA] = None
    """How many tokens neighbouring excerpts of a context share. `null` is 128, or a third of a block if that
    is less."""
    unanswerable: Annotated[bool | Auto, Trait.FIXED | Trait.AUTO, _QA] = "auto"
    """Whether the model may predict "no answer". `auto` allows it if the corpus has such questions."""
    chat_template: Annotated[
        str | None, parsed(values.optional(values.template)), _BLOCKS, Tasks(("chat",))
    ] = None
    """A Jinja template, or a file that holds one, to use in place of the model's own."""
    isolate_texts: Annotated[bool, Trait.FIXED, _GENERATING] = False
    """Texts that share a block [do not attend to each other](../guides/chat.md#blocks-and-packing). `chat`
    always does this."""
    split: Annotated[Literal["file", "paragraph", "line"], _BLOCKS, _RUNNING_TEXT] = "file"
    """What counts as one text in a plain text file."""
    encoding: Annotated[str | None, parsed(values.optional(values.encoding)), _BLOCKS] = None
    """The encoding of files that are not UTF-8 and have no byte-order mark, such as `cp1251` or `utf-16-le`.
    `resume --replan` may change it."""
    max_bad_fraction: Annotated[float, _FRACTION] = 0.05
    """The run stops if more than this fraction of the texts are [bad](../guides/corpus.md#rejected-texts)."""
    block_size: Annotated[int | None, parsed(values.whole(2, None)), _BLOCKS | _MODEL | Trait.AUTO] = None
    """Tokens per block. `null` is `model.context` if that is set, and otherwise 1,024 (512 for `classify`,
    384 for `qa`), or the model's limit if that is lower. For `chat` it
    [follows the data](../guides/chat.md#blocks-and-packing)."""
    short_texts: Annotated[Literal["reject", "pack"], _BLOCKS, _RUNNING_TEXT] = "reject"
    """What to do with texts that are shorter than a block. `pack` joins them, and so keeps them."""
    packing: Annotated[Literal["cut", "whole"], _BLOCKS, _GENERATING] = "cut"
    """`cut` joins texts and cuts them into full blocks. `whole` never cuts a text that fits a block, keeps
    short texts, and keeps texts from attending to each other."""
    fim: Annotated[float, _FRACTION, _BLOCKS, _GENERATING] = 0.0
    """The share of the texts rearranged for filling in the middle. It implies `data.packing=whole`."""
    mask_rate: Annotated[float, _MASK_RATE, Trait.FIXED, Tasks(("masked",), warn_only=True)] = 0.15
    """The fraction of tokens to predict."""
    cache: Annotated[str | None, parsed(values.optional(values.path))] = None
    """The folder of the shard cache. `null` is `$XDG_CACHE_HOME/lmstream`, or `~/.cache/lmstream`."""
    cache_size: Annotated[str, parsed(values.size, str | int)] = "50GB"
    """The size limit of the shard cache."""

    @property
    def replay_share(self) -> float:
        """`replay`, which is 0 for as long as it is `auto`."""
        return 0.0 if self.replay == "auto" else self.replay


class TrainSettings(Section):
    """The run's length, the optimizer, and the devices."""

    epochs: Annotated[float | Literal["inf"], parsed(values.epochs), _LENGTH] = 1.0
    """The run's length, unless `train.steps` or `train.tokens` is set. It may be a fraction, or `inf` for a
    run with [no fixed end](../guides/long-runs.md#runs-with-no-fixed-end)."""
    steps: Annotated[int | None, _COUNT_OR_NULL, _LENGTH] = None
    """The run's length in optimizer steps."""
    tokens: Annotated[int | None, _COUNT_OR_NULL, _LENGTH] = None
    """The run's length in tokens. If `train.steps` is set too, the run ends at whichever comes first."""
    batch_size: Annotated[int | Auto, _COUNT_OR_AUTO, Trait.AUTO | Trait.MEMORY | Trait.EXPERIMENT] = "auto"
    """Blocks per optimizer step, over all processes. `auto` is 8, or one for each process if the run begins
    with more."""
    micro_batch: Annotated[int | Auto, _COUNT_OR_AUTO, _PER_DEVICE | Trait.LIVE] = "auto"
    """Blocks per forward pass. Gradients are
    [accumulated](../guides/choosing-settings.md#length-and-batch-size) over the passes."""
    lr: Annotated[float | Auto, _NOT_NEGATIVE_OR_AUTO, Trait.AUTO | _RECIPE] = "auto"
    """The peak learning rate. `auto` suits
    [the model's size and what is trained](../guides/choosing-settings.md#the-learning-rate)."""
    min_lr: Annotated[float, _NOT_NEGATIVE, _RECIPE] = 0.0
    """The learning rate that the schedule ends at."""
    optimizer: Annotated[OptimizerName, _WEIGHTS] = "adamw"
    """The optimizer. `adamw8bit` and `adafactor` need
    [less memory](../guides/large-models.md#saving-memory), and `muon` may need
    [fewer steps](../guides/choosing-settings.md#muon)."""
    weights: Annotated[Literal["fp32", "bf16"], _WEIGHTS] = "fp32"
    """The dtype of the weights and gradients in full training. `bf16` rounds each update
    [stochastically](../guides/large-models.md#saving-memory)."""
    betas: Annotated[list[float], parsed(values.betas), Trait.AT_START | Trait.EXPERIMENT] = [0.9, 0.999]
    """Adam's two betas, which Adafactor does not use."""
    epsilon: Annotated[float, _POSITIVE, Trait.AT_START | Trait.EXPERIMENT] = 1e-8
    """Adam's epsilon, which Adafactor does not use."""
    schedule: Annotated[Literal["cosine", "linear", "constant", "wsd"], _RECIPE] = "cosine"
    """The learning-rate schedule. `cosine` and `linear` fall to `train.min_lr` over the whole run. `wsd`
    holds the rate, and [cools down](../guides/long-runs.md#runs-with-no-fixed-end) at the end."""
    cooldown: Annotated[float, _SHARE, _RECIPE] = 0.1
    """The share of the run that the cool-down takes, under `wsd` and after `lmstream finish`."""
    patience: Annotated[int | None, _COUNT_OR_NULL, _RECIPE] = None
    """The run [cools down and ends](../guides/long-runs.md#runs-with-no-fixed-end) after this many
    evaluations without a new lowest loss."""
    warmup_steps: Annotated[int | Auto, parsed(values.whole(0, "auto")), Trait.AUTO | _RECIPE] = "auto"
    """Steps of linear warm-up. `auto` is 5% of the expected steps (of one epoch, in a run with no fixed
    end), up to 500."""
    weight_decay: Annotated[float, _NOT_NEGATIVE, _RECIPE] = 0.01
    """Weight decay, which is not applied to biases and norms."""
    clip_norm: Annotated[float | None, _NOT_NEGATIVE_OR_NULL, _RECIPE] = 1.0
    """The largest gradient norm. `0` or `null` turns clipping off."""
    device: Annotated[str, _DEVICE, _PER_DEVICE | Trait.AT_START] = "auto"
    """`cpu`, `mps`, `cuda` or `cuda:N`. `auto` tries CUDA, then MPS, then the CPU."""
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"], _PER_DEVICE | Trait.AT_START | Trait.MEMORY
    ] = "auto"
    """The precision of autocast. `auto` is bf16 where that is native and suits the model, else fp16 on a GPU
    and fp32 on a CPU."""
    activation_checkpointing: Annotated[bool, Trait.LIVE] = False
    """Recomputes activations in the backward pass. That saves memory, and takes about a third more time."""
    offload: Annotated[
        list[str], parsed(values.some_of("activations", "optimizer"), list[str] | str), Trait.MEMORY
    ] = []
    """What a GPU keeps [in main memory](../guides/large-models.md#saving-memory): `activations`, which it
    then checkpoints too, or the gradients and the `optimizer`'s state."""
    deterministic: Annotated[bool, Trait.AT_START] = False
    """Uses torch's deterministic algorithms. They are slower, but exact resume on CUDA needs them."""
    fast_path: Annotated[bool, Trait.AT_START | Trait.MEMORY] = True
    """Uses [faster code for the step](../guides/large-models.md#speed). `false` runs the model just as
    `transformers` does."""
    cpu_kernels: Annotated[list[str] | Auto, _CPU_KERNELS, _PER_DEVICE | Trait.AT_START] = "auto"
    """Which of `onednn` and `attention` [replace torch's kernels](../guides/large-models.md#speed) on a CPU.
    `auto` times them once for each machine."""
    compile: Annotated[bool | Auto, Trait.AT_START | Trait.AUTO] = "auto"
    """Runs each layer through `torch.compile`, which needs a compiler and slows the first step. `auto` does
    so for [long runs on recent GPUs](../guides/large-models.md#speed)."""
    tf32: Annotated[bool, Trait.AT_START] = True
    """Lets CUDA multiply fp32 matrices in TF32."""
    router_loss: Annotated[bool | None, Trait.EXPERIMENT] = True
    """Adds the [router loss](../guides/large-models.md#mixture-of-experts) of a mixture-of-experts model.
    With `false` or `null`, it is added only if the model's config has `output_router_logits`."""
    rollback: Annotated[bool, Trait.LIVE] = True
    """Goes back to a healthy checkpoint after a [divergence](../guides/long-runs.md#divergence). `false` only
    warns."""
    max_time: Annotated[str | None, parsed(values.optional(values.duration)), Trait.PROCESS] = None
    """The run saves and stops after this duration, counted from each start."""
    stop_exit_code: Annotated[int, parsed(values.exit_code), Trait.PROCESS] = 0
    """The exit code after `train.max_time`, SIGTERM or SIGHUP, so that a scheduler can requeue the job."""
    stall_after: Annotated[str, _DURATION, Trait.PROCESS] = "5m"
    """How long without progress counts as a stall. A run also waits this long for
    [another program to leave the GPU](../guides/long-runs.md#what-a-run-survives)."""
    processes: Annotated[int | Auto, _COUNT_OR_AUTO, _PER_DEVICE | Trait.AT_START] = "auto"
    """How many [processes](../guides/large-models.md#several-gpus) to start on this machine. `auto` is one
    for each GPU."""
    parallel: Annotated[Literal["auto", "ddp", "fsdp"], _PER_DEVICE | Trait.AT_START | Trait.MEMORY] = "auto"
    """How several processes share the model. `auto` uses FSDP only if the model does not fit otherwise."""
    process_timeout: Annotated[str, _DURATION, Trait.PROCESS] = "10m"
    """How long the other processes wait for one that hangs, before the job ends."""

    def batch_size_on(self, processes: int) -> int:
        """`batch_size`, or what its `auto` becomes on so many processes."""
        return max(_SMALLEST_AUTO_BATCH, processes) if self.batch_size == "auto" else self.batch_size


class CheckpointSettings(Section):
    """When checkpoints are saved, and which are kept."""

    every: Annotated[Cadence, _CADENCE, Trait.LIVE] = "15m"
    """The cadence of saves. The run also saves when it stops, when it ends, and at a new best evaluation."""
    keep: Annotated[int, _COUNT, Trait.LIVE] = 3
    """How many of the newest checkpoints are [kept](run-directory.md#checkpoints)."""
    milestones: Annotated[int | list[int] | None, parsed(values.milestones), Trait.LIVE] = None
    """Checkpoints that are never deleted: one every so many steps (`10000`), or a list of steps."""
    export: Annotated[Literal["auto", "last", "best"], Trait.LIVE] = "auto"
    """[Which checkpoint](../guides/evaluating-and-exporting.md#which-step-a-run-exports) a finished run
    writes to `model/`. `auto` is the last, unless that is clearly worse than the best."""
    background: bool = True
    """Training continues while a copy of the state is [written](run-directory.md#checkpoints)."""
    remote: Annotated[str | None, parsed(values.optional(values.url))] = None
    """A folder or URL that [mirrors the run](../guides/long-runs.md#machines-that-vanish). A missing run is
    restored from it."""


class EvalSettings(Section):
    """Evaluation during training."""

    every: Annotated[Cadence, parsed(values.cadence("auto", "off")), Trait.LIVE] = "auto"
    """The cadence of evaluations. `auto` keeps them under 5% of the time. `off` means none at all."""
    blocks: Annotated[int | Auto, parsed(values.whole(0, "auto")), _BLOCKS | Trait.AUTO] = "auto"
    """The size of each evaluation set. `auto` is 256 on a GPU and 32 on a CPU; 16 times as many for
    `classify`, and 4 times as many questions for `qa`. With `auto`, the last evaluation scores all of a
    small `data.eval`. `0` holds nothing out."""
    micro_batch: Annotated[int | None, _COUNT_OR_NULL, Trait.LIVE] = None
    """Blocks per forward pass in an evaluation. `null` is `train.micro_batch`."""
    retain: Annotated[
        str | list[str],
        parsed(values.retain, list[str] | str | bool | None),
        Trait.FIXED,
        Tasks(("causal", "chat"), warn_only=True),
    ] = "auto"
    """General text on which each evaluation [measures forgetting](../guides/choosing-settings.md#forgetting):
    a corpus, `off`, or `auto` for a small set that needs no files."""
    quiz: Annotated[str | None, parsed(values.optional(values.path)), Trait.MOVABLE, _GENERATING] = None
    """A file of questions with reference answers, which each evaluation asks the model."""


class SampleSettings(Section):
    """Text samples during training."""

    every: Annotated[Cadence, _CADENCE, Trait.LIVE] = "15m"
    """The cadence of samples. `off` means none at all."""
    prompts: Annotated[list[str], _TEXTS, Trait.LIVE] = []
    """Texts to continue, or [records to predict for](../guides/classification-and-questions.md#predicting).
    An empty list takes a few from the evaluation set."""
    tokens: Annotated[int, _COUNT, Trait.LIVE, Tasks(("causal", "chat"), warn_only=True)] = 64
    """The most tokens to generate per sample."""


class LogSettings(Section):
    """Training metrics."""

    every: Annotated[Cadence, parsed(values.cadence()), Trait.LIVE] = 10
    """The cadence of records in `metrics.jsonl`, TensorBoard and the log. It cannot be `off`. A record has
    the interval's mean and highest loss: `loss_mean`, `loss_max` and `loss_max_step`."""
    to: Annotated[list[str], parsed(values.some_of(*_DESTINATIONS), list[str] | str)] = ["tensorboard"]
    """Where metrics go, beside `metrics.jsonl`: any of `tensorboard`, and the
    [trackers](../guides/long-runs.md#trackers) `wandb` and `mlflow`."""


class NotifySettings(Section):
    """Alerts for a run that nobody watches."""

    command: Annotated[str | None, parsed(values.optional(values.name))] = None
    """A shell command that receives [alerts](../guides/long-runs.md#alerts)."""


class Config(Section):
    """All the settings of a run. `lmstream.load_config` makes one from a YAML file and overrides."""

    run: Annotated[str, parsed(values.path)]
    """The run directory. The default is `runs/NAME`, after the settings file or else after the model."""
    task: Annotated[TaskName, _BLOCKS | _MODEL] = "causal"
    """What the model learns. See [classify](../guides/classification-and-questions.md#classification),
    [qa](../guides/classification-and-questions.md#questions) and [chat](../guides/chat.md)."""
    seed: Annotated[int, parsed(values.whole(0)), _BLOCKS | _MODEL] = 0
    """Decides the order of the blocks, the held-out blocks and dropout."""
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

    @property
    def replays_conversations(self) -> bool:
        """Whether the text of data.replay is conversations, which keep a chat model one."""
        return self.model.chats is True and self.data.replay_share > 0 and not self.has_conversations

    @property
    def has_conversations(self) -> bool:
        """Whether a source of data.train holds conversations. A start finds out what each holds."""
        return sources.CONVERSATIONS in sources.kinds_in(self.task, self.data.train)

    @property
    def is_endless(self) -> bool:
        """Whether the run goes on until it is told to finish."""
        train = self.train
        return not (train.steps or train.tokens) and (train.epochs == "inf" or self.data.follow)
