import json
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import sentencepiece
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from lmstream.base.errors import InputError
from lmstream.data.texts.records import Text
from lmstream.data.tokenizer.files import write_files
from lmstream.data.tokenizer.load import NoTokenizerError, load_tokenizer
from lmstream.data.tokenizer.tokenizer import Tokenizer
from tests.tokenizer import foreign
from tools import tiny

REFERENCES = Path(__file__).parents[3] / "shared/data"
ODDITIES = [
    *" \n\t\r.,-(«1²▁й語🙂ﬁ\xa0",
    "и\u0306",
    "  ",
    "<s>",
    "<unk>",
    "<EOS>",
    "<|n|>",
    "<0x41>",
    "<sep>",
]
TEXTS = st.lists(
    st.sampled_from(foreign.TEXT.split()[::20]) | st.sampled_from([*ODDITIES, *"абвг"]) | st.just(" ")
).map("".join)
LIKE_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


@cache
def loaded_from(content, name="a.model", prefix=""):
    with TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(content)
        return load_tokenizer(f"{prefix}{path}")


def plainly_loaded(loaded, folder, model_type="gpt2"):
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    write_files(loaded.files_for_model_type(model_type), folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", ["yt", "m50"])
def test_the_tokenizers_of_ru_transformers_give_the_reference_ids(name, tmp_path):
    if not REFERENCES.is_dir():
        pytest.skip(f"needs the reference files in {REFERENCES}")
    cases = list(map(json.loads, (REFERENCES / "tokenizer-reference.jsonl").read_bytes().splitlines()))
    write_files(load_tokenizer(str(REFERENCES / f"{name}.model")).files, tmp_path)
    plain = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [plain.encode(case["text"]) for case in cases] == [case[name] for case in cases]
    ids, _ = Tokenizer(plain, plain.eos_token_id).encode([Text("a", case["text"]) for case in cases])
    assert ids.tolist() == [token for case in cases for token in case[name]]
    verse = "— Кто-то (там) сказал: «да».\n\nИ всё.\n"
    assert plain.decode(plain.encode(verse)) == verse


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True, "add_dummy_prefix": False},
        {"user_defined_symbols": "<sep>,ﬁ"},
        {"treat_whitespace_as_suffix": True},
        {"model_type": "char"},
        {"model_type": "bpe", "user_defined_symbols": "<sep>", "split_by_whitespace": False},
        LIKE_LLAMA,
    ],
    ids=str,
)
@given(text=TEXTS)
def test_a_sentencepiece_file_encodes_as_that_library_does(options, text):
    content = foreign.sentencepiece_model(**options)
    expected = sentencepiece.SentencePieceProcessor(model_proto=content).encode(text)
    # Sorted: two orders of the same pieces have the same score, and rounding decides between them.
    assert sorted(loaded_from(content).pretrained.encode(text)) == sorted(expected)


@given(TEXTS)
def test_a_youtokentome_file_encodes_as_that_library_does(text):
    reference = foreign.youtokentome(knows_line_breaks=False)
    assert loaded_from(reference.file).pretrained.encode(text) == reference.encode(text)


@pytest.mark.parametrize(
    ("knows_line_breaks", "name", "prefix"),
    [(True, "a.model", ""), (False, "encoder.model", ""), (False, "a.model", "ru_transformers:")],
)
@given(text=TEXTS)
@example(text="аб,вг\n\n(да)")
def test_yt_encoder_is_followed_where_the_file_or_its_name_asks(knows_line_breaks, name, prefix, text):
    reference = foreign.youtokentome(knows_line_breaks)
    expected = reference.encode(foreign.spaced_as_in_ru_transformers(text).replace("\n", " <|n|> "))
    assert loaded_from(reference.file, name, prefix).pretrained.encode(text) == expected


@given(TEXTS)
def test_sp_encoder_is_followed(text):
    content = foreign.sentencepiece_model(user_defined_symbols="<|n|>")
    library = sentencepiece.SentencePieceProcessor(model_proto=content)
    parts = re.split("(\n)", foreign.spaced_as_in_ru_transformers(text))
    ids = [token for part in parts for token in library.encode(part.replace("\n", "<|n|>"))]
    expected = [token for token in ids if token != library.piece_to_id("▁")]
    assert sorted(loaded_from(content).pretrained.encode(text)) == sorted(expected)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2", "bert", "roberta"])
def test_plain_transformers_gives_the_same_ids_beside_any_model(model_type, tmp_path):
    reference = foreign.youtokentome(knows_line_breaks=False)
    plain = plainly_loaded(loaded_from(reference.file), tmp_path, model_type)
    assert plain.encode(foreign.TEXT[:500] + "<EOS>") == reference.encode(foreign.TEXT[:500] + "<EOS>")


def test_a_bare_tokenizer_json_finds_its_end_token_however_it_was_saved():
    expected = tiny.byte_level_tokenizer()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        found = loaded_from(expected.backend_tokenizer.to_str().encode(encoding), "tokenizer.json").pretrained
        assert (found.eos_token, found.encode(foreign.TEXT)) == (tiny.END, expected.encode(foreign.TEXT))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "not a tokenizer"),
        (b'{"a": 1}', "not a whole tokenizer.json"),
        (b"1 0\n9601 4\n", "promises 6 numbers"),
        (b"1 1\n9601 4\n4 9 5\n1 0 2 3\n", "not defined"),
        (b"2 0\n9601 4\n97 4\n1 0 2 3\n", "given twice"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_refused_by_name(content, cause):
    with pytest.raises(InputError, match=rf"(?s)a\.model.*{cause}"):
        loaded_from(content)


@given(st.floats(0, 0.99), st.booleans())
def test_a_file_cut_short_is_never_taken_for_a_smaller_tokenizer(share, is_sentencepiece):
    content = foreign.sentencepiece_model() if is_sentencepiece else foreign.youtokentome(False).file
    with pytest.raises(InputError, match=r"a\.model"):
        loaded_from(content[: int(share * len(content))])


def test_a_folder_without_tokenizer_files_is_not_taken_for_an_empty_tokenizer(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(NoTokenizerError):
        load_tokenizer(str(tmp_path))
    (tmp_path / "encoder.model").write_bytes((reference := foreign.youtokentome(True)).file)
    assert load_tokenizer(str(tmp_path)).pretrained.encode("аб\n") == reference.encode("аб <|n|>")
