"""A list for data.drop goes on finding its texts after an upgrade."""

from lmstream.data.documents.extractor import Extractor
from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.drop_list import text_ids
from lmstream.data.texts.records import Origin, Reason
from tools import sample_documents, tiny


def test_an_example_has_the_id_that_released_lists_give_it():
    record = {"prompt": "Hi", "completion": "Hello"}
    conversations = list(ConversationParser().examples(record, Origin("a.jsonl", "line 1", 0)))
    assert text_ids("chats", 0, conversations)[0] == [920082360036933228]


def test_a_document_is_dropped_whatever_is_extracted_from_it_but_not_once_it_is_edited(bench, monkeypatch):
    for name in ("b.html", "c.html"):
        bench.write(f"corpus/{name}", sample_documents.page([tiny.prose(100)]))
    assert bench.cli("dedup", *bench.settings(), "--to", "drop.txt").code == 0
    extract = Extractor.extract

    def with_a_footnote(*given):
        [text], left_out = extract(*given)
        return [f"{text}\n[1] A footnote."], left_out

    monkeypatch.setattr(Extractor, "extract", with_a_footnote)
    prepare = ["prepare", *bench.settings("data.drop=drop.txt"), "--json"]
    assert bench.cli(*prepare).json["rejected"] == {Reason.EXACT_COPY: 1}
    bench.write("corpus/c.html", sample_documents.page([tiny.prose(100, seed=1)]))
    assert bench.cli(*prepare).json["rejected"] == {}
