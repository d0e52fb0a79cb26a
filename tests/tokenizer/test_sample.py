import pytest

from lmstream.base.errors import InputError
from lmstream.data.tokenizer.sample import DamagedSampleError, TokenSample

SAMPLE = TokenSample.of(["ab", "नम"], lambda text: list(map(ord, text)))


def test_the_first_difference_is_named_without_its_text():
    assert SAMPLE.first_difference(lambda text: list(map(ord, text))) is None
    as_bytes = SAMPLE.first_difference(str.encode)
    assert as_bytes == "token 1 of text 2 in the run's sample is 224, and was 2344"
    assert "token 2 of text 1 in the run's sample is missing" in SAMPLE.first_difference(lambda _: [97])
    assert "is 0, and was missing" in SAMPLE.first_difference(lambda _: [97, 98, 0])


def test_damage_is_never_taken_for_another_tokenizer(tmp_path):
    path = tmp_path / "token_sample.json"
    assert TokenSample.read(path) is None
    SAMPLE.write(path)
    whole = path.read_text()
    assert TokenSample.read(path).ids == [[97, 98], [2344, 2350]]
    for damaged in ("", "[]", '{"format": 1}', whole[:-9], whole.replace("2344", "2345")):
        path.write_text(damaged)
        with pytest.raises(DamagedSampleError, match=r"token_sample\.json is damaged"):
            TokenSample.read(path)
    path.write_text(whole.replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match="upgrade"):
        TokenSample.read(path)
