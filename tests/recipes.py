"""Run by torchrun for `Bench.on_processes`: starting processes takes far longer than a tiny run does."""

import json
import os
from contextlib import nullcontext
from pathlib import Path

import lmstream
from tests.kit import SHORT_OF_MEMORY, room_for

codes = []
for settings in json.loads(Path("recipes.json").read_text()):
    config = lmstream.load_config(None, [each for each in settings if each != SHORT_OF_MEMORY])
    try:
        with room_for(400) if SHORT_OF_MEMORY in settings and os.environ["RANK"] == "1" else nullcontext():
            codes.append(lmstream.train(config)["exit_code"])
    except lmstream.LmstreamError as error:
        print(f"error: {error}")
        codes.append(error.exit_code)
Path(f"codes-{os.environ['RANK']}.json").write_text(json.dumps(codes))
