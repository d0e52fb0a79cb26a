"""Scores a loaded model with lm-evaluation-harness."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from lmstream.base import phrases
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.retries import is_outage
from lmstream.engine.engine import Engine

Scores = dict[str, dict[str, float]]  # by task, and then by metric


@dataclass(frozen=True)
class Harness:
    """Some of the harness's tasks, with the options that decide their scores."""

    tasks: Sequence[str]  # names, or the paths of YAML files
    include_path: Path | None = None
    limit: int | None = None
    fewshot: int | None = None
    chat_template: bool = False

    def find_tasks(self) -> Any:
        """Returns the harness's index of tasks. Call it before loading a model, to report a typo at once."""
        if self.include_path and not self.include_path.is_dir():
            raise InputError(
                f"--include-path {self.include_path} is not a folder", "name the folder of the YAML files"
            )
        names = [task for task in self.tasks if not Path(task).is_file()]
        path = self.include_path and str(self.include_path)
        # Indexing the harness's own thousands of tasks takes seconds.
        manager = TaskManager(include_path=path, include_defaults=False)
        if not set(names) <= set(manager.all_tasks):
            manager = TaskManager(include_path=path)
        if unknown := [name for name in names if name not in manager.all_tasks]:
            raise InputError(
                f"lm-evaluation-harness has no task {phrases.listing(unknown)}",
                "`lm-eval ls tasks` lists them; for one of your own, give its YAML file or --include-path",
            )
        return manager

    def score(self, engine: Engine, manager: Any, batch_size: int) -> Scores:
        try:
            with redirect_stdout(sys.stderr), engine.inference():
                model = HFLM(
                    engine.model, tokenizer=engine.task.spec.tokenizer.pretrained, batch_size=batch_size
                )
                results = lm_eval.simple_evaluate(
                    model,
                    tasks=list(self.tasks),
                    task_manager=manager,
                    limit=self.limit,
                    num_fewshot=self.fewshot,
                    apply_chat_template=self.chat_template,
                    log_samples=False,
                )["results"]
        except Exception as error:  # a task runs its own templates and loaders
            cause = f"lm-evaluation-harness failed: {phrases.first_line(error)}"
            if is_outage(error):
                raise LmstreamError(cause, "most tasks download their data: check the network") from error
            raise InputError(
                cause, "check the task's definition and data; eval.micro_batch sets the batch size"
            ) from error
        return {
            task: {
                name.removesuffix(",none"): float(value)
                for name, value in figures.items()
                if "," in name and isinstance(value, int | float)
            }
            for task, figures in results.items()
        }
