"""Names that runs, shards and cache keys hold. Renaming something in the code must not change them."""

import json

from lmstream.corpus.conversations import ConversationParser
from lmstream.corpus.decoding import Codec
from lmstream.corpus.labelled import LabelledParser
from lmstream.corpus.questions import QuestionParser
from lmstream.corpus.records import ReadOptions
from lmstream.data.counts import Counts
from lmstream.formats import SeedTag
from lmstream.tasks.special_tokens import SpecialTokens
from lmstream.training.loss_health import SPIKE


def test_the_reprs_in_cache_keys_and_portable_shards():
    parsers = [LabelledParser("a", None, "b"), QuestionParser(), ConversationParser(version=2)]
    values = [
        ReadOptions(version=2),
        *parsers,
        Codec.detect(b"text", ReadOptions()),
        SpecialTokens([1], [], [3], [0]),
    ]
    assert list(map(repr, values)) == [
        "Reading(text_field='text', split='file', encoding=None, shape=None, version=2)",
        "LabelledShape(text_field='a', pair_field=None, label_field='b')",
        "QuestionShape(answered=True)",
        "ConversationShape(answered=True, list_field=None, version=2)",
        "Codec(name='utf-8', legacy=None, bare_returns=False, binary=False, doubt='')",
        "Frame(before=[1], between=[], after=[3], types=[0])",
    ]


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
