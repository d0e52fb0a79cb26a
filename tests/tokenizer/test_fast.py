import pytest
import tokenizers

from lmstream.data.tokenizer.fast import Encoded, FastEncoder
from tools import tiny

pytest.importorskip("gigatoken", reason="has no wheel for this platform")

TEXTS = [tiny.prose(3000), "", f"a{tiny.END}b  語 🙂\n\n\t", tiny.prose(50, letters=tiny.CYRILLIC)]


def reference_of(backend):
    return lambda texts: [each.ids for each in backend.encode_batch(list(texts), add_special_tokens=False)]


def test_the_fast_path_is_taken_and_gives_the_ids_of_tokenizers():
    backend = tiny.byte_level_tokenizer().backend_tokenizer
    fast, expected = (
        FastEncoder(backend.to_str(), reference_of(backend)).encode(TEXTS, ["a b"]),
        reference_of(backend)(TEXTS),
    )
    assert [each.tolist() for each in fast] == [each.tolist() for each in Encoded.of(expected)]


def test_a_mismatch_in_one_piece_declines_that_piece_alone():
    backend = tiny.byte_level_tokenizer().backend_tokenizer
    definition = backend.to_str()
    backend.normalizer = tokenizers.normalizers.Replace("語", "x")
    encoder = FastEncoder(definition, reference_of(backend))
    assert encoder.encode(TEXTS, ["a b"]) is None
    assert encoder.encode(TEXTS[:1], ["a b"]) is not None


def test_a_tokenizer_that_it_cannot_load_is_declined():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "a": 1}))
    assert FastEncoder(backend.to_str(), reference_of(backend)).encode(["a"], ["a"]) is None
