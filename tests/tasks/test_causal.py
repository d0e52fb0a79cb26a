import pytest
import torch
import transformers

from lmstream.data.texts.records import Text
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import causal_task
from tools import tiny


def text_of(tokens, file="a.txt"):
    return Text(file, "~" * tokens)  # the tiny tokenizer has no merge for it


def test_a_text_one_token_short_of_a_block_is_rejected_and_counted(spec):
    shard = causal_task(spec, 8, "reject").encoder.encode(
        [text_of(7), text_of(8), text_of(0), text_of(10, "b.txt")]
    )
    [tilde] = spec.tokenizer.encode_prompt("~")
    assert shard.arrays["tokens"].tolist() == [[tilde] * 8, [0] + [tilde] * 7]
    assert shard.arrays["tokens"].dtype == "uint16"
    assert shard.counts.rejected == {"shorter than a block": 1, "empty": 1}
    assert (shard.counts.texts, shard.counts.tokens, shard.counts.leftover_tokens) == (2, 20, 4)
    assert [shard.sources_of(row) for row in (0, 1)] == [["a.txt"], ["a.txt", "b.txt"]]


def test_pack_keeps_short_texts(spec):
    counts = causal_task(spec, 8, "pack").encoder.encode([text_of(3)] * 5).counts
    assert (counts.texts, counts.rejected_texts, counts.blocks) == (5, 0, 2)


def test_a_part_of_a_long_file_is_never_short_and_only_its_last_ends_the_text(spec):
    task = causal_task(spec, 8, "reject")
    middle, last = (task.encoder.encode([Text("a", "~~~", False, ends)]).counts for ends in (False, True))
    assert (middle.tokens, last.tokens, middle.texts, last.rejected_texts) == (3, 4, 0, 0)


def test_a_written_end_of_text_mark_is_the_special_token(spec):
    assert (
        causal_task(spec, 2, "pack").encoder.encode([Text("a", f"~{tiny.END}")]).arrays["tokens"][0, 1] == 0
    )


def test_ids_past_sixteen_bits_are_kept_whole(tmp_path):
    tiny.write_model(tmp_path)
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(66_000)])
    tokenizer.save_pretrained(tmp_path)
    shard = causal_task(load_model_spec(str(tmp_path)), 2, "pack").encoder.encode([Text("a", "<65999>")])
    assert shard.arrays["tokens"].tolist() == [[tiny.VOCABULARY + 65_999, 0]]


def test_end_of_text_is_learned_when_it_is_also_the_pad_token(tmp_path):
    spec = load_model_spec(str(tiny.write_model(tmp_path, pad_token_id=0)))
    task = causal_task(spec, 8, "pack")
    blocks = task.encoder.encode([text_of(3)] * 4).arrays
    tokens = torch.tensor(blocks["tokens"].tolist())
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens, labels=tokens).loss
    losses = Engine.of(task.objective.load(), task, Device.choose("cpu", "fp32")).infer(
        blocks, 1, lambda _: None
    )["loss"]
    assert losses.sum().item() / task.objective.count_targets(blocks).sum() == pytest.approx(
        expected.item(), abs=1e-5
    )
