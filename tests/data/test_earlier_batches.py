import shutil

from lmstream.data.loader import Position
from lmstream.engine.tasks.causal import CausalEncoder
from tests.kit import builder_for, stream_of
from tools import tiny


def test_an_earlier_batch_is_formed_again_only_if_that_tokenizes_nothing_more(spec, tmp_path):
    (corpus := tmp_path / "a.txt").write_text(tiny.prose(1500))
    encoder, cache = CausalEncoder(spec, 32, "pack"), tmp_path / "cache"
    plan = {"piece_bytes": 1000, "window_pieces": 2}

    def again(batch):
        with builder_for(corpus, encoder, cache, **plan) as builder:
            found = stream_of(builder).batch_if_at_hand(batch.start, 7, batch.end, ahead=batch.end)
        return found and found.digest

    batches = []
    with builder_for(corpus, encoder, cache, **plan) as builder:
        loader = stream_of(builder)
        while not batches or batches[-1].epoch < 1.3:
            batches.append(loader.batch_at(batches[-1].end if batches else Position(), 7))
    assert list(map(again, batches)) == [batch.digest for batch in batches]
    within_a_window = [batch.start.places[0][:2] == batch.end.places[0][:2] for batch in batches[1:]]
    assert set(within_a_window) == {True, False}
    for batch, is_within in zip(batches[1:], within_a_window, strict=True):
        shutil.rmtree(cache, ignore_errors=True)
        assert again(batch) == (batch.digest if is_within else None)
