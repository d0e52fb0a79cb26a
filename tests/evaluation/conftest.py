import pytest

from lmstream.data.files import plan


@pytest.fixture
def small_pieces(monkeypatch):
    """Gives a tiny corpus several pieces and windows, as a real one has."""

    def set_sizes(piece_bytes, window_pieces):
        monkeypatch.setattr(plan.Plan.__init__, "__defaults__", (piece_bytes, window_pieces))
        monkeypatch.setattr(plan, "WINDOW_PIECES", window_pieces)

    return set_sizes
