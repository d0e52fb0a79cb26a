"""`schema`: prints a JSON Schema of the settings file, for editors."""

from lmstream.base.config.reference import json_schema
from lmstream.base.formats import to_json


def schema() -> str:
    return to_json(json_schema(), indent=2)
