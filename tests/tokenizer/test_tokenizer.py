import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, trainers

from lmstream.data.texts.records import WORD_GAP, Text
from lmstream.data.tokenizer.tokenizer import Tokenizer
from tools import tiny

TEXT = tiny.prose(9000) + "  two  spaces\n\n\tand 語 🙂 " + tiny.prose(4000, letters=tiny.CYRILLIC)


def like_llama():
    """Puts a space mark before every text, adds a beginning token, and falls back to bytes."""
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<s>", "</s>", *fallback], show_progress=False
    )
    backend.train_from_iterator(tiny.prose(3000).split(), trainer)
    learned = tokenizers.Tokenizer.from_str(backend.to_str().replace('"special":true', '"special":false'))
    learned.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    learned.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=learned, bos_token="<s>", eos_token="</s>")


@pytest.fixture(params=[tiny.byte_level_tokenizer, like_llama, transformers.ByT5Tokenizer])
def pretrained(request):
    return request.param()


def test_a_text_in_parts_has_the_ids_of_one_shot_encoding(pretrained):
    cut = WORD_GAP.search(TEXT, 20_000).start()
    parts = [Text("a", TEXT[:cut], ends=False), Text("a", TEXT[cut:], begins=False)]
    ids, lengths = Tokenizer(pretrained, pretrained.eos_token_id).encode(parts)
    assert lengths[0] == len(pretrained.encode(TEXT[:cut], add_special_tokens=False))
    assert ids.tolist() == pretrained.encode(TEXT, add_special_tokens=False)


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, like_llama])
def test_tokens_stand_for_exactly_the_bytes_of_their_text(make):
    tokenizer = Tokenizer(pretrained := make(), pretrained.eos_token_id)
    ids, _ = tokenizer.encode([Text("a", " a" + TEXT, begins=False)])
    assert tokenizer.count_bytes([*ids.tolist(), tokenizer.end_id]) == len((" a" + TEXT).encode())


def test_only_a_tokenizer_that_adds_a_beginning_token_gets_one():
    assert Tokenizer(like_llama(), 1).opening == [0]
    assert Tokenizer(tiny.byte_level_tokenizer(), 0).opening == []


def test_truncation_in_the_tokenizer_file_loses_no_text():
    pretrained = tiny.byte_level_tokenizer()
    expected = pretrained.encode(TEXT)
    pretrained.backend_tokenizer.enable_truncation(16)
    assert Tokenizer(pretrained, 0).encode([Text("a", TEXT)])[0].tolist() == expected
