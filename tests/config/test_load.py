import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lmstream import InputError, load_config
from lmstream.base.config import dotted
from lmstream.base.config.load import to_yaml
from lmstream.base.config.values import duration_seconds

REQUIRED = ["model.name=org/some-model", "data.train=corpus"]


def test_two_settings_are_enough_and_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(None, REQUIRED)
    assert (config.run, config.data.train) == (f"{tmp_path}/runs/some-model", f"{tmp_path}/corpus")
    assert (config.train.lr, config.train.batch_size, config.checkpoint.every) == ("auto", "auto", "15m")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_overrides_win_over_the_file_which_names_the_run(tmp_path, encoding):
    path = tmp_path / "poems.yaml"
    text = "model: {name: m}\r\ndata.train: c\r\neval:\r\ntrain:\r\n  lr: 1e-4\r\n  steps: 5\r\n"
    path.write_bytes(text.encode(encoding))
    for overrides in (["train.steps=7"], {"train.steps": 7}, {"train": {"steps": 7}}):
        config = load_config(path, overrides)
        assert (config.train.lr, config.train.steps) == (1e-4, 7)
        assert config.run.endswith("runs/poems")


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("train.tokens=2e9", 2_000_000_000),
        ("train.steps=10_000", 10_000),
        ("train.steps=null", None),
        ("train.deterministic=true", True),
        ("data.text_field=no", "no"),
        ("data.text_field=007", "007"),
        ("sample.prompts=Note: a=b # c", ["Note: a=b # c"]),
        ("sample.prompts=[1984, 'a, b']", ["1984", "a, b"]),
        ("data.eval=/[old].txt", "/[old].txt"),
        ("data.eval=[/a.txt,/b.txt]", ["/a.txt", "/b.txt"]),
        ("checkpoint.milestones=[5,10]", [5, 10]),
        ("eval.every=off", "off"),
        ("checkpoint.every=1000", 1000),
        ("checkpoint.every=1h30m", "1h30m"),
    ],
)
def test_values_mean_what_they_look_like(override, value):
    assert dotted.settings_of(load_config(None, [*REQUIRED, override]))[override.partition("=")[0]] == value


def test_a_shell_command_keeps_its_brackets():
    assert load_config(None, [*REQUIRED, "notify.command=[ -e x ]"]).notify.command.reveal() == "[ -e x ]"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.batchsize=4", "the nearest is train.batch_size"),
        ("lr=1e-4", "the nearest is train.lr"),
        ("train.block_size=64", "the nearest is data.block_size"),
        ("train.learning_rate=1", "write train.lr"),
        ("gradient_accumulation_steps=4", "set train.batch_size to the per-device batch size, times"),
        ("load_in_4bit=true", "lora.base=nf4"),
        ("report_to=wandb", "log.to="),
        ("neftune_noise_alpha=5", "none like it"),
        ("train.max_time=60", "with its unit"),
        ("train.stop_exit_code=2", "from 5 to 125"),
        ("model=gpt2", "model.name"),
        ("train.batch_size=0", "train.batch_size cannot be 0"),
        ("train.steps=1.5", "a whole number"),
        ("train.steps=true", "a whole number"),
        ("train.lr=nan", "train.lr cannot be nan"),
        ("train.precision=fp8", "'bf16'"),
        ("checkpoint.every=soon", "a duration"),
        ("checkpoint.every=0", "or off"),
        ("data.train=ftp://host/corpus", "https"),
        ("data.train=[{path: a, weight: 0}]", "weights"),
        ("data.train=[{path: x/a}, {path: y/a}]", "different names"),
        ("data.encoding=rot13", "cp1251"),
        ("data.cache_size=big", "50GB"),
        ("data.train=[]", "data.train cannot be"),
        ("data.train=null", "data.train is not set"),
        ("train.lr", "dotted.key=value"),
    ],
)
def test_a_wrong_setting_is_named_with_its_remedy(override, words):
    with pytest.raises(InputError) as refusal:
        load_config(None, [*REQUIRED, override])
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"train:\n  lr: 1\ntrain:\n  steps: 2\n", "line 3"),
        (b"train:\n\tlr: 1\n", "line 2"),
        (b"just words", "holds no settings"),
        (b"run: \xe9t\xe9", "UTF-8"),
        (b"seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, content, words):
    (tmp_path / "s.yaml").write_bytes(content)
    with pytest.raises(InputError, match=f"s.yaml.*{words}"):
        load_config(tmp_path / "s.yaml", REQUIRED)


def test_durations():
    assert [duration_seconds(text) for text in ("0.5s", "15m", "1h30m", "2d", "15", "m")] == [
        0.5, 900, 5400, 172800, 0, 0,
    ]  # fmt: skip


@given(st.sampled_from(dotted.KEYS), st.text() | st.text("0123456789e.-[]{},:'\" smnul"))
def test_any_override_gives_settings_or_a_clear_error(key, text):
    try:
        config = load_config(None, [*REQUIRED, f"{key}={text}"])
    except InputError as error:
        assert key in str(error)
    else:
        assert dotted.build(dotted.settings_of(config)) == config


@given(prompts=st.lists(st.text()), field=st.text(min_size=1), lr=st.floats(0, 1))
def test_stored_settings_read_back_the_same(tmp_path_factory, prompts, field, lr):
    given = {"model.name": "m", "data.train": "c", "sample.prompts": prompts, "data.text_field": field}
    config = load_config(None, given | {"train.lr": lr, "eval.every": "off"})
    path = tmp_path_factory.getbasetemp() / "stored.yaml"
    path.write_text(to_yaml(config), encoding="utf-8")
    assert load_config(path) == config
    assert yaml.safe_load(path.read_bytes()) == config.model_dump()
