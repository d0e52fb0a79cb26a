"""The settings page, `--help` and the JSON Schema all follow the schema."""

import re
from pathlib import Path

import jsonschema
import pytest
import yaml

import lmstream
from lmstream.base.config import dotted
from lmstream.base.config.load import to_yaml
from lmstream.base.config.reference import setting_docs
from lmstream.base.config.traits import Trait
from tools.settings_page import PAGE, with_current_table

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


def test_every_setting_is_documented():
    page = PAGE.read_text()
    assert sorted(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)) == sorted(dotted.KEYS)
    assert [key for key, field in dotted.FIELDS.items() if not field.description] == []
    assert page == with_current_table(page), "run python -m tools.settings_page"


def test_help_lists_every_setting_with_its_default(bench):
    shown = bench.cli("train", "--help").out
    assert re.findall(r"^  ([a-z][\w.]*)=", shown, re.MULTILINE) == dotted.KEYS
    assert "checkpoint.keep=3\n" in shown and "](" not in shown


def test_the_version_is_printed_and_the_types_are_exported(bench):
    assert bench.cli("--version").out == f"lmstream {lmstream.__version__}\n"
    assert isinstance(lmstream.load_config(None, bench.settings()), lmstream.Config)
    assert (Path(lmstream.__file__).parent / "py.typed").exists()


def test_the_page_says_on_resume_what_the_traits_say():
    said = {doc.key: doc.on_resume for doc in setting_docs()}
    assert [said[key] for key in ("seed", "data.train", "train.device", "train.lr")] == [
        "fixed",
        "may move",
        "at restart",
        "live",
    ]
    assert set(dotted.keys_with(Trait.HARDWARE)) <= set(dotted.keys_with(Trait.AUTO))


@pytest.fixture
def validator(bench):
    return jsonschema.Draft202012Validator(bench.cli("schema").json)


def test_the_json_schema_is_valid(validator):
    validator.check_schema(validator.schema)


def as_an_editor_reads(text):
    """Editors follow YAML 1.2, in which 5e-5 is a number and `off` is a word."""
    text = re.sub(r"(?<=: )(\d+)e([-+]?)(\d)", lambda m: f"{m[1]}.0e{m[2] or '+'}{m[3]}", text)
    return yaml.safe_load(re.sub(r": off\b", ': "off"', text))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_the_json_schema_accepts_each_example_and_the_config_that_a_run_writes(validator, path):
    validator.validate(as_an_editor_reads(path.read_text()))
    validator.validate(yaml.safe_load(to_yaml(lmstream.load_config(path))))


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("train.lr: 1e-4", True),
        ("lora:", True),
        ("sample: {prompts: Once upon a time}", True),
        ("task: classify\ndata: {text_field: 0, labels: [0, 1]}", True),
        ("data: {eval: {path: books, weight: 3}}", True),
        ("data: {eval: [a.txt, {path: books}]}", True),
        ("train: {lerning_rate: 1}", False),
        ("train: {optimizer: sgd}", False),
        ("train.batch_size: many", False),
    ],
)
def test_the_json_schema_and_the_loader_agree(bench, validator, text, valid):
    assert validator.is_valid(as_an_editor_reads(text)) == valid
    assert (bench.cli("cache", bench.write("settings.yaml", text)).code == 0) == valid
