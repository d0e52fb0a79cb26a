"""data.fim: texts rearranged for filling in the middle."""

import re

import pytest
import tokenizers
import torch
import transformers

from lmstream.base.errors import InputError
from lmstream.data.texts.records import Text
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import whole_texts_task
from lmstream.engine.tasks.fim import in_reading_order
from lmstream.engine.tasks.packing import join_texts
from lmstream.training.evaluation.scores import Scores
from tests.export.test_gguf_prompts import write_sentencepiece_model
from tests.kit import STEADY, column, edit_weights, same_weights, stored_tensors
from tests.tasks.test_whole_texts import samples_of, texts_of
from tools import tiny

ADDED = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
MIXED = "def f(x):\n    return '<|fim_middle|> 你好 🙂 <|endoftext|>'  # привет\n\n"


def with_tokens(folder, names, special=True, family="gpt2", **shape):
    tiny.write_model(folder, family, vocab_size=tiny.VOCABULARY + len(names), **shape)
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(names, special_tokens=special)
    tokenizer.save_pretrained(folder)
    return folder


def split(sample, pretrained):
    """Returns the prefix, the middle and the suffix of a sample, by the ids of the added markers."""
    prefix, suffix, middle = map(sample.index, pretrained.convert_tokens_to_ids(ADDED))
    assert sample[-1] == pretrained.eos_token_id
    return sample[prefix + 1 : suffix], sample[middle + 1 : -1], sample[suffix + 1 : middle]


@pytest.fixture(scope="module")
def added(model):
    return load_model_spec(str(model), fim=True)


@pytest.mark.parametrize("width", [32, 128])
def test_each_sample_is_whole_and_together_they_spell_the_file(added, width):
    content, pretrained = (
        "".join(f"{MIXED}{tiny.prose(9, number)}" for number in range(30)),
        added.tokenizer.pretrained,
    )
    rearranger = whole_texts_task(added, width, 1).encoder.rearranger
    joined = join_texts([Text("a", content)], rearranger.format.literal, 0, [], 0)
    starts, rearranged = rearranger.cut(joined)
    assert len(rearranged) == len(starts) > 20
    assert all(len(each) <= width for each in rearranged.values())
    gaps = [split(rearranged[index], pretrained) for index in range(len(starts))]
    assert "".join(pretrained.decode(part) for gap in gaps for part in gap) == content
    controls = {*pretrained.convert_tokens_to_ids(ADDED), pretrained.eos_token_id}
    assert not controls & {token for gap in gaps for part in gap for token in part}
    # Some cuts fall inside tokens.
    assert sum(len(part) for gap in gaps for part in gap) > len(joined.ids)


def test_the_share_is_met_and_the_draw_does_not_depend_on_other_files(added):
    texts, encoder = texts_of([12] * 400), whole_texts_task(added, 64, 0.25).encoder
    samples = samples_of(encoder.encode(texts).arrays)
    assert len(samples) == 400
    assert 75 < sum(each[0] == added.tokenizer.marker_ids[0] for each in samples) < 125
    assert all(each in samples for each in samples_of(encoder.encode(texts[:100:-3]).arrays))
    assert encoder.cache_key != whole_texts_task(added, 64, 0.5).encoder.cache_key
    # Equal texts at other places of one file are drawn anew.
    repeated = samples_of(encoder.encode([texts[0]] * 40).arrays)
    assert len(set(map(tuple, repeated))) > 3


def test_a_text_that_fits_only_without_markers_stays_whole(added):
    [sample] = samples_of(whole_texts_task(added, 32, 1).encoder.encode([Text("a", "~" * 31)]).arrays)
    assert added.tokenizer.decode(sample) == "~" * 31 + tiny.END


def test_the_header_of_a_template_stays_in_the_prefix_and_its_special_tokens_stay_tokens(tmp_path):
    spec = load_model_spec(str(with_tokens(tmp_path, ["<filename>"])), fim=True)
    texts = [Text(each.file, f"<filename>src/{each.file}\n{each.content}") for each in texts_of([3] * 30)]
    shard = whole_texts_task(spec, 64, 1, "<filename>{path}\n{text}").encoder.encode(texts)
    prefixes = [split(each, spec.tokenizer.pretrained)[0] for each in samples_of(shard.arrays)]
    assert {each[0] for each in prefixes} == {tiny.VOCABULARY}
    assert all(".txt\n" in spec.tokenizer.decode(each) for each in prefixes)


@pytest.mark.parametrize(
    ("names", "forms"),
    [
        (ADDED, ["<|fim_prefix|>~<|fim_suffix|>~<|fim_middle|>~<|endoftext|>"]),
        (
            ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<reponame>"],
            [
                "<fim_prefix>~<fim_suffix>~<fim_middle>~<|endoftext|>",
                "<reponame>myproject\n<fim_prefix>~<fim_suffix>~<fim_middle>~<|endoftext|>",
            ],
        ),
        (["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"], ["▁<PRE>~▁<SUF>~▁<MID>~▁<EOT>"]),
        (
            ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"],
            ["[SUFFIX]~[PREFIX]~<|endoftext|>", "[SUFFIX]~[PREFIX]~[MIDDLE]~<|endoftext|>"],
        ),
    ],
    ids=["qwen", "starcoder", "code llama", "codestral"],
)
def test_a_model_s_own_markers_are_used_in_its_own_order(tmp_path, names, forms):
    spec = load_model_spec(str(with_tokens(tmp_path, names, special=False)), fim=True)
    assert not spec.added_tokens
    shard = whole_texts_task(spec, 128, 1).encoder.encode([Text("a", "~" * 100)] * 8)
    assert {re.sub("~+", "~", spec.tokenizer.decode(each)) for each in samples_of(shard.arrays)} == set(forms)


@pytest.mark.parametrize(
    "names",
    [
        [*ADDED, "<reponame>"],
        ["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"],
        ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"],
    ],
    ids=["with a heading", "code llama", "codestral"],
)
def test_prompts_and_passages_are_the_text_as_it_was_written(tmp_path, names):
    spec = load_model_spec(str(with_tokens(tmp_path, names, special=False)), fim=True)
    texts, task = texts_of([6, 9, 12] * 10), whole_texts_task(spec, 128, 0.8)
    blocks, contents = task.encoder.encode(texts).arrays, [each.content for each in texts]
    rows = map(spec.tokenizer.decode, in_reading_order(blocks, spec.tokenizer))
    assert sorted(text for row in rows for text in row.split(tiny.END) if text) == sorted(contents)
    for prompt in task.presenter.prompts(blocks):
        assert any(prompt.startswith(each) or each.startswith(prompt) for each in contents)


def test_a_sentencepiece_middle_gets_no_space_that_the_text_lacks(tmp_path):
    spec = load_model_spec(str(write_sentencepiece_model(tmp_path)), fim=True)
    pretrained, content = spec.tokenizer.pretrained, tiny.prose(12)
    samples = samples_of(whole_texts_task(spec, 128, 1).encoder.encode([Text("a", content)] * 20).arrays)
    assert {each[0] for each in samples} == {pretrained.bos_token_id}
    forms = set()
    for sample in samples:
        names = ("".join(pretrained.convert_ids_to_tokens(part)) for part in split(sample, pretrained))
        prefix, middle, suffix = (each.replace("▁", " ").replace("<0x0A>", "\n") for each in names)
        forms.add([prefix + middle + suffix, prefix[1:] + middle + suffix[1:]].index(content))
    assert forms == {0, 1}  # as transformers encodes a prompt, and as llama.cpp does


def test_a_block_too_small_for_the_markers_is_refused(added):
    with pytest.raises(InputError, match=r"data\.block_size=16 or more"):
        whole_texts_task(added, 12, 0.5)


def test_a_tokenizer_that_loses_whitespace_is_refused(tmp_path):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("\n", " ")
    tokenizer.save_pretrained(tiny.write_model(tmp_path, "llama"))
    with pytest.raises(InputError, match="this tokenizer loses line breaks"):
        whole_texts_task(load_model_spec(str(tmp_path), fim=True), 64, 0.5)


@pytest.mark.long
@pytest.mark.parametrize("own", [False, True], ids=["added", "own but untrained"])
def test_lora_trains_the_markers_and_resumes_and_exports_them(bench, own):
    base = with_tokens(bench.folder / "base", ADDED * own, family="llama", tie_word_embeddings=not own)
    if own:
        edit_weights(base, lambda weights: weights["model.embed_tokens.weight"][tiny.VOCABULARY :].zero_())
    settings = [*STEADY, f"model.name={base}", "data.fim=0.5", "lora.rank=2", "sample.every=off"]
    run = bench.train(*settings, "train.steps=3")
    bench.train(*settings, "train.steps=1", "run=runs/two")
    other = bench.train(*settings, "train.steps=3", "run=runs/two")
    assert same_weights(run / "model", other / "model")
    assert column(run, "batch") == column(other, "batch")

    assert bench.cli("export", run, "--to", "merged").code == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    assert tokenizer.encode("".join(ADDED)) == [400, 401, 402]
    before, after = (
        stored_tensors(each)["model.embed_tokens.weight"] for each in (base, bench.folder / "merged")
    )
    spelled = [tiny.byte_level_tokenizer().encode(name) for name in ADDED]
    first = before[400:] if own else torch.stack([before[each].mean(0) for each in spelled])
    assert torch.equal(after[:400], before[:400])
    assert ((after[400:] - first).abs().amax(1) > 5e-4).all()


def test_compare_scores_the_held_out_text_as_it_was_written(bench, monkeypatch):
    texts, scored, on_passages = texts_of([5] * 200), [], Scores.on_passages
    for text in texts:
        bench.write(f"code/{text.file}", f"{text.content}|")
    run = bench.train("data.train=code", "data.fim=1", "data.block_size=64", "train.steps=1", "eval.blocks=4")

    def recording(evaluator, passages, activity):
        scored.extend(passages)
        return on_passages(evaluator, passages, activity)

    monkeypatch.setattr(Scores, "on_passages", recording)
    assert bench.cli("compare", run, bench.model, "sample.every=off").code == 0
    found = set("".join(scored).split("|")) - {""}
    assert found
    assert found <= {text.content for text in texts}
