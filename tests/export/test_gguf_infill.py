"""A run with data.fim must fill a gap through llama.cpp's `/infill`, from the ids that training saw."""

import json
import shutil

import gguf
import pytest

from lmstream.data.texts.records import Text
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.causal import whole_texts_task
from tests.export.test_gguf_prompts import exported, write_sentencepiece_model
from tests.tasks.test_fim import ADDED, with_tokens
from tests.tasks.test_whole_texts import samples_of
from tools import tiny, tiny_tasks
from tools.checks.llama_cpp import serving

needs_server = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on PATH")


def server(bench, *options):
    model = str(bench.folder / "gguf/model-f16.gguf")
    sizes = ["--parallel", "1", "--threads", "1", "--ctx-size", "1024", "--batch-size", "512"]
    return serving(
        ["llama-server", "--model", model, *sizes, *options, "--host", "127.0.0.1", "--port"], "/health"
    )


def test_the_file_names_the_markers_and_the_end_and_the_modelfile_takes_a_suffix(bench):
    base = with_tokens(bench.folder / "base", ["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"], special=False)
    values, said = exported(bench, f"model.name={base}", "data.fim=0.5")
    roles = ("fim_pre", "fim_mid", "fim_suf", "eot")
    assert [values[f"{role}_token_id"] for role in roles] == [400, 401, 402, 403]
    assert set(values["token_type"][400:]) == {gguf.TokenType.CONTROL}
    assert "a prompt of /infill" in said and "warning" not in said
    gap = '{{ "▁<PRE>" }}{{ .Prompt }}{{ "▁<SUF>" }}{{ .Suffix }}{{ "▁<MID>" }}'
    template = "{{ if .Suffix }}" + gap + "{{ else }}{{ .Prompt }}{{ end }}"
    assert f'TEMPLATE """{template}"""' in (bench.folder / "gguf/Modelfile").read_text()
    assert 403 in json.loads((bench.run / "model/generation_config.json").read_text())["eos_token_id"]


def test_the_export_warns_if_infill_will_lack_the_beginning_token(bench, task_settings):
    base = write_sentencepiece_model(bench.folder / "base", tiny_tasks.CHATML)
    _, said = exported(bench, *task_settings("chat"), f"model.name={base}", "data.fim=0.5")
    assert (
        "/infill builds another prompt than data.fim does: token 1 is '<|fim_prefix|>', and was '<s>'" in said
    )


@pytest.mark.integration
@needs_server
@pytest.mark.parametrize("kind", ["added", "sentencepiece", "qwen", "codestral"])
def test_infill_builds_a_prompt_that_training_saw(bench, kind):
    base, own = bench.folder / "base", {"qwen": [*ADDED, "<|repo_name|>", "<|file_sep|>"]}
    own["codestral"] = ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
    if kind == "sentencepiece":
        write_sentencepiece_model(base)
    else:
        with_tokens(base, own.get(kind, []), special=False)
    exported(bench, f"model.name={base}", "data.fim=0.5", "data.block_size=64")

    # Of so short a text, training sees every gap in every form.
    content, spec = "a  b\n", load_model_spec(str(bench.run / "model"))
    shard = whole_texts_task(spec, 64, 1).encoder.encode([Text("a", content)] * 600)
    middle = spec.tokenizer.marker_ids[2]
    trained = [each[: each.index(middle) + 1] for each in samples_of(shard.arrays) if middle in each]
    with server(bench, *["--spm-infill"] * (kind == "codestral")) as post:
        for first, after in [(1, 1), (0, 2), (2, 5), (3, 4)]:
            asked = {"input_prefix": content[:first], "input_suffix": content[after:], "n_predict": 0}
            # The server fails on a reply that is not UTF-8, which a random model would write.
            answer = post("/infill", **asked, cache_prompt=False, logit_bias=[[spec.tokenizer.end_id, 100]])
            seen = [each for each in trained if len(each) == answer["tokens_evaluated"]]
            assert answer["prompt"] in [
                post("/detokenize", tokens=each)["content"] for each in set(map(tuple, seen))
            ]


@pytest.mark.integration
@needs_server
def test_llama_cpp_fills_a_gap_from_what_follows_it_and_stops(bench):
    # Only the suffix tells which line a gap is in.
    lines = ["#AB=CD;", "#EF=GH;", "#IJ=KL;"]
    bench.write("corpus/a.txt", "\n".join(lines * 2000))
    base = tiny.write_model(bench.folder / "base", "llama", hidden_size=64, num_key_value_heads=2)
    recipe = ["data.fim=1", "data.split=line", "train.steps=400", "train.lr=3e-3", "train.batch_size=8"]
    exported(bench, f"model.name={base}", *recipe, "train.schedule=cosine", "log.every=100")
    with server(bench) as post:
        for line in lines:
            answer = post("/infill", input_prefix="#", input_suffix=line[3:], temperature=0, n_predict=20)
            assert (answer["content"], answer["stop_type"]) == (line[1:3], "eos")
