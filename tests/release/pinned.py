"""What each release gave, as `tools/checks/pin_release.py` stored it.

Never edit the fixtures to make a test pass.
"""

import json
from pathlib import Path

from tools.checks.release_cases import RELEASES

FIXTURES = Path(__file__).with_name("fixtures")


def _read(name):
    return {each.commit: json.loads((FIXTURES / each.commit / name).read_text()) for each in RELEASES}


EXPECTED = _read("expected.json")
INTERFACES = _read("interface.json")
RELEASE_OF = {case: release for release in EXPECTED.values() for case in release["cases"]}
CASES = {case: release["cases"][case] for case, release in RELEASE_OF.items()}
OUTPUTS = [output for release in EXPECTED.values() for output in release["outputs"]]
EXPORTS = [export for release in EXPECTED.values() for export in release["exports"]]


def name_of(example):
    return f"{example['command'].split()[0]}-{example['case']}"
