import json
import sys

import pytest

from tools.checks import device_check


@pytest.mark.long
def test_a_check_that_fails_is_reported_and_stops_no_other(tmp_path, monkeypatch):
    report = tmp_path / "report.json"
    monkeypatch.setattr(device_check, "SIDE_BY_SIDE", ["no_such_check"])
    monkeypatch.setattr(device_check, "ALONE", ["neighbour"])
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--device", "cpu", "--report", str(report)])
    assert device_check.main() == 1
    failed, later = json.loads(report.read_text())["checks"].values()
    assert failed["outcome"] == "failed"
    assert "no_such_check" in failed["output"]
    assert (later["outcome"], later["summary"]) == ("skipped", "it needs a GPU")
