"""Run by torchrun for `Bench.on_processes`: starting processes takes far longer than a tiny run does."""

import json
import os
from pathlib import Path

import lmstream

codes = []
for settings in json.loads(Path("recipes.json").read_text()):
    try:
        codes.append(lmstream.train(lmstream.load_config(None, settings))["exit_code"])
    except lmstream.LmstreamError as error:
        print(f"error: {error}")
        codes.append(error.exit_code)
Path(f"codes-{os.environ['RANK']}.json").write_text(json.dumps(codes))
