"""Extending a finished run deletes only what lmstream wrote into its model folder."""

import os

from tests.kit import STEADY, same_weights

QUICK = [*STEADY, "eval.every=off", "sample.every=off"]


def contents(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


def test_an_untouched_model_folder_is_simply_replaced(bench):
    model = bench.train(*QUICK, "train.steps=1") / "model"
    names = sorted(os.listdir(model))
    bench.train(*QUICK, "train.steps=2")
    assert sorted(os.listdir(model)) == names
    assert "2 steps" in (model / "README.md").read_text()


def test_whatever_a_user_puts_into_a_run_survives_its_extension(bench):
    run = bench.train(*QUICK, "train.steps=1")
    model, mine = run / "model", {}
    for name in [
        "NOTES",
        "onnx/model.onnx",
        "model.int8.safetensors",
        "../.draft.partial",
        "../checkpoints/why",
    ]:
        mine[bench.write(model / name, name)] = name.encode()
    edited = {path: path.read_bytes() + b"\n\n" for path in model.glob("*.[jm]*") if path.name[0] != "."}
    edited = {path: content for path, content in edited.items() if path not in mine}
    for path, content in edited.items():
        path.write_bytes(content)
    (model / "link").symlink_to("nowhere")
    (model / "NOTES").chmod(0o600)

    for steps in (2, 3):
        bench.train(*QUICK, f"train.steps={steps}")
        assert {path: path.read_bytes() for path in mine} == mine
        assert (model / "README.md").read_bytes() == edited[model / "README.md"]
        assert set(edited.values()) <= set(contents(model))
        assert f"{steps} steps" in (model / "README.lmstream.md").read_text()
    assert ((model / "link").readlink().name, (model / "NOTES").stat().st_mode & 0o777) == ("nowhere", 0o600)
    (model / "model.int8.safetensors").unlink()
    assert same_weights(model, run / "checkpoints/step-00000003")


def test_a_model_folder_without_checksums_loses_only_its_weights(bench):
    model = bench.train(*QUICK, "train.steps=1") / "model"
    (model / ".lmstream-files.json").unlink(missing_ok=True)
    (model / "README.md").write_text("mine")
    (model / "NOTES").write_text("notes")
    bench.train(*QUICK, "train.steps=2")
    assert os.listdir(model / "earlier-1") == ["README.md"]
    assert {b"mine", b"notes"} <= set(contents(model))
    assert "2 steps" in (model / "README.md").read_text()


def test_an_empty_model_folder_is_filled(bench):
    model = bench.train(*QUICK, "train.steps=1") / "model"
    names = sorted(os.listdir(model))
    model.rename(bench.folder / "moved")
    model.mkdir()
    bench.train(*QUICK, "train.steps=2")
    assert sorted(os.listdir(model)) == names
