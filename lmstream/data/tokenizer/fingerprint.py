"""Identifies a tokenizer, by the ids that it gives and by how it prepares and splits text."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Fingerprint:
    """Two digests. Runs and portable shards of earlier releases hold only the first."""

    ids: str  # of the ids of some fixed texts, which cannot cover every script
    pipeline: str  # of the normalizer and the pre-tokenizer

    def __repr__(self) -> str:
        return repr(self.ids)  # as cache keys hold it; they cover the pipeline through the whole definition


def pipeline_digest(pretrained: Any) -> str:
    backend = getattr(pretrained, "backend_tokenizer", None)
    parts = () if backend is None else (backend.normalizer, backend.pre_tokenizer)
    steps = [step for part in parts if part is not None for step in _steps(json.loads(part.__getstate__()))]
    described = json.dumps([steps, bool(pretrained.split_special_tokens)], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _steps(part: dict[str, Any]) -> list[dict[str, Any]]:
    """Leaves out what may differ between library versions without changing an id, such as nesting."""
    if part["type"] == "Sequence":
        inner = part.get("normalizers") or part.get("pretokenizers") or []
        return [step for each in inner for step in _steps(each)]
    return [{name: value for name, value in part.items() if value is not None and name != "trim_offsets"}]
