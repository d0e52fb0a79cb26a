"""The tables of tasks, optimizers, transforms, hooks, loggers and trackers. A new one is a file and a line.

Each is named by its import path, so that reading the settings does not import torch.
"""

from typing import NamedTuple


class OptimizerEntry(NamedTuple):
    """An optimizer's class, whether it can update FSDP's shards, and whether it reads Adam's settings."""

    path: str
    supports_fsdp: bool = False
    is_adam: bool = True


# The values of `task`. Each is a lmstream.engine.tasks.task.TaskKind.
TASKS = {
    "causal": "lmstream.engine.tasks.mixed:MIXED_CAUSAL",
    "masked": "lmstream.engine.tasks.masked:MASKED",
    "classify": "lmstream.engine.tasks.classify.task:CLASSIFY",
    "qa": "lmstream.engine.tasks.qa.task:QA",
    "chat": "lmstream.engine.tasks.mixed:MIXED_CHAT",
}

# The values of `train.optimizer`. Each is a subclass of lmstream.engine.optimizers.spec.OptimizerSpec.
OPTIMIZERS = {
    "adamw": OptimizerEntry("lmstream.engine.optimizers.adamw:AdamW", supports_fsdp=True),
    "adamw8bit": OptimizerEntry("lmstream.engine.optimizers.adamw8bit:AdamW8bit"),
    "adafactor": OptimizerEntry("lmstream.engine.optimizers.adafactor:Adafactor", is_adam=False),
    "muon": OptimizerEntry("lmstream.engine.optimizers.muon:Muon"),
    "apex": OptimizerEntry("lmstream.engine.optimizers.apex:ApexAdam"),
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
# lmstream.training.loop.hook.Hook. Checkpoints store a hook's state under its name, so that must not change.
HOOKS = {
    "following": "lmstream.training.hooks.small_hooks:Following",
    "interventions": "lmstream.training.hooks.interventions:Interventions",
    "logging": "lmstream.training.hooks.small_hooks:Logging",
    "evaluation": "lmstream.training.hooks.eval_runner:EvalRunner",
    "samples": "lmstream.training.hooks.sampling:Sampler",
    "unfreezing": "lmstream.training.hooks.small_hooks:Unfreezing",
    "callbacks": "lmstream.training.hooks.callbacks:Callbacks",
}

# Values of `log.to` that write files in the run. Each follows lmstream.run.metrics_log.MetricsLogger.
LOGGERS = {"tensorboard": "lmstream.run.tensorboard:TensorBoardLogger"}

# Values of `log.to` that send to a service. Each is a subclass of lmstream.run.trackers.tracker.Tracker.
TRACKERS = {
    "wandb": "lmstream.run.trackers.wandb:WandbTracker",
    "mlflow": "lmstream.run.trackers.mlflow:MlflowTracker",
}
