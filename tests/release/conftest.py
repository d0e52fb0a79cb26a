import shutil
import tarfile

import pytest

from tests.release.pinned import EXPECTED, FIXTURES, RELEASE_OF

# Checkpoints are under checksums, so they stay byte for byte as the release wrote them.
HOLD_PATHS = ("run.json", "journal.jsonl", "config.yaml", "status.json")


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    for commit in EXPECTED:
        with tarfile.open(FIXTURES / commit / "written.tar.xz") as archive:
            archive.extractall(folder / commit, filter="data")
    return folder


@pytest.fixture
def released(bench, written, monkeypatch):
    """Enters a copy of a case's folder, as if the release had run there. Returns the run directory."""

    def enter(case, with_base_models=False):
        release = RELEASE_OF[case]
        folder = shutil.copytree(written / release["commit"] / case, bench.folder / case)
        if with_base_models:
            shutil.copytree(written / release["commit"] / "models", bench.folder / "models")
        for path in folder.glob("*/*"):
            if path.name in HOLD_PATHS:
                path.write_text(path.read_text().replace(release["made_in"], str(bench.folder)))
        monkeypatch.chdir(folder)
        return folder / "run"

    return enter
