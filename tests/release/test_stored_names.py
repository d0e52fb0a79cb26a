"""Names that runs, shards and cache keys hold. Renaming something in the code must not change them."""

import json

from lmstream.base.formats import SeedTag
from lmstream.data.counts import Counts
from lmstream.engine.tasks.special_tokens import SpecialTokens
from lmstream.training.loop.loss_health import SPIKE


def test_the_repr_in_portable_shards():
    assert repr(SpecialTokens([1], [], [3], [0])) == "Frame(before=[1], between=[], after=[3], types=[0])"


def test_the_seed_tags_and_the_spike_sentence():
    tags = {value for name, value in vars(SeedTag).items() if name.isupper()}
    stored = "weights adapters dropout sample draw masks stretches copies plan pieces lane blocks hands"
    assert tags >= set(stored.split())
    assert SPIKE == "the loss has jumped and stays high"


def test_the_fields_of_counts():
    stored = (
        "texts later_parts text_bytes tokens blocks leftover_tokens truncated_tokens binary_files"
        " binary_bytes doubtful_files stored_bytes lost_stored_bytes noted targets rejected rejected_bytes"
        " short_lengths texts_by_length tokens_by_length problems causes binaries doubts stray_labels"
    )
    assert vars(Counts()).keys() >= set(stored.split())


def test_the_fields_of_state_json(bench):
    state = json.loads((bench.train("train.steps=1") / "checkpoints/step-00000001/state.json").read_text())
    assert state.keys() >= {"step", "base_dtype", "rollbacks", "learner", "stream", "unfreezer", "optimizer"}
    assert state["learner"].keys() >= {"done", "warmed_up", "position", "last", "skipped_steps", "health"}
    assert state["learner"]["health"].keys() >= {"well_through", "usual_loss", "witness", "strain", "symptom"}
    assert state["unfreezer"].keys() >= {"plateaus", "judged"}
    assert state["optimizer"].keys() >= {"loss_scale", "factored"}
