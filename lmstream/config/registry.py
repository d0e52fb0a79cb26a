"""The tables of tasks, optimizers, transforms, hooks, loggers and trackers. A new one is a file and a line.

Each is named by its import path, so that reading the settings does not import torch.
"""

from typing import NamedTuple


class OptimizerEntry(NamedTuple):
    """An optimizer's class, whether it can update FSDP's shards, and whether it reads Adam's settings."""

    path: str
    supports_fsdp: bool = False
    is_adam: bool = True


# The values of `task`. Each is a lmstream.tasks.task.TaskKind.
TASKS = {
    "causal": "lmstream.tasks.causal:CAUSAL",
    "masked": "lmstream.tasks.masked:MASKED",
    "classify": "lmstream.tasks.classify:CLASSIFY",
    "qa": "lmstream.tasks.qa:QA",
    "chat": "lmstream.tasks.chat:CHAT",
}

# The values of `train.optimizer`. Each is a subclass of lmstream.optimizers.spec.OptimizerSpec.
OPTIMIZERS = {
    "adamw": OptimizerEntry("lmstream.optimizers.adamw:AdamW", supports_fsdp=True),
    "adamw8bit": OptimizerEntry("lmstream.optimizers.adamw8bit:AdamW8bit"),
    "adafactor": OptimizerEntry("lmstream.optimizers.adafactor:Adafactor", is_adam=False),
    "apex": OptimizerEntry("lmstream.optimizers.apex:ApexAdam"),
}

# What is done to a loaded model, in this order, for training, evaluation and the planner alike.
# Each is a subclass of lmstream.engine.model_transform.ModelTransform.
MODEL_TRANSFORMS = [
    "lmstream.engine.transforms:FitVocabulary",
    "lmstream.engine.transforms:AddAdapters",
    "lmstream.engine.transforms:FreezeLayers",
    "lmstream.engine.transforms:PlaceWeights",
    "lmstream.engine.transforms:FastLayers",
]

# The features of the training loop, in the order in which it calls them. Each is a subclass of
# lmstream.training.hook.Hook. Checkpoints store a hook's state under its name, so that must not change.
HOOKS = {
    "following": "lmstream.training.small_hooks:Following",
    "interventions": "lmstream.training.interventions:Interventions",
    "logging": "lmstream.training.small_hooks:Logging",
    "evaluation": "lmstream.training.eval_runner:EvalRunner",
    "samples": "lmstream.training.sampling:Sampler",
    "unfreezing": "lmstream.training.small_hooks:Unfreezing",
    "callbacks": "lmstream.training.callbacks:Callbacks",
}

# Values of `log.to` that write files in the run. Each follows lmstream.run.metrics_log.MetricsLogger.
LOGGERS = {"tensorboard": "lmstream.run.tensorboard:TensorBoardLogger"}

# Values of `log.to` that send to a service. Each is a subclass of lmstream.trackers.tracker.Tracker.
TRACKERS = {
    "wandb": "lmstream.trackers.wandb:WandbTracker",
    "mlflow": "lmstream.trackers.mlflow:MlflowTracker",
}
