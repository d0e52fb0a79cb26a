"""What goes into a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lmstream.checkpoint.parts import Stateful, save_parts
from lmstream.model.blueprint import Blueprint
from lmstream.model.weights import write_model
from lmstream.run.journal import Journal
from lmstream.tasks.engine import Engine

_BYTES_A_PARAMETER = 12  # the weight and AdamW's two moments
_OTHER_BYTES = 1 << 18


def checkpoint_bytes(engine: Engine, blueprint: Blueprint) -> int:
    return (
        _BYTES_A_PARAMETER * engine.parameters + sum(map(len, blueprint.companions.values())) + _OTHER_BYTES
    )


@dataclass(frozen=True)
class Snapshot:
    engine: Engine
    blueprint: Blueprint
    base_dtype: str
    parts: Mapping[str, Stateful]
    journal: Journal

    @property
    def size(self) -> int:
        return checkpoint_bytes(self.engine, self.blueprint)

    def write(self, folder: Path, step: int) -> None:
        write_model(self.engine.model, self.blueprint, folder)
        facts = {"step": step, "base_dtype": self.base_dtype, "rollbacks": len(self.journal.rollbacks)}
        save_parts(folder, self.parts, facts)
