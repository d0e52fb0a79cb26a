"""A Hub model that is in the cache already."""

from huggingface_hub import hf_hub_download

from tests.kit import column, edit_weights, journal
from tools import tiny

NAME = "owner/tiny"
QUICK = [f"model.name={NAME}", "train.steps=1", "eval.every=off", "sample.every=off"]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_cached_model_costs_one_request(bench, hub, model, no_export):
    hub.commit(NAME, files_of(model) | {"README.md": b"", "onnx/model.onnx": b""})
    bench.train(*QUICK, "run=first")
    asked = []
    hub.fault = asked.append
    bench.train(*QUICK)
    assert [path for path in asked if NAME in path] == [f"/api/models/{NAME}"]


def test_a_file_that_the_cache_lacks_is_still_fetched(bench, hub, model, no_export):
    hub.commit(
        NAME, files_of(model) | {(template := "additional_chat_templates/tools.jinja"): b"{{ tools }}"}
    )
    for name in files_of(model):
        hf_hub_download(NAME, name)
    assert (bench.train(*QUICK) / "checkpoints/step-00000001" / template).exists()


def test_a_newer_commit_takes_the_place_of_the_cached_one(bench, hub, model, no_export):
    hub.commit(NAME, files_of(model))
    old = bench.train(*QUICK, "run=old")
    newer = tiny.write_model(bench.folder / "newer")
    edit_weights(newer, lambda weights: [each.mul_(2) for each in weights.values()])
    commit = hub.commit(NAME, files_of(newer))
    run, local = bench.train(*QUICK), bench.train(*QUICK, f"model.name={newer}", "run=local")
    assert column(run, "loss") == column(local, "loss") != column(old, "loss")
    assert journal(run)[0]["base_revision"] == commit


def test_after_one_start_a_model_needs_no_hub_whoever_filled_the_cache(bench, hub, model, no_export):
    hub.commit(NAME, files_of(model))
    for name in files_of(model):
        hf_hub_download(NAME, name)
    first = bench.train(*QUICK, "run=first")
    hub.fault = lambda path: 503
    assert column(bench.train(*QUICK), "loss") == column(first, "loss")
