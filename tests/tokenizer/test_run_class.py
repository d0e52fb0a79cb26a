"""A run's base model is found in its journal, even if a part of that is damaged."""

import json

from lmstream.base.run_directory import RunDirectory
from lmstream.data.tokenizer.run_class import base_model_type


def test_the_base_is_the_last_model_that_a_whole_line_of_the_journal_names(tmp_path):
    run = RunDirectory.at(tmp_path)
    assert base_model_type(run) is None
    lines = []
    for name in ("first", "moved", "torn"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"model_type": name}))
        lines.append(json.dumps({"step": 0, "settings": {"model.name": str(tmp_path / name)}}))
    run.journal.write_text("\n".join(lines)[:-1])
    assert base_model_type(run) == "moved"
