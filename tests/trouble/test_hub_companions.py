"""What an export keeps of a model from the Hub."""

NAME = "owner/tiny"


def test_a_hub_models_licence_is_kept_and_its_other_files_are_named(bench, hub, model):
    contents = {path.name: path.read_bytes() for path in model.iterdir()}
    contents["README.md"] = b"The export has a card of its own."
    hub.commit(NAME, contents | {"LICENSE": b"Share alike.", "onnx/model.onnx": b"", ".gitattributes": b""})
    quick = [f"model.name={NAME}", "train.steps=1", "eval.every=off", "sample.every=off"]
    assert "parts of the base model: onnx\n" in bench.cli("train", *bench.settings(*quick)).out
    assert (bench.run / "model/LICENSE").read_text() == "Share alike."

    hub.fault = lambda path: 503
    outcome = bench.cli("train", *bench.settings(*quick, "run=runs/cached"))
    assert (outcome.code, f"any files of {NAME} that were not in the cache" in outcome.out) == (0, True)
